"""What users do with sweeps, for pages and the API alike."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from django.db import transaction
from django.db.models import Prefetch, QuerySet

from rollouts.errors import InvalidInput
from trainer.config import EvaluationConfig, RunConfig
from trainer.config.run import ModelSettings
from webapp.accounts.models import User
from webapp.errors import MAX_NAME_LENGTH, Conflict, checked_name
from webapp.jobs.models import ENDED, Status
from webapp.launching.models import Sweep, SweepMember
from webapp.projects import audit
from webapp.run_files.grids import SEED, Point, blaming, describe, parse_each, with_values
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Run
from webapp.runs.services import launch_evaluation, launch_training, stop_run

MAX_NAME_ENDING = 150


def sweeps() -> QuerySet[Sweep]:
    members = SweepMember.objects.select_related("run").defer("run__config", "run__error", "run__notices")
    return Sweep.objects.prefetch_related(Prefetch("members", members)).order_by("-id")


def statuses_of(sweep: Sweep) -> dict[str, int]:
    """How many of its runs have each status."""
    counts = Counter(member.run.status for member in sweep.members.all())
    return {status: counts[status] for status in Status.values if counts[status]}


@transaction.atomic
def launch_sweep(
    *,
    name: str,
    mix: Sequence[MixEntry],
    config: Any,
    grid: Any,
    user: User,
    kind: str = Run.Kind.TRAINING.value,
    checkpoint: Checkpoint | None = None,
    priority: int = 0,
) -> Sweep:
    """All of its runs or none, each with the same revision of each environment."""
    name, trains = checked_name(name), kind == Run.Kind.TRAINING
    whole = (
        {"model": checkpoint.run.config["model"], **config} if checkpoint and type(config) is dict else config
    )
    parsed = parse_each(RunConfig if trains else EvaluationConfig, whole, grid)
    points = [point for point, _ in parsed]
    urls = [url for _, each in parsed for url in set(cast(ModelSettings, each).engine.vllm.urls or ())]
    if len(set(urls)) < len(urls):
        problem = "Runs that share a server would replace each other's weights. Let each run start its own."
        raise InvalidInput({"config.engine.vllm.urls": problem})
    project = mix[0].environment.project
    sweep = Sweep.objects.create(name=name, project=project, config=config, grid=grid, created_by=user)
    variants: list[Point] = []
    for point in points:
        ending = f": {describe(point)}"[:MAX_NAME_ENDING]
        fields: dict[str, Any] = {"mix": mix, "user": user, "priority": priority}
        fields |= {
            "name": name[: MAX_NAME_LENGTH - len(ending)] + ending,
            "config": with_values(config, point),
        }
        with blaming(point):
            run = launch_training(**fields) if trains else launch_evaluation(**fields, checkpoint=checkpoint)
        if (variant := without_seed(point)) not in variants:
            variants.append(variant)
        sweep.members.create(run=run, variant=variants.index(variant), settings=point)
    return audit.note("launch", sweep, f"Runs: {len(points)}. It varies {', '.join(grid)}.")


@transaction.atomic
def rename_sweep(sweep: Sweep, name: str) -> Sweep:
    """Its runs keep their names."""
    name = checked_name(name)
    if detail := audit.changes({"name": sweep.name}, {"name": name}):
        if not Sweep.objects.filter(pk=sweep.pk).update(name=name):
            raise Conflict("This sweep has just been deleted.")
        sweep.name = name
        audit.note("change", sweep, detail)
    return sweep


def without_seed(point: Point) -> Point:
    return {name: value for name, value in point.items() if name != SEED}


@transaction.atomic
def stop_sweep(sweep: Sweep) -> int:
    """Stops each of its runs that has not ended, all at once so that none takes another's place. Says how many."""
    unended = sweep.runs.exclude(status__in=ENDED).exclude(requested=Status.STOPPED)
    # In the queue's order, which is how the scheduler locks them.
    runs = list(unended.order_by("-priority", "id").select_for_update(of=["self"]))
    for run in runs:
        stop_run(run)
    if runs:
        audit.note("stop", sweep)
    return len(runs)
