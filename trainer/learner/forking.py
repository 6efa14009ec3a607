"""Where a LoRA run begins whose `model` is another run's adapter.

It trains that adapter further, on the parent's own base. Only where that cannot give the adapter that its settings
describe does it freeze the parent's, and train a new one on top.
"""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from rollouts.modeling.adapters import (
    CONFIG_FILE,
    PEFT_PREFIX,
    WEIGHTS_FILE,
    adapter_base,
    base_of,
    is_adapter,
    is_plain_lora,
    lora_targets,
    original_base,
    own_name,
    trained_on,
)
from rollouts.modeling.architecture import read_config, skeleton
from rollouts.modeling.narrow import NARROWEST_FIRST
from trainer.config import RunConfig
from trainer.config.sections import LoraConfig
from trainer.learner.base_identity import is_checkpoint


class Start(NamedTuple):
    config: RunConfig
    """With `base_weights` as the parent's adapter needs it."""
    base: Path
    """The model that the learner and every engine load."""
    adapter: Path | None = None
    """The parent's, if it is trained further."""
    why_stacked: str | None = None
    """For the user, where it would have been."""

    @property
    def for_engine(self) -> RunConfig:
        """Its `model` is `base`, by the name under which a server has it."""
        return self.config.model_copy(update={"model": base_of(self.adapter)[0]} if self.adapter else {})


def start_of(config: RunConfig, folder: Path) -> Start:
    """`folder` holds `config.model`."""
    if not config.lora or config.lora.stack or not (is_adapter(folder) and is_checkpoint(folder)):
        return Start(config, folder)
    if setting := _misfit(config, config.lora, folder):
        why = (
            f"The adapter in `model` has another {setting}, so it is frozen and a new one is trained on top. "
            "vLLM cannot sample from that."
        )
        return Start(config, folder, why_stacked=why)
    if config.base_weights == "auto" and (held := trained_on(folder)) != "float32":
        config = config.model_copy(update={"base_weights": held})
    return Start(config, adapter_base(folder), folder)


def stacking(config: RunConfig) -> RunConfig:
    return config.model_copy(update={"lora": config.lora and config.lora.model_copy(update={"stack": True})})


def _misfit(config: RunConfig, lora: LoraConfig, folder: Path) -> str | None:
    saved, width = json.loads((folder / CONFIG_FILE).read_text()), NARROWEST_FIRST.index
    if saved["r"] != lora.rank or saved.get("rank_pattern"):
        return "lora.rank"
    if saved["lora_alpha"] != (lora.alpha or 2 * lora.rank) or saved.get("alpha_pattern"):
        return "lora.alpha"
    if config.base_weights != "auto" and width(config.base_weights) > width(trained_on(folder)):
        return "base_weights"
    module = skeleton(read_config(original_base(folder, weights=False), config.model))
    with safe_open(folder / WEIGHTS_FILE, "pt") as tensors:
        layers = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors.keys()}  # noqa: SIM118
    wanted = set(lora_targets(module, config.model, lora.target_modules, vision=config.train_vision_encoder))
    is_alike = is_plain_lora(folder) and {own_name(module, each) for each in layers} == wanted
    return None if is_alike else "lora.target_modules"
