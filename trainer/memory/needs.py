"""What each process of a run holds at its peak: the learner, the torch engine and vLLM."""

from dataclasses import dataclass, replace
from typing import Literal

from rollouts.engines.vllm.serving import adapter_room, adapter_slots, dtype_of
from rollouts.modeling.limits import (
    IMAGE_CACHE_BYTES,
    INITIAL_SLOTS,
    LOGITS_PER_CHUNK,
    PACK_FROM_TOKENS,
    PREFILL_TOKENS,
    SPARE_STATES,
    TILE_LIMITS,
    most_held,
    shortest_trunk,
)
from trainer.config import EvaluationConfig, RunConfig
from trainer.memory.activations import Pass
from trainer.memory.images import encoder_activations, encoder_working, expects_images
from trainer.memory.shape import ModelShape

GIB = 2**30
PROCESS_OVERHEAD = {"cuda": GIB, "cpu": GIB // 2}
"""A CUDA context and its libraries' workspaces. On a CPU, Python with torch, transformers and a tokenizer."""
GRAPHS_AND_PREFILL = 3 * GIB // 2
"""vLLM's."""
FRAGMENTATION = 0.1
"""Of what is allocated and freed again and again."""
LOSS_COPIES, SAMPLER_COPIES = 4, 8
"""How many float32 tensors of the logits' size a loss and its gradient, or a sampler, hold at once."""
OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2 + 2 * 4 / 256}
"""For each trained parameter. The 8-bit moments have a float32 scale for each block of 256."""
FIXED = ("weights", "adapter", "gradients", "optimizer", "reference", "teacher")
"""The parts that no workload changes."""
Needs = dict[str, int]
"""Bytes, by what they are for."""


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    memory_bytes: int
    name: str = ""
    count: int = 1
    """How many like it the worker has."""
    has_vllm: bool = False
    has_bfloat16: bool = True
    """Of a GPU. Those before Ampere have not."""


@dataclass(frozen=True)
class Workload:
    """What the settings do not say."""

    prompt_tokens: int = 512
    evaluates: bool = True
    image_tokens: int | None = None
    """Among a prompt's. Unless known: all where the settings speak of images, and else none."""


USUAL = Workload()


def base_weights_on(config: RunConfig, device: Device) -> str:
    return config.base_weights if config.base_weights != "auto" else _auto_format(device)


def precision_on(config: RunConfig, device: Device) -> str:
    return config.precision if config.precision != "auto" else _auto_format(device)


def lengths(config: RunConfig, model: ModelShape, work: Workload) -> tuple[int, int]:
    """Of a prompt, and of the longest trace. Only `max_trace_tokens` tells of further turns."""
    trace = config.max_trace_tokens or work.prompt_tokens + config.sampling.max_tokens
    trace = min(trace, context_of(config, model))
    return min(work.prompt_tokens, trace - 1), trace


def image_tokens(config: RunConfig | EvaluationConfig, model: ModelShape, work: Workload) -> int:
    assumed = work.prompt_tokens * expects_images(config) if work.image_tokens is None else work.image_tokens
    return assumed if model.encoder else 0


def learner_needs(
    config: RunConfig,
    model: ModelShape,
    device: Device,
    teacher: ModelShape | None = None,
    work: Workload = USUAL,
    *,
    samples: bool = False,
) -> Needs:
    """Of one rank. If it `samples`, the torch engine shares its weights and takes turns with it."""
    shards = config.learner.ranks if config.learner.strategy == "fsdp" else 1
    frozen, step = base_weights_on(config, device), _learners_pass(config, model, device, work)
    adapter = _adapter(config, model) // shards
    trained = adapter if config.lora else model.layer_parameters // shards + model.outer.count
    trained += model.towers.count * (config.train_vision_encoder and not config.lora)
    recomputed = config.gradient_checkpointing
    kept = step.kept(recomputed=recomputed)
    # FSDP gathers trained matrices in bfloat16 already, and offloading takes their copies along.
    keeps_copies = not (recomputed or (step.trains_all and (shards > 1 or config.offload_activations)))
    needs = {
        "weights": model.size(step.base_weights, shards),
        "adapter": 4 * adapter,
        "gradients": 4 * trained,
        "optimizer": int(OPTIMIZER_BYTES[config.optimizer.name] * trained),
        "reference": model.size(frozen, shards) if config.loss.kl_beta and not config.lora else 0,
        "teacher": teacher.size(frozen, shards) if teacher else 0,
        "gathered layers": _gathered(step) if shards > 1 else 0,
        "bfloat16 copies": keeps_copies
        * sum(count * step.rounded_copies(each) for each, count in model.layers),
        "activations": 0 if config.offload_activations else kept,
        "shared prompt": step.carried(),
    }
    for_images, encoding = _images(config, step, work, learns=True)
    needs |= for_images
    # These come while no activations are held, and so have their room too.
    idle = [_check(step), encoding]
    if teacher:
        teaching = Pass(teacher, device.kind, frozen, step.size, step.tokens, step.depth)
        idle += [teaching.working() + teaching.head_copy(), _check(teaching)]
    if samples:
        held, sampling = _engine(config, step, work)
        needs, idle = needs | held, [*idle, sampling]
    loss = _loss(step, config.groups_per_step * config.group_size, distils=bool(teacher))
    busy = max(step.working(recomputed=recomputed), loss)
    needs["working memory"] = max(busy, max(idle) - needs["activations"])
    return _with_overhead(needs, device)


def collector_needs(config: RunConfig, model: ModelShape, device: Device, work: Workload = USUAL) -> Needs:
    """Of the torch engine in a process of its own."""
    step = _learners_pass(config, model, device, work)
    held, sampling = _engine(config, step, work)
    weights = {"weights": model.size(step.base_weights), "adapter": 4 * _adapter(config, model)}
    if device.kind == "cpu" and not config.lora:  # A GPU's are read into the host's memory.
        held["incoming weights"] = weights["weights"]
    for_images, encoding = _images(config, step, work, learns=False)
    working = {"working memory": max(sampling, _check(step), encoding)}
    return _with_overhead(weights | held | for_images | working, device)


def server_needs(
    config: RunConfig | EvaluationConfig, model: ModelShape, device: Device, work: Workload = USUAL
) -> Needs:
    """The least that vLLM can work with, on each of its GPUs."""
    engine, on_gpu = config.engine, device.kind == "cuda"
    gpus, context = engine.vllm.tensor_parallel if on_gpu else 1, context_of(config, model)
    size = 4 if dtype_of(engine, on_gpu=on_gpu) == "float32" else 2
    # A sliding layer keeps its window, and the chunk of a prompt that is being computed.
    values = sum(
        count
        * 2
        * each.head_width
        * -(-each.key_heads // gpus)
        * min(context, (each.window or context) + PREFILL_TOKENS)
        for layer, count in model.layers
        if (each := layer.attention) and each.stores_keys
    )
    needs = {
        "weights": size * (model.parameters - model.towers.count) // gpus,
        "KV cache": values * (size if engine.vllm.kv_cache_dtype == "auto" else 1),
        "recurrent states": engine.max_batch * _state(model, size) // gpus,
        "logits": 4 * SAMPLER_COPIES * engine.max_batch * model.vocabulary,
        "overhead": PROCESS_OVERHEAD[device.kind] + GRAPHS_AND_PREFILL,
    }
    if model.encoder and (shown := image_tokens(config, model, work)):
        needs["vision encoder"] = size * model.towers.count // gpus + encoder_working(
            model.encoder, shown, size
        )
    if isinstance(config, RunConfig) and config.lora:
        room = (adapter_room(config.lora.rank) or config.lora.rank) * adapter_slots(config.max_staleness + 1)
        needs["adapters"] = size * room * sum(map(sum, model.adapted(None)))
    return {name: each for name, each in needs.items() if each}


def _auto_format(device: Device) -> str:
    return "bfloat16" if device.kind == "cuda" and device.has_bfloat16 else "float32"


def context_of(config: RunConfig | EvaluationConfig, model: ModelShape) -> int:
    return min(config.engine.context_length or model.context_length, model.context_length)


def _adapter(config: RunConfig, model: ModelShape) -> int:
    if not config.lora:
        return 0
    tower = model.encoder.adaptable_widths if model.encoder and config.train_vision_encoder else 0
    return config.lora.rank * (sum(map(sum, model.adapted(config.lora.target_modules))) + tower)


def _images(config: RunConfig, step: Pass, work: Workload, *, learns: bool) -> tuple[Needs, int]:
    """What a process keeps for them, and what encoding holds besides. The cache is in the host's memory."""
    model = step.model
    if not model.encoder or not (shown := image_tokens(config, model, work)):
        return {}, 0
    groups = config.groups_per_step * (
        config.max_staleness + 1 if config.train_vision_encoder else config.steps or 2**31
    )
    held = {
        "image features": min(IMAGE_CACHE_BYTES, 4 * groups * shown * model.width) * (step.device == "cpu")
    }
    if learns and config.train_vision_encoder:
        of_a_group = _tokens(model, 1, config.group_size, step.prompt, step.depth)
        prompts = min(config.groups_per_step, -(-step.tokens // of_a_group))
        held["vision encoder's activations"] = encoder_activations(
            model.encoder, prompts * shown, step.size, config.gradient_checkpointing
        )
    return held, encoder_working(model.encoder, shown, step.size)


def _tokens(model: ModelShape, prompts: int, rollouts: int, prompt: int, trace: int) -> int:
    """In a tree, the rollouts of a task share its prompt."""
    return prompts * prompt + rollouts * (trace - prompt) if model.takes_tree else rollouts * trace


def _learners_pass(config: RunConfig, model: ModelShape, device: Device, work: Workload) -> Pass:
    """Over the largest micro-batch."""
    (prompt, trace), groups = lengths(config, model, work), config.groups_per_step
    whole = _tokens(model, groups, groups * config.group_size, prompt, trace)
    has_trunks = model.takes_tree and config.learner.strategy != "fsdp"
    room = most_held(config.token_budget, trace) if has_trunks else config.token_budget
    is_split = has_trunks and _tokens(model, 1, config.group_size, prompt, trace) > room
    is_trunk = is_split and prompt >= shortest_trunk(config.token_budget, trace, device.kind)
    share = 1.0
    if config.lora and (targets := config.lora.target_modules):
        chosen, usual = (sum(inputs for inputs, _ in model.adapted(each)) for each in (targets, None))
        share = min(1.0, chosen / max(1, usual))
    return Pass(
        model,
        device.kind,
        base_weights_on(config, device) if config.lora else "float32",
        size=2 if precision_on(config, device) == "bfloat16" else 4,
        tokens=max(trace, min(room, whole)),
        depth=trace,
        prompt=prompt,
        trunk=prompt if is_trunk else 0,
        trains_all=not config.lora,
        trained_share=share,
    )


def _gathered(step: Pass) -> int:
    """The layer in hand and the one that FSDP fetches ahead, and a whole layer's gradient before it is scattered."""
    weights = max((layer.weights for layer, _ in step.model.layers), key=lambda each: each.count)
    return (3 * step.size + 4) * weights.count if step.trains_all else 2 * weights.size(step.base_weights)


def _loss(step: Pass, rollouts: int, *, distils: bool) -> int:
    """One chunk of logits, and the gradient of the head or the embeddings before it is added to the others."""
    model = step.model
    sampled = min(step.tokens, rollouts * (step.depth - step.prompt))
    rows = min(sampled, max(1, LOGITS_PER_CHUNK[step.device] // model.vocabulary))
    logits = 4 * LOSS_COPIES * (1 + distils) * rows * model.vocabulary
    return logits + step.head_copy() + step.trains_all * 4 * model.largest_tensor


def _check(step: Pass) -> int:
    """A model is checked on a few tokens in float32, whatever the precision."""
    check = replace(step, size=4, tokens=16, depth=16, prompt=0, trains_all=False)
    return max(check.working(), check.head_copy())


def _engine(config: RunConfig, step: Pass, work: Workload) -> tuple[Needs, int]:
    """What the torch engine keeps, and what one of its passes holds besides."""
    model, engine, (prompt, trace) = step.model, config.engine, lengths(config, step.model, work)
    batches = [(config.groups_per_step * (config.max_staleness + 1), config.group_size, trace)]
    if work.evaluates:
        longest = prompt + config.eval.max_tokens if config.eval.max_tokens else trace
        batches.append((config.eval.tasks or engine.max_batch, config.eval.samples, longest))
    running = tokens = 0
    for tasks, each, length in batches:
        calls = min(engine.max_batch, tasks * each, max(1, engine.cache_tokens // max(1, length - prompt)))
        in_flight = _tokens(model, -(-calls // each), calls, prompt, length)
        running, tokens = max(running, calls), max(tokens, min(in_flight, max(engine.cache_tokens, length)))
    slots, states = tokens, running
    if model.takes_tree:  # As `PrefixCache` and `StateCache` grow.
        slots, states = INITIAL_SLOTS, 1 + running + max(SPARE_STATES, running // 2) + SPARE_STATES
        while slots < tokens:
            slots += max(INITIAL_SLOTS, slots // 2)
        slots = max(tokens, min(slots, engine.cache_tokens))
    stored = [
        (heads, count) for layer, count in model.layers if (heads := layer.attention) and heads.stores_keys
    ]
    is_packed = (step.device, step.size, step.base_weights) == ("cpu", 4, "float32")
    packed = model.linear_parameters + _adapter(config, model)
    held = {
        "KV cache": slots * 2 * step.size * sum(count * each.key_width for each, count in stored),
        "recurrent states": states * _state(model, step.size),
        "packed weights": 4 * packed if is_packed and config.sampling.max_tokens >= PACK_FROM_TOKENS else 0,
    }
    # A layer gathers the keys and values of all running calls, and a tile's mask spans those of its own.
    paths = min(running, TILE_LIMITS[step.device][0])
    gathered = max(
        (2 * each.key_width + paths * each.heads // each.key_heads for each, _ in stored), default=0
    )
    prefill = replace(step, tokens=min(tokens, PREFILL_TOKENS + prompt), trains_all=False, trained_share=0.0)
    drawing = 4 * SAMPLER_COPIES * running * model.vocabulary + step.head_copy()
    return held, max(prefill.working() + step.size * tokens * gathered, drawing)


def _state(model: ModelShape, size: int) -> int:
    """The bytes that the linear and convolution layers hold for one sequence."""
    return sum(
        count * (4 * each.state + size * (each.kernel - 1) * each.channels)
        for layer, count in model.layers
        if (each := layer.recurrence)
    )


def _with_overhead(needs: Needs, device: Device) -> Needs:
    passing = sum(size for name, size in needs.items() if name not in FIXED)
    overhead = PROCESS_OVERHEAD[device.kind] + int(FRAGMENTATION * passing)
    return {name: size for name, size in needs.items() if size} | {"overhead": overhead}
