"""Keeps a form that edits a record from overwriting what was saved after the form was opened.

The form carries a digest of each value that it was filled with. That tells a field which only the newer save
changed, and which the form can take over, from one that both changed.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from django.db import transaction
from django.db.models import Model, QuerySet

from webapp.errors import Conflict
from webapp.pages.responses import whole_number
from webapp.pages.schema_forms.texts import EMPTY, label_of

M = TypeVar("M", bound=Model)
Values = Mapping[str, Any]


class EditConflict(Conflict):
    """The record was saved after its form was opened."""


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def version_of(values: Values) -> str:
    return ",".join(f"{name}:{digest_of(value)}" for name, value in values.items())


def changed_since(version: str, values: Values) -> list[str]:
    seen = dict(part.partition(":")[::2] for part in version.split(","))
    return [name for name, value in values.items() if name in seen and seen[name] != digest_of(value)]


def lock(record: Model) -> None:
    """Reads it again, and holds it until the transaction ends."""
    rows: Any = type(record)._base_manager.select_for_update(no_key=True, of=["self"])
    record.refresh_from_db(from_queryset=rows)


class Edit(Generic[M]):
    """`values_of` gives what the form edits, by field. The form includes `forms/edit.html`, with this as `edit`."""

    def __init__(self, record: M, values_of: Callable[[M], Values], sent: Values) -> None:
        self._record, self._values_of = record, values_of
        self.version: str = sent.get("version") or version_of(values_of(record))
        self.taken: dict[str, Any] = {}
        """The newer save's values, of the fields that the user left alone."""
        self.clashes: dict[str, Any] = {}
        """The newer save's values, of the fields that the user changed too."""

    @contextmanager
    def saving(self, typed: Values) -> Iterator[None]:
        """Raises `EditConflict` in place of the block. The form that is then shown can be saved."""
        with transaction.atomic():
            lock(self._record)
            saved, edited = self._values_of(self._record), changed_since(self.version, typed)
            for name in changed_since(self.version, saved):
                if name in typed and typed[name] != saved[name]:
                    (self.clashes if name in edited else self.taken)[name] = saved[name]
            if self.has_conflict:
                self.version = version_of(saved)
                changed = ", ".join(label_of(name).lower() for name in self.taken | self.clashes)
                raise EditConflict(
                    f"Nothing was saved, because somebody changed this meanwhile: {changed}. "
                    "Look at it as it is now, and try again."
                )
            yield

    @property
    def has_conflict(self) -> bool:
        return bool(self.taken or self.clashes)

    def merged(self, typed: Values, saved: Values) -> dict[str, Any]:
        """A form's texts by dotted name: what was typed, with the newer save's in the fields that are taken."""

        def is_taken(name: str) -> bool:
            return name.removesuffix(EMPTY).partition(".")[0] in self.taken

        kept = {name: typed[name] for name in typed if not is_taken(name)}
        return kept | {name: text for name, text in saved.items() if is_taken(name)}


def is_resent(sent: Values, alike: QuerySet[Any]) -> bool:
    """For a form that answers with a secret and so cannot redirect: whether it has made its record already.

    Its field `newest` holds the highest id that it saw. `alike` are the records like the one asked for.
    """
    seen = whole_number(sent.get("newest"))
    return seen is not None and alike.filter(pk__gt=seen).exists()
