"""What vLLM cannot sample, or would sample from other weights or positions than the learner's."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from rollouts.engines.vllm.images import NO_BIDIRECTIONAL_ATTENTION
from rollouts.engines.vllm.serving import LORA_RANKS, adapter_room
from rollouts.engines.weights import CANARY_IDS
from rollouts.modeling.adapters import (
    CONFIG_FILE,
    UNSUPPORTED,
    WEIGHTS_FILE,
    adapter_rank,
    is_adapter,
    lora_targets,
)
from rollouts.modeling.architecture import (
    context_length,
    long_rope_from,
    quantisation_of,
    read_config,
    skeleton,
)
from rollouts.modeling.processor import VISION_FAMILIES
from trainer.config import EvaluationConfig, RunConfig
from trainer.store.manifest import FILE as MANIFEST

BEYOND_PLAIN_LORA = (
    *("use_dora", "modules_to_save", "target_parameters", "lora_bias", "trainable_token_indices"),
    *("rank_pattern", "alpha_pattern", *UNSUPPORTED),
)
"""Settings of peft. vLLM passes over most of them in silence, and an evaluation has no learner to compare with."""
TOWER = re.compile(r"\.(visual|vision_model|vision_tower|connector|multi_modal_projector)\.")
LOADED_ONCE = ("gpt_oss",)
"""Their loaders copy straight into parameters, which a reload has swapped for empty ones. The checksum still agrees."""


def adapted(
    config: RunConfig | EvaluationConfig, folder: Path, adapter: Path | None
) -> tuple[int | None, list[str]]:
    """The rank of the adapters that are to come, and the last parts of their layers' names."""
    if adapter and (adapter / WEIGHTS_FILE).exists():
        with safe_open(adapter / WEIGHTS_FILE, "pt") as saved:
            layers = [key.partition(".lora_")[0] for key in saved.keys() if ".lora_" in key]  # noqa: SIM118
        rank = adapter_rank(adapter)
    elif isinstance(config, RunConfig) and config.lora:
        module = skeleton(read_config(folder, config.model))
        rank, layers = config.lora.rank, lora_targets(module, config.model, config.lora.target_modules)
    else:
        return None, []
    return rank, sorted({name.rpartition(".")[2] for name in layers})


def obstacles(
    config: RunConfig | EvaluationConfig,
    folder: Path,
    adapter: Path | None,
    *,
    on_gpu: bool,
    images: bool = False,
) -> Iterator[str]:
    """Clauses that follow "because", each with its remedy. `adapter` is one that is to be evaluated."""
    if is_adapter(folder):
        yield f"model '{config.model}' is an adapter. Merge it into its base, and name that model."
        return
    run = config if isinstance(config, RunConfig) else None
    temperatures = {"sampling": run.sampling.temperature} if run else {}
    for section, temperature in {**temperatures, "eval": config.eval.temperature}.items():
        if temperature and not 0.01 <= temperature <= 2:  # It refuses a higher one, and raises a lower one.
            yield f"it takes only temperatures from 0.01 to 2. Change {section}.temperature."
    rank = adapter_rank(adapter) if adapter else run.lora.rank if run and run.lora else None
    if rank and not adapter_room(rank):
        yield f"it takes no adapter of a rank above {LORA_RANKS[-1]}. Lower lora.rank."
    if rank and on_gpu and config.engine.vllm.dtype == "float32":
        yield "its LoRA kernels for a GPU take only 16 bits. Unset engine.vllm.dtype."
    if config.base_weights == "nf4" and (rank or not run):
        yield "it would sample from other weights than the nf4 ones that base_weights asks for."
    if adapter:
        yield from _of_saved_adapter(adapter)
    if run and run.lora and run.lora.target_modules:
        yield from _of_targets(run.lora.target_modules, folder, config.model)
    model = read_config(folder, config.model)
    family = VISION_FAMILIES.get(model.model_type)
    if images and family and family.is_bidirectional and not (on_gpu or config.engine.vllm.urls):
        yield f"{NO_BIDIRECTIONAL_ATTENTION}."
    if run and run.lora and run.train_vision_encoder:
        yield "it is given no adapters for the vision encoder. Unset train_vision_encoder or lora."
    elif adapter and family and _adapts_vision(adapter):
        yield "it is given no adapters for the vision encoder, and this one has some. Evaluate a merged export."
    is_reloaded = not rank and (run or (folder / MANIFEST).exists())
    if is_reloaded and model.model_type in LOADED_ONCE:
        yield f"it keeps the old experts of a {model.model_type} model when it is given new weights. Use lora."
    if (method := quantisation_of(model)) and (run or adapter):
        yield (
            f"it would compute with the checkpoint's {method} kernels, whereas training dequantises the weights. "
            "Name a 16-bit copy of the model."
        )
    context = min(config.engine.context_length or context_length(model), context_length(model))
    if (limit := long_rope_from(model)) and max(context, len(CANARY_IDS) + 1) > limit:
        yield (
            f"with a context above {limit} tokens it gives short rows LongRoPE's long frequencies, unlike the "
            f"learner. Set engine.context_length to {limit} or less."
        )


def _adapts_vision(adapter: Path) -> bool:
    if not (adapter / WEIGHTS_FILE).exists():
        return False
    with safe_open(adapter / WEIGHTS_FILE, "pt") as saved:
        return any(TOWER.search(key) for key in saved.keys())  # noqa: SIM118


def _of_saved_adapter(adapter: Path) -> Iterator[str]:
    settings = json.loads((adapter / CONFIG_FILE).read_text())
    for name in filter(settings.get, BEYOND_PLAIN_LORA):
        yield f"it is given only plain LoRA, and this adapter has {name}. Evaluate a merged export."
    if (start := settings.get("init_lora_weights", True)) not in (True, False, "gaussian"):
        yield f"it leaves the base as it is, which init_lora_weights: {start} may not. Evaluate a merged export."


def _of_targets(wanted: list[str], folder: Path, model_name: str) -> Iterator[str]:
    module = skeleton(read_config(folder, model_name))
    for name in lora_targets(module, model_name, wanted):
        layer, remedy = (
            module.get_submodule(name),
            f"Take {name.rpartition('.')[2]} out of lora.target_modules.",
        )
        if layer is module.get_output_embeddings():
            yield f"its weights cannot be checked under an adapted head. {remedy}"
        elif not (isinstance(layer, nn.Linear | Conv1D) or layer is module.get_input_embeddings()):
            yield f"it is given adapters only for linear layers and the embedding, and {name} is neither. {remedy}"
