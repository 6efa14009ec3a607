"""One LoRA adapter on the original base, in the base's own class."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from torch import Tensor, nn

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import (
    PEFT_PREFIX,
    WEIGHTS_FILE,
    own_name,
    read_adapter,
    widen_module,
    with_own_names,
)
from rollouts.modeling.architecture import read_config, skeleton
from trainer.jobs.export.lineage import Lineage
from trainer.jobs.export.verify import Reference, load_alone

_FACTOR = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B)")


@dataclasses.dataclass(frozen=True)
class Rounding:
    """Of the base that an adapter was trained on."""

    gap: float
    """The adapter's largest difference from the checkpoint's logprobs, on the base as it was published."""
    not_nf4: list[str]
    """The modules whose linear layers were not in NF4."""
    has_nf4_experts: bool


def write_adapter(
    lineage: Lineage, folder: Path, dtype: torch.dtype, reference: Reference
) -> tuple[float, Rounding | None]:
    """Returns the gap of a fresh load by peft alone, on the values that it was trained on."""
    layout = skeleton(read_config(lineage.base))
    config, tensors = (_stacked if len(lineage.adapters) > 1 else _renamed)(layout, lineage.adapters)
    if not config.target_parameters:  # By full names, so that no layer of a tower matches.
        config.target_modules = sorted(
            {key.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0] for key in tensors}
        )
    config.inference_mode = True
    config.save_pretrained(folder)
    save_file(tensors, folder / WEIGHTS_FILE, {"format": "pt"})

    base = load_alone(lineage.base, lineage.name, base_weights=lineage.base_weights)
    not_nf4 = list(_not_nf4(base))
    has_nf4_experts = any(each.dtype == torch.uint8 and each.ndim == 3 for each in base.parameters())
    adapted = peft.PeftModel.from_pretrained(widen_module(base), folder, torch_device="cpu")
    factors = [each for name, each in adapted.named_parameters() if ".lora_" in name]
    found = reference.check_and_round(adapted, factors, dtype)
    if dtype != torch.float32:
        save_file(
            {key: each.to(dtype) for key, each in tensors.items()}, folder / WEIGHTS_FILE, {"format": "pt"}
        )
        found = reference.check(
            peft.PeftModel.from_pretrained(adapted.unload(), folder, torch_device="cpu"), found
        )
    if lineage.base_weights == "float32":
        return reference.gap(found), None
    del base, adapted
    adapted = peft.PeftModel.from_pretrained(
        load_alone(lineage.base, lineage.name), folder, torch_device="cpu"
    )
    return reference.gap(found), Rounding(
        reference.gap(reference.logprobs(adapted)), not_nf4, has_nf4_experts
    )


def _renamed(layout: Any, adapters: list[Path]) -> tuple[Any, dict[str, Tensor]]:
    config = peft.LoraConfig.from_pretrained(adapters[0])
    if config.target_parameters:
        config.target_parameters = [own_name(layout, each) for each in config.target_parameters]
        config.target_modules = [own_name(layout, each) for each in config.target_modules or ()]
    return config, read_adapter(layout, adapters[0])


def _stacked(layout: Any, adapters: list[Path]) -> tuple[Any, dict[str, Tensor]]:
    """The sum of B x A over a chain is one product: of the Bs side by side, and the As one above the other."""
    factors: dict[str, list[Tensor]] = defaultdict(list)
    configs = [with_own_names(layout, peft.LoraConfig.from_pretrained(each)) for each in adapters]
    for folder, config in zip(adapters, configs, strict=True):
        for key, factor in read_adapter(layout, folder).items():
            if config.target_parameters or not (match := _FACTOR.fullmatch(key)):
                raise CoppiceError(
                    f"The adapter in {folder} is more than plain LoRA on linear layers and embeddings, so it cannot "
                    "be joined with the others that this checkpoint rests on. Export it merged."
                )
            factors[key].append(
                factor.float() * (1 if _is_down(key) else _scale(config, match[1], factor.shape[1]))
            )
    # vLLM takes one rank for all layers, so a layer that only some of the chain adapt is filled with zeros.
    downs = {key: torch.cat(each) for key, each in factors.items() if _is_down(key)}
    ups = {key: torch.cat(each, 1) for key, each in factors.items() if not _is_down(key)}
    rank = max(map(len, downs.values()))
    tensors = {key: nn.functional.pad(each, (0, 0, 0, rank - len(each))) for key, each in downs.items()}
    tensors |= {key: nn.functional.pad(each, (0, rank - each.shape[1])) for key, each in ups.items()}
    joined = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=rank,
        fan_in_fan_out=configs[-1].fan_in_fan_out,
        base_model_name_or_path=configs[0].base_model_name_or_path,
        revision=configs[0].revision,
    )
    return joined, tensors


def _is_down(key: str) -> bool:
    return key.endswith((".lora_A.weight", ".lora_embedding_A"))


def _scale(config: Any, layer: str, rank: int) -> float:
    alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
    return float(alpha / (rank**0.5 if config.use_rslora else rank))


def _not_nf4(module: nn.Module, prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        if any(each.dtype == torch.uint8 for each in child.parameters()):
            yield from _not_nf4(child, f"{prefix}{name}.")
        elif any(isinstance(each, nn.Linear) for each in child.modules()):
            yield prefix + name
