"""Loads a model and its tokenizer from a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, FineGrainedFP8Config, GenerationConfig, Mxfp4Config
from transformers.utils import logging

from rollouts.chat.format import ChatFormat
from rollouts.chat.images import blind
from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import (
    adapter_base,
    attach_adapter,
    freeze_adapter,
    is_adapter,
    is_plain_lora,
    original_base,
    trained_on,
    widen_module,
)
from rollouts.modeling.architecture import (
    auto_class,
    context_length,
    explained,
    layers_of,
    quantisation_of,
    read_config,
    skeleton,
)
from rollouts.modeling.files import Report, hub_revision, model_folder
from rollouts.modeling.narrow import NARROWEST_FIRST, BaseWeights
from rollouts.modeling.placement import Shard, placing
from rollouts.modeling.processor import VISION_FAMILIES, ImageProcessor
from rollouts.modeling.trust import is_trusted

logging.disable_progress_bar()


def trainable_folder(name: str, revision: str | None = None, report: Report | None = None) -> Path:
    """As `model_folder`, but a model that cannot be trained is refused before its weights are fetched."""
    folder = model_folder(name, revision, weights=False)
    read_config(original_base(folder, weights=False), name)
    return model_folder(name, hub_revision(folder) or revision, report)


def load_module(
    folder: Path,
    name: str,
    device: torch.device | str = "cpu",
    base_weights: BaseWeights = "float32",
    shard: Shard | None = None,
) -> Any:
    """In its checkpoint's own class. An adapter becomes part of its base, whose values are those it was trained on."""
    if not is_adapter(folder):
        return _load_whole(folder, name, device, base_weights, shard)
    held = min(base_weights, trained_on(folder), key=NARROWEST_FIRST.index)
    if base_weights == "float32" or not is_plain_lora(folder):
        base = widen_module(load_module(adapter_base(folder), name, device, held))
    else:
        base = load_module(adapter_base(folder), name, device, held, shard)
    return freeze_adapter(attach_adapter(base, folder))


def _load_whole(
    folder: Path, name: str, device: torch.device | str, base_weights: BaseWeights, shard: Shard | None
) -> Any:
    config = read_config(folder, name)
    options: dict[str, Any] = {}
    if method := quantisation_of(config):
        options["quantization_config"] = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}[method](
            dequantize=True
        )
    try:
        layers = layers_of(skeleton(config)) if shard or base_weights == "nf4" else []
        with placing({type(each) for each in layers}, base_weights, device, shard):
            module, report = auto_class(config).from_pretrained(
                folder,
                dtype=torch.float32 if base_weights == "float32" else torch.bfloat16,
                use_safetensors=True,
                use_kernels=False,  # They come from the hub, and in eval mode need have no backward pass.
                trust_remote_code=is_trusted(folder),
                output_loading_info=True,
                **options,
            )
    except (CoppiceError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CoppiceError(
            f"Model '{name}' could not be loaded as a causal language model.\n\n{explained(error)}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise CoppiceError(f"Model '{name}' lacks weights, such as {missing[0]}, that would be left random.")
    if base_weights == "nf4" and not any(each.dtype == torch.uint8 for each in module.parameters()):
        raise CoppiceError(
            f"base_weights: model '{name}' has no layers that nf4 could hold. Choose bfloat16."
        )
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device, torch.float32 if buffer.dtype == torch.bfloat16 else None)
    return module


def load_tokenizer(folder: Path, name: str) -> Any:
    if is_adapter(folder) and not (folder / "tokenizer_config.json").exists():
        folder = original_base(folder, weights=False)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted(folder))
    except Exception as error:
        raise CoppiceError(
            f"The tokenizer of model '{name}' could not be loaded.\n\n{explained(error)}"
        ) from None
    tokenizer.name_or_path = name
    return tokenizer


def load_processor(folder: Path, name: str, kwargs: Mapping[str, Any] | None = None) -> ImageProcessor | None:
    """None for a model that cannot be shown images."""
    config = read_config(folder := original_base(folder, weights=False), name)
    return (
        ImageProcessor(folder, name, config, kwargs or {}) if config.model_type in VISION_FAMILIES else None
    )


def chat_format(
    folder: Path,
    name: str,
    template: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    tool_call_format: str = "auto",
    processor_kwargs: Mapping[str, Any] | None = None,
) -> ChatFormat:
    tokenizer, processor = load_tokenizer(folder, name), load_processor(folder, name, processor_kwargs)
    if processor_kwargs:
        if not processor:
            raise CoppiceError(f"processor_kwargs: {blind(name)}")
        processor.check_kwargs()
    if processor and not tokenizer.chat_template:
        tokenizer.chat_template = processor.template
    folder = original_base(folder, weights=False)
    has_own = (folder / "generation_config.json").exists()
    stop_ids = (
        GenerationConfig.from_pretrained(folder) if has_own else read_config(folder).get_text_config()
    ).eos_token_id
    return ChatFormat(
        tokenizer,
        [stop_ids] if isinstance(stop_ids, int) else stop_ids or (),
        template,
        template_kwargs,
        tool_call_format,
        processor,
    )


def context_length_of(folder: Path) -> int:
    return context_length(read_config(original_base(folder, weights=False)))
