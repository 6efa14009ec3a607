"""AdamW and its schedule."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from rollouts.errors import CoppiceError
from rollouts.modeling.narrow import bitsandbytes
from trainer.config.sections import OptimizerConfig
from trainer.learner.distributed.sharding import is_sharded, placed_like

OptimizerState = dict[str, dict[str, Tensor]]
"""For each parameter by name, whole: it does not depend on how the learner is spread."""


def make_optimizer(parameters: Mapping[str, nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    # One fused kernel takes a whole group, and cannot mix sharded tensors with others.
    kinds: dict[tuple[bool, bool], list[tuple[str, nn.Parameter]]] = defaultdict(list)
    for name, each in parameters.items():
        kinds[each.ndim > 1, is_sharded(each)].append((name, each))
    groups = [
        {"params": named, "weight_decay": config.weight_decay if is_matrix else 0.0}
        for (is_matrix, _), named in kinds.items()
    ]
    betas = (config.beta1, config.beta2)
    if config.name == "adamw_8bit":
        optimizer: torch.optim.Optimizer = bitsandbytes().optim.AdamW8bit(
            groups, config.learning_rate, betas, config.epsilon
        )
        return optimizer
    return torch.optim.AdamW(groups, config.learning_rate, betas, config.epsilon, fused=True)


def state_by_name(optimizer: torch.optim.Optimizer) -> OptimizerState:
    """Still sharded, where the parameters are."""
    states = {name: optimizer.state[each] for name, each in _named(optimizer) if each in optimizer.state}
    return {
        name: {key: torch.as_tensor(value) for key, value in state.items()} for name, state in states.items()
    }


def restore_state(optimizer: torch.optim.Optimizer, saved: OptimizerState) -> None:
    parameters = dict(_named(optimizer))
    if unknown := sorted(saved.keys() - parameters.keys()):
        raise CoppiceError(f"The checkpoint's optimizer state is of another model: it has {unknown[0]}.")
    for name, state in saved.items():
        parameter = parameters[name]
        optimizer.state[parameter] = {
            key: value.to(parameter.device, copy=True) if key == "step" else placed_like(parameter, value)
            for key, value in state.items()
        }
        if not isinstance(optimizer, torch.optim.AdamW):  # bitsandbytes counts in a plain number.
            optimizer.state[parameter]["step"] = int(state["step"])


def _named(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, nn.Parameter]]:
    for group in optimizer.param_groups:
        yield from zip(group["param_names"], group["params"], strict=True)


def learning_rate(config: OptimizerConfig, step: int, total_steps: int | None) -> float:
    """The rate of `step`, counted from 1. Neither the first step nor the last is wasted at a rate of 0."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    if config.schedule == "constant" or total_steps is None:
        return config.learning_rate
    progress = (step - config.warmup_steps - 1) / (total_steps - config.warmup_steps)
    remaining = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.learning_rate * (config.final_ratio + (1 - config.final_ratio) * remaining)
