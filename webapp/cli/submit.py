"""`coppice run`: submits a run file and follows the run, or the sweep."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from coppice.connection import Connection
from coppice.environments import Definition
from coppice.launching import check_key, launch
from coppice.sweep import Sweep, changes
from rollouts.errors import CoppiceError
from webapp.cli.following import EXIT_DETACHED, follow
from webapp.local.terminal import complain, console, error_console, say, step
from webapp.run_files.grids import typed_values
from webapp.run_files.run_file import load_run_file
from webapp.run_files.yaml_file import YamlError, load_yaml


def submit(
    path: Path,
    connect: Callable[[], AbstractContextManager[Connection]],
    *,
    key: str | None,
    detach: bool,
    settings: Sequence[str] = (),
    grid: Sequence[str] = (),
) -> int:
    """The command's exit code. It connects only once the file is known to be right."""
    check_key(key, "--key")
    swept = _pairs(grid, "--grid takes KEY=VALUE,VALUE, such as seed=0,1,2")
    values = {name: typed_values(text, f"--grid {name}") for name, text in swept.items()}
    run_file = load_run_file(path, values_set(settings), values)
    what = "sweep" if "grid" in run_file.launch else "run"
    mix = [
        (
            each if isinstance(each, int) else Definition(each.name, each.datasets, each.spec, each.secrets),
            weight,
        )
        for each, weight in run_file.environments
    ]

    def uploading(source: Path) -> AbstractContextManager[object]:
        return nullcontext() if detach else step(f"Uploading {source}")

    with connect() as client:
        run, is_new = launch(client, run_file.launch, mix, key=key, option="--key", uploading=uploading)
        if not is_new:
            remarks = error_console if detach else console  # A script that detaches reads the id alone.
            say(f"The key '{key}' has launched this {what} already, so nothing is uploaded.", to=remarks)
        if detach:
            print(run["id"])
            return 0
        return _follow_sweep(Sweep(client, run)) if what == "sweep" else follow(client, run, is_new=is_new)


def values_set(settings: Sequence[str]) -> dict[str, Any]:
    """Those of `--set`, by their dotted names. Each is read as in a run file."""
    values = {}
    for name, text in _pairs(settings, "--set takes KEY=VALUE, such as optimizer.learning_rate=1e-5").items():
        try:
            values[name] = load_yaml(text)[0]
        except YamlError as error:
            raise CoppiceError(f"--set {name}: {error.problem}") from None
    return values


def _pairs(options: Sequence[str], usage: str) -> dict[str, str]:
    pairs = {}
    for option in options:
        name, _, text = option.partition("=")
        if not (name and text):
            raise CoppiceError(f"{usage}, and not '{option}'.")
        pairs[name] = text
    return pairs


def _follow_sweep(sweep: Sweep) -> int:
    try:
        say(f"Sweep {sweep.id}, {sweep.name}: {sweep.url}", "bold")
        for line in changes(sweep):
            say(line)
    except KeyboardInterrupt:
        say(f"Detached. The sweep goes on: see {sweep.url}")
        return EXIT_DETACHED
    for variant in sweep.results():
        title = "held-out reward" if variant["held_out"] else "reward"
        if spread := variant["held_out"] or variant["reward"]:
            std = "" if spread["std"] is None else f" ± {spread['std']:.3f}"
            remark = "" if variant["final"] else ", unfinished"
            say(f"{variant['name']}: {title} {spread['mean']:.3f}{std} (n={spread['count']}{remark})")
    if others := [run for run in sweep.record["runs"] if run["status"] != "succeeded"]:
        complain("\n".join(f"Run {run['id']}, {run['name']}: {run['status']}" for run in others))
    return int(bool(others))
