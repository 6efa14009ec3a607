"""The `coppice` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from webapp.cli import housekeeping
from webapp.cli.options import AsJson, Url, connected, connection_to, errors_as_messages

app = typer.Typer(
    help="Train language models and agents by reinforcement learning. COPPICE_HOME holds the data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
export = typer.Typer(help="Download a checkpoint or rollouts.", no_args_is_help=True)
app.add_typer(export, name="export")
accounts = typer.Typer(
    help="List, deactivate and reactivate accounts, as an administrator.", no_args_is_help=True
)
app.add_typer(accounts, name="users")

RunId = Annotated[int, typer.Argument(min=1, help="The run's id.")]
Wait = Annotated[bool, typer.Option("--wait", help="Return once the checkpoint is saved.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="A file, a folder, or - for standard output.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")]


@app.command()
def up(
    demo: Annotated[bool, typer.Option("--demo", help="Also train a small model, once per home.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    worker: Annotated[bool, typer.Option(help="Without one, runs wait for a `coppice worker`.")] = True,
) -> None:
    """Start the database, the broker, the web server and a worker. Ctrl-C stops them."""
    from webapp.cli.up import up as serve
    from webapp.home import instance_home

    with errors_as_messages():
        serve(instance_home(), host, port, demo, worker)


@app.command()
def worker(
    name: Annotated[str | None, typer.Option(help="The machine's name, unless set.")] = None,
    queues: Annotated[str, typer.Option(help="The kinds of work to take.")] = "train,rollouts,control",
) -> None:
    """Offer this machine's devices to a running instance. On Ctrl-C its runs save, and are queued again."""
    from webapp.cli.worker import work
    from webapp.home import instance_home

    with errors_as_messages():
        work(instance_home(), name, queues)


@app.command()
def doctor(
    timeout: Annotated[float, typer.Option(min=1, max=3600, help="Seconds that each check may take.")] = 60,
    as_json: AsJson = False,
) -> None:
    """Check this machine and its instance, and say what to put right. Exits with 1 if a check fails."""
    from webapp.doctor.report import report

    raise typer.Exit(report(timeout, as_json=as_json))


@app.command()
def install_vllm() -> None:
    """Install vLLM in an environment of its own, where this machine's workers find it."""
    from webapp.local.vllm_install import install_vllm as install

    with errors_as_messages():
        install()


@app.command()
def token(
    name: Annotated[str, typer.Option(help="Its name on the account page.")] = "coppice token",
    days: Annotated[int | None, typer.Option(help="How long it lasts: 90 days, unless set.")] = None,
) -> None:
    """Print a new API token of the instance's owner."""
    from webapp.cli.tokens import new_owner_token
    from webapp.home import instance_home

    with errors_as_messages():
        print(new_owner_token(instance_home(), name, days))


@app.command()
def sign_in_link(user: Annotated[str | None, typer.Argument(help="The owner, unless set.")] = None) -> None:
    """Print a link that signs a user in once, without a password."""
    from webapp.cli.tokens import new_sign_in_link
    from webapp.home import instance_home

    with errors_as_messages():
        print(new_sign_in_link(instance_home(), user))


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="A YAML file with an environment and settings.")],
    key: Annotated[str | None, typer.Option(help="With the same key and file, gives the same run.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the run's id, and do not follow it.")
    ] = False,
    url: Url = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override the file, as with steps=200. Repeatable."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Sweep over values, as with seed=0,1,2. Repeatable."),
    ] = None,
) -> None:
    """Submit a run or a sweep, and follow it. Exits with 0 only if it succeeds; Ctrl-C leaves it running."""
    from coppice import CoppiceError
    from webapp.cli.submit import submit

    with errors_as_messages(CoppiceError):
        code = submit(
            file, lambda: connection_to(url), key=key, detach=detach, settings=settings or [], grid=grid or []
        )
    raise typer.Exit(code)


@app.command("list")
def list_(
    kind: Annotated[
        Literal["runs", "environments", "datasets", "checkpoints", "exports", "projects"], typer.Argument()
    ] = "runs",
    status: Annotated[str | None, typer.Option(help="One or more, separated by commas.")] = None,
    model: Annotated[str | None, typer.Option(help="The model's exact name.")] = None,
    creator: Annotated[str | None, typer.Option(help="A user's name, or 'me'.")] = None,
    since: Annotated[str | None, typer.Option(help="Created from this ISO date or time on (UTC).")] = None,
    before: Annotated[str | None, typer.Option(help="Created before this date or time.")] = None,
    search: Annotated[str | None, typer.Option(help="Words in the name, the model or the error.")] = None,
    project: Annotated[int | None, typer.Option(help="A project's id.")] = None,
    environment: Annotated[int | None, typer.Option(help="An environment's id.")] = None,
    run: Annotated[int | None, typer.Option(help="The run whose checkpoints or exports to list.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="A tag that it must have. Repeatable.")] = None,
    archived: Annotated[bool, typer.Option("--archived", help="List the archived ones instead.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The most runs to show.")] = 20,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """List runs, or other records, newest first."""
    from webapp.cli.runs import list_records

    texts = {"status": status, "model": model, "creator": creator, "search": search}
    others = {
        "created_after": since,
        "created_before": before,
        "project": project,
        "environment": environment,
        "run": run,
        "tag": tag or None,
        "archived": None if kind == "projects" else archived,
    }
    with connected(url) as client:
        list_records(client, kind, {**texts, **others}, limit=limit, as_json=as_json)


@app.command()
def follow(
    run: RunId,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
    url: Url = None,
) -> None:
    """Follow a run to its end. Exits with 0 only if it succeeds; Ctrl-C leaves it running."""
    from webapp.cli import following

    with connected(url) as client:
        found = client.record("run", run)
        code = following.follow_as_json(client, run) if as_json else following.follow(client, found)
    raise typer.Exit(code)


def _change_status(run: int, action: str, wait: bool, as_json: bool, url: str | None) -> None:
    from webapp.cli.runs import change_status

    with connected(url) as client:
        change_status(client, run, action, wait=wait, as_json=as_json)


@app.command()
def stop(run: RunId, wait: Wait = False, as_json: AsJson = False, url: Url = None) -> None:
    """End a run. A running one saves a checkpoint first."""
    _change_status(run, "stop", wait, as_json, url)


@app.command()
def pause(run: RunId, wait: Wait = False, as_json: AsJson = False, url: Url = None) -> None:
    """Pause a run, which saves a checkpoint and frees its devices."""
    _change_status(run, "pause", wait, as_json, url)


@app.command()
def resume(
    run: RunId,
    as_json: AsJson = False,
    url: Url = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as steps=200."),
    ] = None,
    newest_revision: Annotated[
        bool, typer.Option("--newest-revision", help="Take each environment's newest revision.")
    ] = False,
) -> None:
    """Queue a paused or failed run, which goes on from its checkpoint. With more steps, also one that has ended."""
    from webapp.cli.runs import change_status, changes_for

    with connected(url) as client:
        body = changes_for(client, run, settings or [], newest_revision=newest_revision)
        change_status(client, run, "resume", wait=False, as_json=as_json, body=body)


for command in (housekeeping.edit, housekeeping.delete, housekeeping.storage, housekeeping.free):
    app.command()(command)


@export.command()
def checkpoint(
    run: RunId,
    step: Annotated[int | None, typer.Option(help="The last checkpoint, unless set.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The one with the best held-out reward.")] = False,
    format: Annotated[Literal["merged", "adapter"], typer.Option(help="An adapter needs LoRA.")] = "merged",
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="16 bits can round a small update away.")
    ] = "float32",
    folder: Annotated[
        Path | None, typer.Option(help="Unpack it as this folder, which must be new or empty.")
    ] = None,
    push: Annotated[
        str, typer.Option(metavar="OWNER/NAME", help="Have the worker push it to this repository on the hub.")
    ] = "",
    public: Annotated[bool, typer.Option("--public", help="That repository is private, unless set.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for a worker to pack it.")] = 3600,
    output: Output = None,
    force: Force = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Export a checkpoint for transformers, vLLM or Ollama: as a zip archive, a folder, or a hub repository."""
    from webapp.cli.destination import Destination
    from webapp.cli.exporting import export_checkpoint

    to = Destination(output, overwrite=force, as_json=as_json, folder=folder)
    wanted: dict[str, str] = {"format": format, "dtype": dtype}
    if push or public:
        wanted |= {"hub_repository": push, "hub_visibility": "public" if public else "private"}
    with connected(url) as client:
        export_checkpoint(client, run, step=step, best=best, wanted=wanted, to=to, seconds=timeout)


@export.command()
def rollouts(
    run: RunId,
    format: Annotated[Literal["jsonl", "csv"], typer.Option(help="The file's format.")] = "jsonl",
    step: Annotated[int | None, typer.Option(help="Only those that this step consumed.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Any filter of the REST API. Repeatable.")
    ] = None,
    output: Output = None,
    force: Force = False,
    as_json: AsJson = False,
    url: Url = None,
) -> None:
    """Download a run's rollouts."""
    from webapp.cli.destination import Destination
    from webapp.cli.exporting import export_rollouts

    to = Destination(output, overwrite=force, as_json=as_json)
    with connected(url) as client:
        export_rollouts(client, run, format=format, step=step, where=where or [], to=to)


@accounts.command("list")
def users_list(as_json: AsJson = False, url: Url = None) -> None:
    """List every account."""
    from webapp.cli.users import list_users

    with connected(url) as client:
        list_users(client, as_json=as_json)


@accounts.command()
def deactivate(username: str, as_json: AsJson = False, url: Url = None) -> None:
    """Stop a user's sessions, tokens, websockets and webhooks. What they made stays."""
    from webapp.cli.users import change_user

    with connected(url) as client:
        change_user(client, username, is_active=False, as_json=as_json)


@accounts.command()
def reactivate(username: str, as_json: AsJson = False, url: Url = None) -> None:
    """Let a deactivated user in again, with the roles and tokens that they had."""
    from webapp.cli.users import change_user

    with connected(url) as client:
        change_user(client, username, is_active=True, as_json=as_json)
