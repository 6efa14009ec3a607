"""What users do with preflights, for pages and the API alike."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.preflight.report import TITLES, Check
from trainer.preflight.short_run import not_checked
from webapp.accounts.models import User
from webapp.errors import Conflict, checked_name
from webapp.jobs.dispatch import WAITING
from webapp.jobs.models import ACTIVE
from webapp.launching.models import Preflight, PreflightEnvironment
from webapp.launching.sweeps import launch_sweep
from webapp.projects import audit
from webapp.run_files.grids import parse_each, with_values
from webapp.runs.chat_settings import with_chat_settings
from webapp.runs.code import check_run_settings
from webapp.runs.demonstrations import training_datasets
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import check_placeable, checked_priority, launch_training
from webapp.workers.release import stop_job
from webapp.workers.scheduler import schedule_soon


def preflights() -> QuerySet[Preflight]:
    return Preflight.objects.prefetch_related("environments__revision__environment").order_by("-id")


@transaction.atomic
def start_preflight(
    *, name: str, mix: Sequence[MixEntry], config: Any, user: User, priority: int = 0, grid: Any = None
) -> Preflight:
    """With a `grid`, it tries the first run of that sweep."""
    sweep = {} if grid is None else {"config": config, "grid": grid}
    if sweep:
        config = with_values(config, parse_each(RunConfig, config, grid)[0][0])
    parsed = parse(RunConfig, with_chat_settings(config, mix[0].environment.project_id), under="config")
    priority = checked_priority(priority)
    check_run_settings(parsed, mix[0].environment.project_id, user)
    check_placeable(parsed)
    training_datasets(mix, parsed)
    for run in Run.objects.filter(status__in=ACTIVE) if parsed.engine.vllm.urls else ():
        if set(parsed.engine.vllm.urls or ()) & set(run.parsed_config().engine.vllm.urls or ()):
            is_known = run.project_id == mix[0].environment.project_id
            using = f"Run '{run.name}'" if is_known else "A run of another project"
            problem = f"{using} is using one of these servers, and a preflight would replace its weights."
            raise InvalidInput({"config.engine.vllm.urls": problem})
    preflight = Preflight.objects.create(
        name=checked_name(name),
        project=mix[0].environment.project,
        config=parsed.model_dump(mode="json"),
        priority=priority,
        sweep=sweep,
        checks=[asdict(Check(each)) for each in TITLES],
        not_checked=not_checked(parsed),
        created_by=user,
        phase=WAITING,
    )
    PreflightEnvironment.objects.bulk_create(
        PreflightEnvironment(preflight=preflight, revision=entry.environment.revision, weight=entry.weight)
        for entry in mix
    )
    schedule_soon()
    return audit.note("create", preflight)


def repeat_preflight(preflight: Preflight, *, user: User) -> Preflight:
    """With each environment as it is now."""
    return start_preflight(**_launch_fields(preflight), user=user)


def stop_preflight(preflight: Preflight) -> Preflight:
    return stop_job(preflight, if_ended="This preflight has already ended.")


@transaction.atomic
def launch_preflighted(preflight: Preflight, *, user: User) -> tuple[Run, bool]:
    """The run, whatever the verdict, and whether it is new: a preflight launches once only.

    Of a sweep, it is the first run.
    """
    preflight = Preflight.objects.select_for_update().get(pk=preflight.pk)
    if preflight.run:
        return preflight.run, False
    for tried in preflight.environments.all():
        if tried.is_outdated:
            raise Conflict(
                f"Environment '{tried.revision.environment.name}' was edited after this preflight. Check it again."
            )
    fields = {**_launch_fields(preflight), "user": user}
    run = launch_sweep(**fields).runs.earliest("id") if preflight.sweep else launch_training(**fields)
    preflight.change(run=run)
    if not preflight.has_ended:
        stop_preflight(preflight)  # It holds the devices that the run needs.
    return run, True


def _launch_fields(preflight: Preflight) -> dict[str, Any]:
    mix = [MixEntry(each.revision.environment, each.weight) for each in preflight.environments.all()]
    return {
        "name": preflight.name,
        "mix": mix,
        "config": preflight.config,
        "priority": preflight.priority,
        **preflight.sweep,
    }
