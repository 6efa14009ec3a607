"""Reads a model's shape from its config files, by building it without weights."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, is_adapter, lora_targets, original_base
from rollouts.modeling.architecture import (
    body_of,
    context_length,
    explained,
    layer_config,
    layers_of,
    long_rope_from,
    quantisation_of,
    read_config,
    skeleton,
)
from rollouts.modeling.attention import layer_window
from rollouts.modeling.files import model_folder
from rollouts.modeling.language_model import TREE_LAYERS
from rollouts.modeling.narrow import is_matrix, takes_nf4
from rollouts.modeling.processor import VISION_FAMILIES
from trainer.config import RunConfig
from trainer.memory.shape import Attention, Encoder, Experts, Layer, ModelShape, Recurrence, Weights
from trainer.store.manifest import FILE as MANIFEST


def fetch_shape(name: str) -> ModelShape:
    """Downloads no weights. A model that cannot be trained is refused by name."""
    return read_shape(model_folder(name, weights=False), name)


def teacher_shape(config: RunConfig) -> ModelShape | None:
    return fetch_shape(name) if (name := config.loss.teacher_model) else None


def read_shape(folder: Path, name: str = "") -> ModelShape:
    config = read_config(original_base(folder, weights=False), name)
    try:
        shape = shape_of(config)
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise CoppiceError(
            f"Model '{name or folder}', of the family {config.model_type}, could not be built from its config."
            f"\n\n{explained(error)}"
        ) from None
    if not is_adapter(folder):
        return shape
    can_go_on = (folder / MANIFEST).exists() and not is_adapter(adapter_base(folder, weights=False))
    return replace(shape, is_adapter=True, vllm_context=shape.vllm_context if can_go_on else 0)


def shape_of(config: Any) -> ModelShape:
    module = skeleton(config)
    text, body, head = module.config.get_text_config(), body_of(module), module.get_output_embeddings()
    marked = layers_of(module)
    layers = marked or max(
        (list(each) for each in body.modules() if isinstance(each, nn.ModuleList)), key=len
    )
    inner = {each for layer in layers for each in layer.modules()}
    language = {*body.modules(), *head.modules()}
    named = {name: each for name, each in module.named_modules() if each in language}
    kinds = set(getattr(text, "layer_types", None) or ())
    is_mamba = any(hasattr(each, "ssm_state_size") for each in inner)
    return ModelShape(
        family=config.model_type,
        width=text.hidden_size,
        vocabulary=len(head.weight),
        context_length=context_length(config),
        vllm_context=0 if quantisation_of(config) else long_rope_from(config) or context_length(config),
        layers=list(Counter(_layer(text, index, each) for index, each in enumerate(layers)).items()),
        outer=_weights(language - inner),
        towers=_weights(set(module.modules()) - language),
        largest_tensor=max(each.numel() for each in body.parameters()),
        linear_parameters=sum(each.weight.numel() for each in language if type(each) is nn.Linear),
        adaptable={name: widths for name, each in named.items() if (widths := _widths(each))},
        default_targets=lora_targets(module, config.model_type),
        takes_tree=body._can_set_attn_implementation() and kinds <= TREE_LAYERS and not is_mamba,
        is_eager=text._attn_implementation == "eager" or bool(getattr(text, "attn_logit_softcapping", None)),
        encoder=_encoder(config, set(module.modules()) - language)
        if config.model_type in VISION_FAMILIES
        else None,
    )


def _encoder(config: Any, modules: set[nn.Module]) -> Encoder:
    own = config.vision_config
    blocks = next(
        each
        for each in modules
        if isinstance(each, nn.ModuleList)
        and any("Attention" in type(part).__name__ for part in each.modules())
    )
    linear = [each for each in blocks[0].modules() if isinstance(each, nn.Linear)]
    if pooled := getattr(config, "mm_tokens_per_image", None):
        patches = (own.image_size // own.patch_size) ** 2 // pooled
    else:
        patches = (getattr(config, "scale_factor", None) or own.spatial_merge_size) ** 2
    return Encoder(
        layers=len(blocks),
        width=min(each.in_features for each in linear),
        inner_width=max(each.in_features for each in linear),
        patch_values=3 * own.patch_size**2 * getattr(own, "temporal_patch_size", 1),
        patches_per_token=patches,
        adaptable_widths=sum(sum(each.weight.shape) for each in modules if isinstance(each, nn.Linear)),
    )


def _weights(modules: Iterable[nn.Module], *, in_layer: bool = False, raw: Iterable[Any] = ()) -> Weights:
    """By the rules of `rollouts.modeling.placement`. A tied matrix counts once."""
    owners = {weight: each for each in modules for weight in each.parameters(recurse=False)}
    counts: Counter[str] = Counter()
    for weight, owner in owners.items():
        is_large = is_matrix(owner, weight) and owner not in raw
        narrow = "nf4" if is_large and in_layer and takes_nf4(owner, weight) else "bfloat16"
        counts[narrow if is_large else "float32"] += weight.numel()
    return Weights(**counts)


def _widths(layer: nn.Module) -> tuple[int, int] | None:
    if not isinstance(layer, nn.Linear | nn.Embedding | Conv1D):
        return None
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)


def _layer(text: Any, index: int, layer: nn.Module) -> Layer:
    named = dict(layer.named_modules())

    def of_class(ending: str) -> list[Any]:
        return [each for each in named.values() if type(each).__name__.endswith(ending)]

    def inputs(modules: Iterable[nn.Module]) -> list[int]:
        return [widths[0] for each in modules if (widths := _widths(each))]

    recurrence = _recurrence(layer)
    attention = next((_attention(text, index, each) for each in of_class("Attention")), None)
    norms = [each.weight.numel() for each in of_class("Norm") if getattr(each, "weight", None) is not None]
    normed = sum(width for width in norms if width >= text.hidden_size)
    if attention and attention.head_width in norms:  # Each head of the queries and the keys has one.
        normed += attention.query_width + attention.key_width
    blocks = of_class("MLP")
    raw = [each for name, each in named.items() if name.endswith("dt_proj")]
    return Layer(
        weights=_weights(named.values(), in_layer=True, raw=raw),
        normed_width=normed,
        inner_width=sum(sum(inputs(each.children())[-1:]) for each in blocks),
        input_width=sum(inputs(named.values())),
        is_fused=getattr(text, "hidden_act", "") == "silu"
        and all(hasattr(each, "gate_proj") for each in blocks),
        attention=attention,
        recurrence=recurrence,
        experts=next((_experts(text, each) for each in named.values() if _stacked(each)), None),
    )


def _attention(text: Any, index: int, module: Any) -> Attention:
    own = layer_config(text, index)
    heads = getattr(own, "num_attention_heads", 1)
    width = getattr(module, "qk_head_dim", None) or getattr(module, "head_dim", text.hidden_size // heads)
    return Attention(
        heads=heads,
        key_heads=getattr(own, "num_key_value_heads", None) or heads,
        head_width=width,
        window=layer_window(text, index),
        stores_keys=not getattr(module, "is_kv_shared_layer", False),
        is_plain=not (hasattr(module, "sinks") or getattr(text, "attn_logit_softcapping", None)),
    )


def _recurrence(layer: nn.Module) -> Recurrence | None:
    mixer: Any
    for mixer in layer.modules():
        if convolution := next((each for each in mixer.children() if isinstance(each, nn.Conv1d)), None):
            if hasattr(mixer, "head_k_dim"):  # The gated delta rule.
                values, keys = mixer.num_v_heads * mixer.head_v_dim, mixer.head_k_dim
            else:
                keys = getattr(mixer, "ssm_state_size", 0)
                values = getattr(mixer, "intermediate_size", 0) if keys else 0
            return Recurrence(convolution.in_channels, convolution.kernel_size[0], values, values * keys)
    return None


def _stacked(module: nn.Module) -> bool:
    return any(each.ndim == 3 and is_matrix(module, each) for each in module.parameters(recurse=False))


def _experts(text: Any, module: Any) -> Experts:
    per_token = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 1
    return Experts(
        _weights([module], in_layer=True), per_token, module.down_proj[0].numel() // text.hidden_size
    )
