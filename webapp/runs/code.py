"""Which of a run's settings need the permission to write code, and which name checkpoints."""

import os
import re
from collections.abc import Iterable

from rollouts.errors import InvalidInput
from trainer.config import EvaluationConfig, RunConfig
from webapp.accounts.models import User
from webapp.environments.hub.imports import HUB_NAME
from webapp.projects.code import Found, may_write_code, require_code_permission
from webapp.runs.models import Checkpoint

IN_A_RUN = re.compile(r"/runs/([0-9]{1,18})/")


def check_run_settings(
    config: RunConfig | EvaluationConfig, project_id: int, user: User, *, checkpoint: Checkpoint | None = None
) -> None:
    """With `checkpoint`, that is what is loaded, and `config.model` only names where it came from."""
    if may_write_code(user):
        check_not_deleted(config)
    else:
        check_not_deleted(config, project_id)
        require_code_permission(user, _needing_permission(config, project_id, checkpoint))


def check_not_deleted(config: RunConfig | EvaluationConfig, project_id: int | None = None) -> None:
    """A deleted checkpoint's folder stays until it is purged, and would pass for any other model's."""
    teacher = config.loss.teacher_model if isinstance(config, RunConfig) else None
    for field, folder in (("config.model", config.model), ("config.loss.teacher", teacher)):
        if not (folder and (match := IN_A_RUN.search(folder))):
            continue
        saved = Checkpoint._base_manager.filter(run=int(match[1])).exclude(
            deleted_at=None, run__deleted_at=None
        )
        for each in saved.filter(run__project=project_id) if project_id else saved:
            if folder.rstrip("/").endswith(f"/{each.relative_path}"):
                problem = f"This checkpoint, step {each.step} of run {each.run_id}, has been deleted."
                raise InvalidInput({field: f"{problem} Choose another checkpoint or model."})


def check_changed_settings(config: RunConfig, changed: Iterable[str], project_id: int, user: User) -> None:
    """What a run was launched with stays free to whoever resumes it."""
    names = [f"config.{name}." for name in changed]
    found = _needing_permission(config, project_id, None)
    touched = (field for field in found if any(name.startswith(f"{field}.") for name in names))
    require_code_permission(user, {field: found[field] for field in touched})


def _needing_permission(
    config: RunConfig | EvaluationConfig, project_id: int, checkpoint: Checkpoint | None
) -> dict[str, str]:
    found = {} if checkpoint else dict(_folder("config.model", config.model, project_id))
    origin = checkpoint or checkpoint_at(config.model, project_id)
    found |= _template("config.chat_template", config.chat_template, origin)
    if config.engine.vllm.urls:
        found["config.engine.vllm.urls"] = "A server's URL"
    if isinstance(config, RunConfig):
        if teacher := config.loss.teacher_model:
            found |= _folder("config.loss.teacher", teacher, project_id)
        found |= {f"config.mirror.{name}": "A mirror" for name, value in config.mirror if value}
    return found


def check_model(name: str, template: str | None, project_id: int, user: User) -> None:
    found = dict(_folder("model", name, project_id))
    found |= _template("chat_template", template, checkpoint_at(name, project_id))
    require_code_permission(user, found)


def _template(field: str, template: str | None, origin: Checkpoint | None) -> Found:
    """It is rendered for every call, in the worker's own process, where nothing bounds its time or memory."""
    if template and not (origin and origin.run.config.get("chat_template") == template):
        yield field, "A chat template"


def _folder(field: str, model: str, project_id: int) -> Found:
    # A worker that was started in this directory would take the folder of that name.
    is_hub_name = HUB_NAME.fullmatch(model) and not os.path.isdir(model)  # noqa: PTH112 (it never raises)
    if not (is_hub_name or checkpoint_at(model, project_id)):
        yield field, "A model that is neither a hub name nor one of this project's checkpoints"


def checkpoint_at(folder: str, project_id: int) -> Checkpoint | None:
    if not (match := IN_A_RUN.search(folder)):
        return None
    found = Checkpoint.objects.filter(run=int(match[1]), run__project=project_id)
    folder = folder.rstrip("/")
    for each in (each for each in found if folder.endswith(f"/{each.relative_path}")):
        # A fork's settings keep the path that it had before the home was moved.
        if folder == str(each.path) or any(fork.run.config["model"] == folder for fork in each.forks.all()):
            return each
    return None
