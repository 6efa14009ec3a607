"""Divides a GPU's memory between a learner and a vLLM server, from estimates of what each needs."""

import math
from dataclasses import dataclass

from rollouts.engines.vllm.serving import adapter_room, adapter_slots, dtype_of
from trainer.config import EvaluationConfig, RunConfig
from trainer.learner.gradients import LOGITS_PER_CHUNK
from trainer.sampling.model_shape import ModelShape

GIB = 2**30
PROCESS_OVERHEAD = GIB
"""A CUDA context and its libraries' workspaces."""
GRAPHS_AND_PREFILL = 3 * GIB // 2
FRAGMENTATION = 0.1
LOGIT_COPIES = 8
"""How many tensors of the logits' size a loss and its gradient, or a sampler, hold at once."""
LARGEST_SHARE = 0.9
Needs = dict[str, int]
"""Bytes, by what they are for."""


@dataclass(frozen=True)
class Split:
    total: int
    learner: Needs
    server: Needs
    """The least that it can work with. Whatever more it gets becomes key-value cache."""
    share: float
    """The server's part of `total`."""

    @property
    def fits(self) -> bool:
        given = self.share * self.total
        return sum(self.server.values()) <= given <= self.total - sum(self.learner.values())

    def figures(self) -> str:
        learner = f", the learner needs {_itemised(self.learner)}" if self.learner else ""
        return f"The GPU has {self.total / GIB:.1f} GiB{learner}, and vLLM needs {_itemised(self.server)}."


def split_memory(total: int, learner: Needs, server: Needs, share: float | None = None) -> Split:
    """The server gets what the learner leaves, unless `share` is given."""
    left = math.floor(100 * (1 - sum(learner.values()) / total)) / 100
    return Split(total, learner, server, share or max(0.0, min(left, LARGEST_SHARE)))


def learner_needs(config: RunConfig, model: ModelShape, teacher: ModelShape | None = None) -> Needs:
    trained = config.lora.rank * model.linear_widths if config.lora else model.parameters
    needs = {
        "weights": 4 * (model.parameters + (trained if config.lora else 0)),
        "bfloat16 copies": 2 * model.parameters if config.precision == "bfloat16" else 0,
        "gradients": 4 * trained * (2 if config.learner.ranks > 1 else 1),  # Ranks reduce them in a copy.
        "optimizer": 8 * trained,
        "frozen copy": 4 * model.parameters if config.loss.kl_beta and not config.lora else 0,
        "teacher": 4 * teacher.parameters if teacher else 0,
        "activations": _activations(config, model),
        "logits": 4 * LOGIT_COPIES * max(LOGITS_PER_CHUNK["cuda"], model.vocabulary),
        # A layer's gradient before it is added, and the server's buffers while it takes that layer.
        "updates": 0 if config.lora else 4 * model.largest_tensor,
    }
    needs["overhead"] = PROCESS_OVERHEAD + int(FRAGMENTATION * sum(needs.values()))
    return {name: size for name, size in needs.items() if size}


def server_needs(config: RunConfig | EvaluationConfig, model: ModelShape) -> Needs:
    """On each of its GPUs."""
    engine, gpus = config.engine, config.engine.vllm.tensor_parallel
    size = 4 if dtype_of(engine, on_gpu=True) == "float32" else 2
    cache_size = size if engine.vllm.kv_cache_dtype == "auto" else 1
    context = min(engine.context_length or model.context_length, model.context_length)
    needs = {
        "weights": size * model.parameters // gpus,
        f"cache for {context:,} tokens": cache_size * 2 * model.key_width * model.layers * context // gpus,
        "logits": 4 * LOGIT_COPIES * engine.max_batch * model.vocabulary,
        "overhead": PROCESS_OVERHEAD + GRAPHS_AND_PREFILL,
    }
    if isinstance(config, RunConfig) and config.lora:
        rank = adapter_room(config.lora.rank) or config.lora.rank
        needs["adapters"] = size * adapter_slots(config.max_staleness + 1) * rank * model.linear_widths
    return needs


def _activations(config: RunConfig, model: ModelShape) -> int:
    """What the backward pass keeps of one micro-batch."""
    tokens = max(config.token_budget, config.max_trace_tokens or config.sampling.max_tokens)
    inner = 4 * model.feed_forward_width + 6 * model.query_width + 2 * model.key_width
    layer = 4 * 6 * model.width + (2 if config.precision == "bfloat16" else 4) * inner
    if config.offload_activations:
        return 2 * tokens * layer
    kept = 4 * model.width if config.gradient_checkpointing else layer
    return tokens * (model.layers * kept + 2 * layer)  # The layer in hand has its gradients too.


def _itemised(needs: Needs) -> str:
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in needs.items())
    return f"{sum(needs.values()) / GIB:.1f} GiB ({parts})"
