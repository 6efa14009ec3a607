"""Finds the fewest settings that would make a run fit, by planning it again with them."""

from collections.abc import Callable
from copy import deepcopy
from itertools import combinations
from typing import Any

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.memory.needs import Device, base_weights_on, precision_on
from trainer.memory.plan import Plan

Changes = dict[str, Any]
"""Values by their settings' dotted names."""
Ladder = list[Changes]
"""Ever stronger forms of one change."""
MOST_REMEDIES, MOST_CHANGES = 3, 5
LEAST_TOKEN_BUDGET, LEAST_BATCH = 256, 8
LEAST_TRACES = 4
"""The cache and the context are left room for so many of the longest, since prompts may be longer than assumed."""


def remedies(
    config: RunConfig, device: Device, trace: int, context: int, plan: Callable[[RunConfig], Plan]
) -> list[tuple[Changes, Plan]]:
    """Alternatives with the fewest changes first, none of which has a change that it could do without."""
    ladders, found = _ladders(config, device, trace, context), list[tuple[Changes, Plan]]()
    settings, sufficient = config.model_dump(mode="json"), list[set[int]]()

    def fitting(steps: list[Changes]) -> tuple[Changes, Plan] | None:
        changes = {name: value for step in steps for name, value in step.items()}
        try:
            planned = plan(parse(RunConfig, _changed(settings, changes)))
        except InvalidInput:  # They contradict each other, or another setting.
            return None
        return (changes, planned) if planned.fits else None

    for count in range(1, MOST_CHANGES + 1):
        for chosen in combinations(range(len(ladders)), count):
            steps = [ladders[each][-1] for each in chosen]
            if any(earlier <= set(chosen) for earlier in sufficient) or not (best := fitting(steps)):
                continue
            for place, each in reversed(list(enumerate(chosen))):  # Each as mild as the others allow.
                for milder in ladders[each]:
                    steps[place] = milder
                    if result := fitting(steps):
                        best = result
                        break
            sufficient.append(set(chosen))
            found.append(best)
            if len(found) == MOST_REMEDIES:
                return found
    return found


def _ladders(config: RunConfig, device: Device, trace: int, context: int) -> list[Ladder]:
    """Those that leave the update as it is come first."""
    engine, on_gpu = config.engine, device.kind == "cuda"

    def halved(name: str, value: int, least: int) -> Ladder:
        powers = (2**exponent for exponent in reversed(range((value - 1).bit_length())))
        return [{name: each} for each in powers if each >= least]

    def offered(is_open: object, changes: Changes) -> Ladder:
        return [changes] if is_open else []

    sharded = {"learner.strategy": "fsdp"}
    if not (engine.vllm.urls or engine.server_has_own_devices or config.placement == "separate"):
        sharded["placement"] = "separate"
    counts = range(
        max(2, config.learner.processes), device.count if on_gpu else 0
    )  # One GPU is left to sample.
    may_serve, frozen = (
        engine.needs_vllm_installed or (on_gpu and device.has_vllm),
        base_weights_on(config, device),
    )
    ladders = [
        offered(not config.gradient_checkpointing, {"gradient_checkpointing": True}),
        halved("token_budget", config.token_budget, max(LEAST_TOKEN_BUDGET, trace)),
        halved("engine.cache_tokens", engine.cache_tokens, LEAST_TRACES * trace),
        halved("engine.max_batch", engine.max_batch, LEAST_BATCH),
        halved("engine.context_length", context, LEAST_TRACES * trace) if may_serve else [],
        offered(engine.vllm.memory_share, {"engine.vllm.memory_share": None}),
        [sharded | {"learner.processes": count} for count in counts],
        offered(
            on_gpu and device.has_bfloat16 and precision_on(config, device) == "float32",
            {"precision": "bfloat16"},
        ),
        offered(frozen == "float32", {"base_weights": "bfloat16"}),
        offered(not config.lora, {"lora": {}}),
        offered(config.optimizer.name == "adamw", {"optimizer.name": "adamw_8bit"}),
        offered(frozen != "nf4", {"base_weights": "nf4"}),
    ]
    return [ladder for ladder in ladders if ladder]


def _changed(settings: dict[str, Any], changes: Changes) -> dict[str, Any]:
    changed = deepcopy(settings)
    for name, value in changes.items():
        *sections, key = name.split(".")
        section = changed
        for each in sections:
            section = section[each]
        section[key] = value
    return changed
