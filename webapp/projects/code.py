"""The permission to write what a worker runs or reaches: code, commands, URLs and paths.

What is free is listed, and the rest needs it, so a new provider or kind of reward needs it too.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rollouts.errors import InvalidInput
from trainer.config import EvaluationConfig, RunConfig
from trainer.config.loss import Distill
from webapp.accounts.models import User
from webapp.environments.models import Revision
from webapp.runs.models import Checkpoint

PERMISSION = "projects.write_code"
FREE_PROVIDERS = {"single_turn"}
FREE_REWARDS = {
    "environment",
    "exact_match",
    "json_schema",
    "length_penalty",
    "math",
    "regex",
    "think_format",
}
HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
OTHER_TASKS = "Giving other tasks to somebody's code"

Found = Iterator[tuple[str, str]]
"""Each field, and what it holds."""


class NeedsCodePermission(InvalidInput):
    """The fields are valid, and this user may not write them."""


def may_write_code(user: User) -> bool:
    return user.has_perm(PERMISSION)


def require_code_permission(user: User, fields: Mapping[str, str]) -> None:
    """`fields` says what each holds, such as "A URL"."""
    if fields and not may_write_code(user):
        ending = "needs the permission to write code, which only an administrator can give."
        raise NeedsCodePermission({name: f"{what} {ending}" for name, what in fields.items()})


def check_environment(new: Mapping[str, Any], old: Mapping[str, Any] | None, user: User) -> None:
    """Each has a revision's `spec`, `dataset` and `eval_dataset`. What is left as it was is free."""
    found = dict(_new_rewards(new["spec"]["rewards"], old["spec"]["rewards"] if old else []))
    has_own_provider = new["spec"]["provider"]["kind"] not in FREE_PROVIDERS
    if has_own_provider:
        found |= _changes_of_provider(new, old)
    if old and (has_own_provider or has_own_rewards(new["spec"])):  # They may run what a row holds.
        changed = (name for name in ("dataset", "eval_dataset") if new[name] not in (None, old[name]))
        found |= dict.fromkeys(changed, OTHER_TASKS)
    require_code_permission(user, found)


def check_replay(spec: Mapping[str, Any], source: Revision, played: Revision, field: str, user: User) -> None:
    """For scoring rollouts of `played` with the rewards in `spec`, which were written for `source`'s tasks."""
    known = {None, source.dataset_id, source.eval_dataset_id}
    if has_own_rewards(spec) and not {played.dataset_id, played.eval_dataset_id} <= known:
        require_code_permission(user, {field: OTHER_TASKS})


def has_own_rewards(spec: Mapping[str, Any]) -> bool:
    return any(reward["kind"] not in FREE_REWARDS for reward in spec["rewards"])


def _changes_of_provider(new: Mapping[str, Any], old: Mapping[str, Any] | None) -> Found:
    provider = new["spec"]["provider"]
    what = f"provider '{provider['kind']}'"
    if old is None or old["spec"]["provider"]["kind"] != provider["kind"]:
        yield "provider.kind", f"Choosing {what}"
        return
    for name, value in provider.items():
        if value != old["spec"]["provider"].get(name):
            yield f"provider.{name}", f"A setting of {what}"
    if new["spec"]["prompt"] != old["spec"]["prompt"]:  # An agent does as it is told.
        yield "prompt", f"Giving another prompt to {what}"


def _new_rewards(rewards: list[dict[str, Any]], kept: list[dict[str, Any]]) -> Found:
    unweighted = [{**reward, "weight": None} for reward in kept]
    for index, reward in enumerate(rewards):
        if reward["kind"] not in FREE_REWARDS and {**reward, "weight": None} not in unweighted:
            field = next(name for name in ("code", "url", "kind") if name in reward)
            yield f"rewards.{index}.{field}", f"Adding or changing a reward of kind '{reward['kind']}'"


def check_run_settings(
    config: RunConfig | EvaluationConfig, project_id: int, user: User, *, is_checkpoint: bool = False
) -> None:
    """`is_checkpoint` says that a checkpoint is loaded, and `config.model` only names where it came from."""
    if may_write_code(user):
        return
    found = {} if is_checkpoint else dict(_folder("config.model", config.model, project_id))
    if config.engine.vllm.urls:
        found["config.engine.vllm.urls"] = "A server's URL"
    if isinstance(config, RunConfig):
        if isinstance(config.loss, Distill):
            found |= _folder("config.loss.teacher", config.loss.teacher, project_id)
        found |= {f"config.mirror.{name}": "A mirror" for name, value in config.mirror if value}
    require_code_permission(user, found)


def check_model(name: str, project_id: int, user: User) -> None:
    require_code_permission(user, dict(_folder("model", name, project_id)))


def _folder(field: str, model: str, project_id: int) -> Found:
    # A worker that was started in this directory would take the folder of that name.
    is_hub_name = HUB_NAME.fullmatch(model) and not os.path.isdir(model)  # noqa: PTH112 (it never raises)
    if not (is_hub_name or checkpoint_at(model, project_id)):
        yield field, "A model that is neither a hub name nor one of this project's checkpoints"


def checkpoint_at(folder: str, project_id: int) -> Checkpoint | None:
    if not (match := re.search(r"/runs/([0-9]{1,18})/", folder)):
        return None
    found = Checkpoint.objects.filter(run=int(match[1]), run__project=project_id)
    return next((each for each in found if str(each.path) == folder.rstrip("/")), None)
