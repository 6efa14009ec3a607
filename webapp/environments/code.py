"""Which parts of an environment need the permission to write code.

What is free is listed, and the rest needs it, so a new provider or kind of reward needs it too.
"""

from collections.abc import Mapping
from typing import Any

from webapp.accounts.models import User
from webapp.environments.models import Revision
from webapp.projects.code import Found, require_code_permission

FREE_PROVIDERS = {"single_turn", "external"}
FREE_REWARDS = {
    "environment",
    "exact_match",
    "json_schema",
    "length_penalty",
    "math",
    "regex",
    "think_format",
}
OTHER_TASKS = "Giving other tasks to somebody's code"


def check_environment(new: Mapping[str, Any], old: Mapping[str, Any] | None, user: User) -> None:
    """Each has a revision's `spec`, `dataset` and `eval_dataset`. What is left as it was is free."""
    found = dict(_new_rewards(new["spec"]["rewards"], old["spec"]["rewards"] if old else []))
    for name in ("files", "files_archive"):
        if new["spec"].get(name) != (old["spec"].get(name) if old else None):
            found[name] = "Changing an environment's files"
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
    for name in dict.fromkeys([*provider, "files_archive"]):  # That one is absent when it is unset.
        if provider.get(name) != old["spec"]["provider"].get(name):
            yield f"provider.{name}", f"A setting of {what}"
    if new["spec"]["prompt"] != old["spec"]["prompt"]:  # An agent does as it is told.
        yield "prompt", f"Giving another prompt to {what}"


def _new_rewards(rewards: list[dict[str, Any]], kept: list[dict[str, Any]]) -> Found:
    unweighted = [{**reward, "weight": None} for reward in kept]
    for index, reward in enumerate(rewards):
        if reward["kind"] not in FREE_REWARDS and {**reward, "weight": None} not in unweighted:
            field = next(name for name in ("code", "url", "kind") if name in reward)
            yield f"rewards.{index}.{field}", f"Adding or changing a reward of kind '{reward['kind']}'"
