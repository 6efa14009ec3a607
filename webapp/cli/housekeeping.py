"""`coppice edit`, `delete`, `storage` and `free`."""

import json
import sys
from typing import Annotated, Any, Literal

import typer

from webapp.cli.options import AsJson, Url, connected

Kind = Annotated[
    Literal["run", "environment", "dataset", "checkpoint", "export", "project"], typer.Argument()
]
Ids = Annotated[list[int], typer.Argument(min=1, help="One or more ids.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")]
LARGEST_SHOWN = 10


def edit(
    kind: Kind,
    ids: Ids,
    name: Annotated[str | None, typer.Option(help="A new name, for one record.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="Add a tag. Repeatable.")] = None,
    untag: Annotated[list[str] | None, typer.Option(help="Remove a tag. Repeatable.")] = None,
    notes: Annotated[str | None, typer.Option(help="Replace the notes.")] = None,
    archived: Annotated[
        bool | None, typer.Option("--archive/--unarchive", help="Hide it from lists.")
    ] = None,
    url: Url = None,
) -> None:
    """Rename, tag, annotate or archive records."""
    from coppice import housekeeping

    given = {
        "name": name,
        "add_tags": tag or None,
        "remove_tags": untag or None,
        "notes": notes,
        "archived": archived,
    }
    labels: Any = {field: value for field, value in given.items() if value is not None}
    with connected(url) as client:
        housekeeping.edit(client, kind, ids, labels)
    print(f"Changed {kind}{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}.")


def delete(
    kind: Kind,
    ids: Ids,
    with_dependants: Annotated[
        bool, typer.Option("--with-dependants", help="Also the runs and environments that depend on them.")
    ] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Delete records for good, with their rows and files. It says what goes, and asks."""
    from coppice import CoppiceError, housekeeping

    with connected(url) as client:
        plan = housekeeping.delete(client, {kind: ids}, dry_run=True, with_dependants=with_dependants)
        counts = ", ".join(f"{name}: {count:,}" for name, count in plan["counts"].items())
        lines = [f"{each['kind'].capitalize()} {each['id']}: {each['name']}" for each in plan["records"]]
        _tell(
            [*lines, f"In all: {counts or 'no other record'}. On disk: {_size(plan)}.", *plan["warnings"]],
            as_json,
        )
        if not (plan["obstacles"] or dry_run):
            _confirm("Delete this for good?", yes)
            # Just what was shown: a dependant that has appeared since is not taken unseen.
            shown: dict[str, list[int]] = {}
            for each in plan["records"]:
                shown.setdefault(each["kind"], []).append(each["id"])
            plan = housekeeping.delete(client, shown, dry_run=False, with_dependants=False)
            _tell(["Deleted. The space is freed in the background."], as_json)
        if as_json:
            print(json.dumps(plan, indent=2))
        if plan["obstacles"]:
            raise CoppiceError(
                "\n".join(["Nothing was deleted.", *(each["text"] for each in plan["obstacles"])])
            )


def storage(
    project: Annotated[int | None, typer.Option(help="A project's id.")] = None,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Show what takes the space."""
    with connected(url) as client:
        found = client.request("GET", "storage/", params={} if project is None else {"project": project})
    if as_json:
        print(json.dumps(found, indent=2))
        return
    lines = [f"{_size(found['parts'], name):>10}  {name.replace('_', ' ')}" for name in found["parts"]]
    lines.append(f"{_size(found, 'free_bytes'):>10}  free on the disk")
    for kind in ("run", "dataset"):
        largest = found[f"{kind}s"][:LARGEST_SHOWN]
        lines += [""] * bool(largest) + [
            f"{_size(each):>10}  {kind} {each['id']}: {each['name']}" for each in largest
        ]
    _tell(lines, as_json)


def free(
    runs: Ids,
    optimizer_state: Annotated[
        bool, typer.Option("--optimizer-state", help="They can then not be resumed.")
    ] = False,
    old_checkpoints: Annotated[
        bool,
        typer.Option(
            "--old-checkpoints", help="All but the last, the best, and those pinned, labelled or in use."
        ),
    ] = False,
    exports: Annotated[bool, typer.Option("--exports", help="They can be made again.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Free the space of runs that have ended, and keep their results. It says what goes, and asks."""
    from coppice import CoppiceError, housekeeping

    choices = {"optimizer_state": optimizer_state, "old_checkpoints": old_checkpoints, "exports": exports}
    with connected(url) as client:
        if not any(choices.values()):
            raise CoppiceError("Give at least one of --optimizer-state, --old-checkpoints and --exports.")
        freed = housekeeping.free_space(client, runs, **choices, dry_run=True)
        lines = [f"Run {each['id']} has not ended, so it keeps everything." for each in freed["skipped"]]
        lines += [f"Run {each['id']} can then no longer be resumed." for each in freed["unresumable"]]
        _tell([*lines, f"That frees {_size(freed)}."], as_json)
        if not dry_run:
            _confirm("Delete this for good?", yes)
            freed = housekeeping.free_space(client, runs, **choices)
            _tell(["Done."], as_json)
    if as_json:
        print(json.dumps(freed, indent=2))


def _size(record: dict[str, Any], field: str = "size_bytes") -> str:
    from rich.filesize import decimal

    return decimal(record[field])


def _tell(lines: list[str], as_json: bool) -> None:
    """Beside JSON, it goes to standard error."""
    from webapp.local.terminal import console, error_console, say

    say("\n".join(lines), to=error_console if as_json else console)


def _confirm(question: str, yes: bool) -> None:
    from coppice import CoppiceError

    if not (yes or sys.stdin.isatty()):
        raise CoppiceError("Nothing was deleted. There is no terminal to ask on, so give --yes.")
    if not yes:
        typer.confirm(question, abort=True, err=True)
