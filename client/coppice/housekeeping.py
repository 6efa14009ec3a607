"""Labels and deletes records of any kind, and frees runs' space."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, get_args

from coppice.connection import Connection
from coppice.errors import CoppiceError
from coppice.records import Json, Record

Kind = Literal["run", "environment", "dataset", "checkpoint", "export", "project"]
One = int | Record | Mapping[str, Any]
Some = One | Iterable[One]
OWN_FIELDS = {
    "total_steps": "run",
    "provider": "environment",
    "row_count": "dataset",
    "pinned": "checkpoint",
    "logprob_gap": "export",
}
"""A field that only the records of one kind have."""


class Labels(TypedDict, total=False):
    name: str
    tags: Sequence[str]
    add_tags: Sequence[str]
    remove_tags: Sequence[str]
    notes: str
    archived: bool


def ids_of(kind: str, some: Some) -> list[int]:
    """A record of another kind is refused: its id would name something else."""
    if kind not in get_args(Kind):
        raise CoppiceError(f"kind: Give one of {', '.join(get_args(Kind))}.")
    ids = []
    for each in some if isinstance(some, Iterable) and not isinstance(some, Mapping | str) else [some]:
        if isinstance(each, Record) and type(each).__name__.removeprefix("Async").lower() == kind:
            ids.append(each.id)
        elif isinstance(each, Mapping) and "id" in each and _may_be(kind, each):
            ids.append(each["id"])
        elif hasattr(each, "__index__") and not isinstance(each, bool):
            ids.append(each.__index__())
        else:
            raise CoppiceError(f"{each!r:.100} is no {kind}, nor the id of one.")
    return ids


def _may_be(kind: str, record: Mapping[str, Any]) -> bool:
    kinds = {own for field, own in OWN_FIELDS.items() if field in record}
    kinds |= {each for each in get_args(Kind) if record.get("kind") == each}  # As a dry run lists them.
    return kinds <= {kind}


def edit(connection: Connection, kind: Kind, some: Some, labels: Labels) -> None:
    ids, shared = ids_of(kind, some), {name: value for name, value in labels.items() if name != "name"}
    if not labels:
        raise CoppiceError("Say what is to change: its name, tags or notes, or whether it is archived.")
    if "name" in labels and len(ids) != 1:
        raise CoppiceError("A name can be given to only one record at a time.")
    if kind == "project" and shared:
        raise CoppiceError("A project has only a name.")
    if shared and ids:
        connection.request("POST", "records/edit/", json={f"{kind}s": ids, **shared}, repeatable=True)
    if "name" in labels:
        connection.request("PATCH", f"{kind}s/{ids[0]}/", json={"name": labels["name"]}, repeatable=True)


def delete(
    connection: Connection, ids: Mapping[str, list[int]], *, dry_run: bool, with_dependants: bool
) -> Json:
    """`ids` are by kind."""
    if not any(ids.values()):  # As when a filter has found nothing.
        return {"records": [], "counts": {}, "size_bytes": 0, "warnings": [], "obstacles": []}
    body: Json = {f"{kind}s": each for kind, each in ids.items()}
    body |= {"dry_run": dry_run, "with_dependants": with_dependants}
    return dict(connection.request("POST", "records/delete/", json=body, repeatable=dry_run))


def free_space(connection: Connection, runs: Some, **choices: bool) -> Json:
    if not (ids := ids_of("run", runs)):
        return {"size_bytes": 0, "unresumable": [], "skipped": []}
    return dict(connection.request("POST", "storage/free/", json={"runs": ids, **choices}, repeatable=True))
