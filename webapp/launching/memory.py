"""Plans a run's memory before it is launched, for pages and the API alike."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now
from pydantic import TypeAdapter

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.memory.needs import GIB, USUAL, Device, Workload
from trainer.memory.report import memory_report
from trainer.memory.shape import ModelShape
from webapp.accounts.models import User
from webapp.errors import MAX_NAME_LENGTH
from webapp.jobs.dispatch import WAITING
from webapp.jobs.models import ACTIVE, Status
from webapp.jobs.needs import needs_of
from webapp.launching.models import ModelInspection
from webapp.projects import audit
from webapp.runs.code import check_run_settings
from webapp.workers.models import Worker
from webapp.workers.scheduler import schedule_soon

SHAPE = TypeAdapter(ModelShape)
SHAPE_TRUSTED, FAILURE_TRUSTED = timedelta(hours=1), timedelta(seconds=30)
"""Then the model is read again, since a folder may have changed, or the hub may be back."""
ASSUMED_BYTES = 24 * GIB
"""Of a device, where no worker has reported one."""


@dataclass(frozen=True)
class Planning:
    phase: str = ""
    """What the plans wait for, if anything."""
    plans: list[dict[str, Any]] = field(default_factory=list)


def plan_run(
    config: Any,
    project_id: int,
    user: User,
    *,
    prompt_tokens: int = USUAL.prompt_tokens,
    image_tokens: int | None = None,
    gpu_memory_bytes: int | None = None,
) -> Planning:
    """Has a worker read the models' shapes, unless one has lately. One that cannot be trained is refused."""
    parsed = parse(RunConfig, config, under="config")
    check_run_settings(parsed, project_id, user)
    names = {"config.model": parsed.model, "config.loss.teacher": parsed.loss.teacher_model}
    found = {key: _inspection(name, project_id, user) for key, name in names.items() if name}
    if failed := {key: each for key, each in found.items() if each.has_ended and not each.shape}:
        raise InvalidInput(
            {key: each.error.partition("\n")[0] or "It was not read." for key, each in failed.items()}
        )
    if waiting := [each for each in found.values() if not each.shape]:
        return Planning(waiting[0].phase or WAITING)
    model, *teachers = (SHAPE.validate_python(each.shape) for each in found.values())
    devices = [Device("cuda", gpu_memory_bytes)] if gpu_memory_bytes else devices_for(parsed)
    teacher, work = next(iter(teachers), None), Workload(prompt_tokens, image_tokens=image_tokens)
    return Planning(plans=[memory_report(parsed, model, each, teacher, work) for each in devices])


def devices_for(config: RunConfig) -> list[Device]:
    """Each kind that the scheduler could give its learner, the smallest first."""
    need = needs_of(config)[0]
    workers = [each for each in Worker.objects.all() if each.machine().serves(need)]
    if config.device == "cpu" or (config.device == "auto" and not any(each.gpus for each in workers)):
        found = [Device("cpu", each.memory_bytes) for each in workers]
        assumed = Device("cpu", ASSUMED_BYTES, "assumed machine")
    else:
        found = [
            Device("cuda", gpu["memory_bytes"], gpu["name"], len(each.gpus), each.has_vllm)
            for each in workers
            for gpu in each.gpus
            if gpu["memory_bytes"]
        ]
        assumed = Device("cuda", ASSUMED_BYTES, "assumed GPU")
    alike = {
        replace(each, count=1): each
        for each in sorted(found, key=lambda each: (each.memory_bytes, each.count))
    }
    return list(alike.values()) or [assumed]


@transaction.atomic
def _inspection(model: str, project_id: int, user: User) -> ModelInspection:
    is_current = (
        Q(status__in=ACTIVE)
        | Q(status=Status.SUCCEEDED, ended_at__gt=Now() - SHAPE_TRUSTED)
        | Q(ended_at__gt=Now() - FAILURE_TRUSTED)
    )
    if known := ModelInspection.objects.filter(is_current, project=project_id, model=model).last():
        return known
    inspection = ModelInspection.objects.create(
        project_id=project_id, name=model[:MAX_NAME_LENGTH], model=model, created_by=user, phase=WAITING
    )
    schedule_soon()
    return audit.note("create", inspection)
