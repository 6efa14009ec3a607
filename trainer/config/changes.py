"""Which settings a run can change when it is resumed, and what each change costs.

Those that can are listed by their full names. Any other is refused, so a new setting is too until it is listed.
"""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config.run import RunConfig

LIMITS = ("steps", "epochs", "max_minutes")


class Effect(IntEnum):
    """Each includes those before it."""

    NONE = 0
    UPDATES = 1
    """Groups that wait for the learner are as good as before."""
    SAMPLING = 2
    """They are not what the run would now sample, or not as many as it would admit. Their tasks are played again."""
    SCORING = 3
    """Earlier rewards cannot be compared with later ones."""


def _each(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


_UPDATES = [
    *LIMITS,
    *_each("optimizer", "learning_rate schedule warmup_steps final_ratio weight_decay epsilon max_grad_norm"),
    *_each("loss", "reduction length kl_beta epsilon_low epsilon_high delta ratio_cap ratio_min ratio_max"),
    *_each("loss", "tau_positive tau_negative threshold_low threshold_high beta"),
    *_each("advantage", "baseline scale discount turn_weight"),
    *("flat_groups", "max_refills", "max_flat_steps", "revisit_flat_every"),
    *("token_budget", "gradient_checkpointing", "offload_activations", "max_restarts", "stall_minutes"),
    *_each("learner", "processes nodes strategy"),
    *("eval.every", "checkpoints.every", "checkpoints.keep", "keep_rollouts"),
    *_each("mirror", "tensorboard wandb wandb.project wandb.entity"),
]
_SAMPLING = [
    *("groups_per_step", "group_size", "max_staleness", "sampling.temperature", "sampling.max_tokens"),
    *_each("loss", "divergence top_k"),  # They decide which top logprobs a call records.
    # A step that was undone has left its marks on its calls, and scores from 0.1 lack their weights.
    *("drop_truncated", "max_trace_tokens", "advantage.credit", "advantage.aggregation"),
    *("device", "precision", "placement", "collectors"),
    *_each("engine", "kind max_batch cache_tokens context_length"),
    *_each(
        "engine.vllm", "urls tensor_parallel own_devices memory_share dtype kv_cache_dtype weight_transfer"
    ),
]
CHANGEABLE = dict.fromkeys(_UPDATES, Effect.UPDATES) | dict.fromkeys(_SAMPLING, Effect.SAMPLING)

_PROMPTED = "Its checkpoints are evaluated, served and exported with the prompts that they were trained on."
_TRAINED = "It decides which weights are trained, and the optimizer's state is of those."
_ORDER = "It decides the order of tasks, so the run would lose its place in the data."
_MOMENTS = "The optimizer's saved moments were gathered with the present value."
_WHOLE = "Training needs the whole distribution."
FIXED = {
    "model": "The run's weights, optimizer and KL reference all come from it.",
    "base_weights": "The adapter, the KL reference and the teacher would rest on other values.",
    **dict.fromkeys(("lora", "train_vision_encoder"), _TRAINED),
    **dict.fromkeys(
        ("chat_template", "chat_template_kwargs", "processor_kwargs", "tool_call_format"), _PROMPTED
    ),
    **dict.fromkeys(("seed", "shuffle"), _ORDER),
    **dict.fromkeys(_each("optimizer", "name beta1 beta2"), _MOMENTS),
    **dict.fromkeys(_each("sampling", "top_p top_k"), _WHOLE),
    "loss.name": "The optimizer's saved moments are of this objective's gradients.",
    "loss.dataset": "The run would lose its place in the data.",
    "loss.teacher": "The run's checkpoints are tied to their teacher's files.",
    "deterministic": "It is a promise about the whole run, from its first step.",
    "eval": "Held-out results before and after it could not be compared.",
}
"""By a setting's name, or by its section's."""
UNDECIDED = "A run keeps it from its first step to its last."


def why_fixed(name: str) -> str | None:
    if name in CHANGEABLE:
        return None
    while name and name not in FIXED:
        name = name.rpartition(".")[0]
    return FIXED.get(name, UNDECIDED)


def limit_reached(config: RunConfig, total_steps: int | None, step: int, train_seconds: float) -> str | None:
    """The name of the setting that leaves a run no further step."""
    if total_steps is not None and step >= total_steps:
        return "epochs" if config.epochs else "steps"
    return "max_minutes" if config.max_minutes and train_seconds >= config.max_minutes * 60 else None


def changed_config(config: RunConfig, changes: Any) -> RunConfig:
    """With `changes` merged in, key by key. Raises `InvalidInput` with each that cannot be made."""
    if not isinstance(changes, dict):
        raise InvalidInput({"config": "This should be a mapping of settings."})
    before = config.model_dump(mode="json")
    for limit, other in (("steps", "epochs"), ("epochs", "steps")):  # One takes the other's place.
        if changes.get(limit) is not None:
            changes = {other: None, **changes}
    merged = merge(before, changes)
    if isinstance(merged["loss"], dict) and merged["loss"]["name"] != config.loss.name:
        _refuse(["loss.name"])  # Or the present loss's own settings would be named as unknown.
    after = parse(type(config), merged, under="config")
    _refuse([name for name in differences(config, after) if why_fixed(name)])
    return after


def _refuse(names: list[str]) -> None:
    if names:
        problem = "It cannot change. {} Fork a checkpoint to train with another.".format
        raise InvalidInput({f"config.{name}": problem(why_fixed(name)) for name in names})


def merge(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(settings)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if is_section else value
    return merged


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From values by dotted name."""
    settings: dict[str, Any] = {}
    for name, value in values.items():
        for key in reversed(name.split(".")):
            value = {key: value}
        settings = merge(settings, value)
    return settings


def differences(before: RunConfig, after: RunConfig) -> dict[str, dict[str, Any]]:
    """Each setting's `old` and `new` value, by its dotted name."""
    return dict(_differences(before.model_dump(mode="json"), after.model_dump(mode="json"), ""))


def _differences(old: Any, new: Any, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key in old:
            yield from _differences(old[key], new[key], f"{name}.{key}" if name else key)
    elif old != new:
        yield name, {"old": old, "new": new}
