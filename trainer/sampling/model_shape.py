"""The sizes of a model that decide how much memory it needs, read without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, is_adapter
from rollouts.modeling.architecture import DEFAULT_CONTEXT_LENGTH
from rollouts.modeling.trust import is_trusted


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    largest_tensor: int
    layers: int
    width: int
    feed_forward_width: int
    """Over all the experts that one token passes."""
    query_width: int
    key_width: int
    vocabulary: int
    context_length: int
    linear_widths: int
    """The inputs and outputs of all linear layers but the head: an adapter's parameters for each rank."""


def read_shape(folder: Path) -> ModelShape:
    if is_adapter(folder):
        return read_shape(adapter_base(folder))
    try:
        return shape_of(AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted(folder)))
    except (OSError, ValueError, KeyError) as error:
        raise CoppiceError(f"{folder} does not describe a causal language model.\n\n{error}") from None


def shape_of(config: Any) -> ModelShape:
    trusted = bool(config.name_or_path) and is_trusted(Path(config.name_or_path))
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(config, trust_remote_code=trusted)
    text, head = config.get_text_config(), module.get_output_embeddings()

    def setting(name: str, default: int) -> int:
        value = getattr(text, name, None) or default
        return int(max(value) if isinstance(value, list) else value)  # Some give one for each layer.

    width, heads = text.hidden_size, setting("num_attention_heads", 1)
    head_width, dense = setting("head_dim", width // heads), setting("intermediate_size", 4 * width)
    routed = setting("num_experts_per_tok", 0) * setting("moe_intermediate_size", dense)
    linear = [each for each in module.modules() if isinstance(each, torch.nn.Linear | Conv1D)]
    return ModelShape(
        parameters=sum(each.numel() for each in module.parameters()),
        largest_tensor=max(each.numel() for each in module.parameters()),
        layers=text.num_hidden_layers,
        width=width,
        feed_forward_width=max(dense, routed),
        query_width=heads * head_width,
        key_width=setting("num_key_value_heads", heads) * head_width,
        vocabulary=len(head.weight),
        context_length=setting("max_position_embeddings", DEFAULT_CONTEXT_LENGTH),
        linear_widths=sum(sum(each.weight.shape) for each in linear if each is not head),
    )
