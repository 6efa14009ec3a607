"""What makes two rows the same task: equal values in some columns, but for case, spacing and Unicode forms."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2
import numpy as np
from jinja2 import nodes
from numpy.typing import NDArray

from rollouts.errors import InvalidInput
from rollouts.prompts.templates import PROMPT_COLUMNS
from rollouts.types import Row
from webapp.environments.models import Dataset, Fingerprints, Revision
from webapp.tables.layout import USUAL_NAMES

CONTEXT_NAMES = {"context", "passage", "choices", "options"}
IDENTIFIER = re.compile(r"id|idx|index|uu?id|column_1|unnamed: 0|__index_level_0__", re.IGNORECASE)


def asked_columns(dataset: Dataset) -> list[str]:
    """A guess at the columns that the model is shown: by their names, and those with images."""
    columns = dataset.columns
    if any(column.lower() in USUAL_NAMES for column in columns):
        named = USUAL_NAMES | CONTEXT_NAMES
        return [column for column in columns if column.lower() in named or column in dataset.image_columns]
    return [column for column in columns if not IDENTIFIER.fullmatch(column)] or list(columns)


def prompt_columns(revision: Revision, dataset: Dataset) -> list[str]:
    """The columns that an environment's prompt reads, or the guess if it reads none."""
    prompt = revision.spec.get("prompt") or {}
    names = set() if prompt.get("user") else set(PROMPT_COLUMNS)
    for template in filter(None, (prompt.get("system"), prompt.get("user"))):
        tree = jinja2.Environment().parse(template)
        names |= {node.name for node in tree.find_all(nodes.Name)}
        for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
            match node:
                case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(name))):
                    names.add(name)
                case nodes.Getattr(node=nodes.Name(name="row"), attr=name):
                    names.add(name)
    names |= {part for name in prompt.get("images") or () for part in (name, name.partition(".")[0])}
    if not prompt.get("user") and not prompt.get(
        "images"
    ):  # A message's empty image parts are filled from them.
        names |= set(dataset.image_columns)
    folded = {name.casefold() for name in names}
    read = [column for column in dataset.columns if column.casefold() in folded]
    return read or asked_columns(dataset)


def spelled_in(dataset: Dataset, columns: Sequence[str]) -> list[str]:
    """The columns as this dataset writes them. Refuses one that it lacks."""
    spellings = {column.casefold(): column for column in dataset.columns}
    for column in columns:
        if column.casefold() not in spellings:
            known = ", ".join(dataset.columns[:40])
            problem = f"Dataset '{dataset.name}' has no column '{column[:100]}'. Its columns are: {known}."
            raise InvalidInput({"columns": problem})
    return [
        name if name in dataset.columns else spellings[name.casefold()] for name in dict.fromkeys(columns)
    ]


def fingerprints(
    dataset: Dataset, columns: Sequence[str], rows: Iterable[Row] | None = None
) -> NDArray[np.uint64]:
    """One number for each row. A dataset never changes, so they are worked out once and kept."""
    columns = spelled_in(dataset, columns)
    key = hashlib.sha256(json.dumps(columns).encode()).hexdigest()
    values = dataset.fingerprints.filter(key=key).values_list("values", flat=True).first()
    if values is None:
        if rows is None:
            rows = dataset.tasks.order_by("index").values_list("data", flat=True).iterator(2000)
        values = b"".join(_fingerprint(row, columns) for row in rows)
        kept = Fingerprints(dataset=dataset, key=key, columns=columns, values=values)
        Fingerprints.objects.bulk_create([kept], ignore_conflicts=True)
    return np.frombuffer(values, "<u8")


def _fingerprint(row: Row, columns: Sequence[str]) -> bytes:
    text = "\n".join(_plain(row.get(column)) for column in columns)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def _plain(value: Any) -> str:
    """One line, which is the same whichever format the value came from."""
    if isinstance(value, list):
        said = len(value)
        while said > 1 and isinstance(value[said - 1], dict) and value[said - 1].get("role") == "assistant":
            said -= 1  # A final answer is no part of the prompt.
        return str([_plain(item) for item in value[:said]])
    if isinstance(value, dict):
        return str(sorted((key, _plain(item)) for key, item in value.items() if item is not None))
    return "" if value is None else " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
