"""Gives an environment's files, and the interpreter that they ask for, to its provider and rewards."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.providers.command import CommandConfig
from rollouts.providers.tools import ToolsConfig
from rollouts.rewards.config import PythonReward
from rollouts.rewards.python import RewardWithFiles
from rollouts.sandbox.archives import Entry
from rollouts.sandbox.codebase import Codebase, UsesCodebase, without_copies
from rollouts.sandbox.requirements import Requirements, requirements_of

TOOL_HOST_NEEDS = ("pydantic>=2",)


def archives_of(spec: Mapping[str, Any]) -> dict[str, str]:
    """The digests that a stored spec pins, by setting."""
    provider = spec["provider"] if spec["provider"]["kind"] == "command" else {}
    owners = {"": spec, "provider.": provider, "provider.verify.": provider.get("verify") or {}}
    return {
        f"{at}files_archive": each["files_archive"]
        for at, each in owners.items()
        if each.get("files_archive")
    }


def with_files(
    spec: EnvironmentSpec,
    fetch: Callable[[str], Mapping[str, Entry]],
    build: Callable[[Requirements], Path],
) -> EnvironmentSpec:
    """The spec as a job must open it. `fetch` gives an archive by its digest."""
    provider, codebase = spec.provider, _codebase(spec, fetch)
    if not codebase.everything:
        return spec
    has_own_python = isinstance(provider, CommandConfig) and provider.sandbox.python
    is_run = isinstance(provider, UsesCodebase) and not has_own_python
    is_run = is_run or any(isinstance(reward, PythonReward) for reward in spec.rewards)
    packages = TOOL_HOST_NEEDS if isinstance(provider, ToolsConfig) else ()
    if is_run and (requirements := requirements_of(codebase, packages)):
        codebase = replace(codebase, python=build(requirements))
    rewards = [
        RewardWithFiles(**dict(reward)).using(codebase) if isinstance(reward, PythonReward) else reward
        for reward in spec.rewards
    ]
    provider = provider.using(codebase) if isinstance(provider, UsesCodebase) else provider
    return spec.model_copy(update={"provider": provider, "rewards": rewards})


def check_fetched(spec: EnvironmentSpec) -> None:
    """Code that ran without its files would fail in every rollout, and an agent would be scored for that."""
    has_files = spec.files or archives_of(spec.model_dump(include={"files_archive", "provider"}))
    users = [each for each in (spec.provider, *spec.rewards) if isinstance(each, UsesCodebase | PythonReward)]
    if has_files and not all(isinstance(each, UsesCodebase) and each._codebase for each in users):
        raise CoppiceError("The environment has files, which this kind of job does not fetch.")


def _codebase(spec: EnvironmentSpec, fetch: Callable[[str], Mapping[str, Entry]]) -> Codebase:
    agent = spec.provider if isinstance(spec.provider, CommandConfig) else None
    verify = agent.verify if agent else None
    public: dict[str, str | Entry] = {}
    for owner in (spec, agent):
        if owner and owner.files_archive:
            # The client leaves out the verifier's files where it has their paths, and not only their texts.
            public |= without_copies(fetch(owner.files_archive), verify.files if verify else {})
        public |= owner.files if owner else {}
    uploaded = fetch(verify.files_archive) if verify and verify.files_archive else {}
    is_project = bool(spec.files) or any(owner and owner.files_archive for owner in (spec, agent, verify))
    return Codebase(public, {**uploaded, **(verify.files if verify else {})}, is_project)
