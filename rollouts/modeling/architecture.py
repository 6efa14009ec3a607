"""What a model is, from its config alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from rollouts.errors import CoppiceError
from rollouts.modeling.trust import VARIABLE, is_trusted

DEFAULT_CONTEXT_LENGTH = 32_768
DEQUANTISED = ("mxfp4", "fp8")
"""Formats of checkpoints that transformers can widen as it loads them, with no kernel from the hub."""


def read_config(folder: Path, name: str = "") -> Any:
    """Refuses, by name, a model that cannot be trained."""
    title = f"Model '{name}'" if name else f"The model in {folder}"
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=is_trusted(folder))
    except Exception as error:
        raise CoppiceError(f"{title} could not be read.\n\n{explained(error)}") from None
    if (method := quantisation_of(config)) and method not in DEQUANTISED:
        raise CoppiceError(
            f"{title} is quantised with {method}, whose weights cannot be trained. Name the model that it was made "
            "from, and set base_weights: nf4 with lora if that is too large."
        )
    has_own_class = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal(config)
    is_encoder = getattr(config, "is_decoder", None) is False and hasattr(config, "type_vocab_size")
    if config.is_encoder_decoder or is_encoder or not (is_known or has_own_class):
        raise CoppiceError(
            f"{title} is of the family {config.model_type}, which is no causal language model."
        )
    return config


def quantisation_of(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    return dict(settings).get("quant_method", "bitsandbytes") if settings else None


def auto_class(config: Any) -> Any:
    """It gives the checkpoint's own class, so that adapters and exports have the names that others expect."""
    return AutoModelForImageTextToText if _is_multimodal(config) else AutoModelForCausalLM


def skeleton(config: Any) -> Any:
    """The model with no weights."""
    trusted = bool(config.name_or_path) and is_trusted(Path(config.name_or_path))
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trusted)


def body_of(module: Any) -> Any:
    """The language model without its output head, and without any vision or audio tower."""
    while (inner := module.get_decoder() if hasattr(module, "get_decoder") else module) is not module:
        module = inner
    return module.model if module.get_output_embeddings() is not None and hasattr(module, "model") else module


def layers_of(module: Any) -> list[Any]:
    """The repeated blocks of the body. Empty where transformers does not mark them."""
    return [each for each in body_of(module).modules() if isinstance(each, GradientCheckpointingLayer)]


def is_tied(module: Any) -> bool:
    return module.get_output_embeddings().weight is module.get_input_embeddings().weight


def layer_config(config: Any, layer: int) -> Any:
    """Of a text config. Gemma 4's layers differ in their widths."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH


def long_rope_from(config: Any) -> int | None:
    """Under LongRoPE, as in Phi, the whole of a row that is longer than this has other position embeddings."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def explained(error: Exception) -> str:
    if "trust_remote_code" not in str(error):
        return str(error)
    return f"It has Python code of its own. An administrator can allow that by listing it in {VARIABLE}."


def _is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
