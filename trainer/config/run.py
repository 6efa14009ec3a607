"""A run's settings. One schema feeds validation, the launch form, the API and the docs."""

import math
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rollouts.chat.settings import ChatTemplate, ProcessorKwargs, TemplateKwargs
from rollouts.engines.base import Sampling
from rollouts.engines.config import EngineConfig
from rollouts.errors import InvalidInput
from rollouts.schema import Settings
from trainer.config.learner import LearnerConfig
from trainer.config.loss import Clipped, Dppo, LossConfig
from trainer.config.sections import (
    MAX_STEPS,
    AdvantageConfig,
    CheckpointConfig,
    EvalSettings,
    LoraConfig,
    MirrorConfig,
    OptimizerConfig,
    PeriodicEval,
)

DEFAULT_STEPS = 40
MAX_TOKENS = 100_000_000
MAX_ROLLOUTS_IN_FLIGHT = 2**20


class ModelSettings(Settings):
    model: str = Field(min_length=1, max_length=500, pattern=r"^[^\x00-\x1f]+$")
    """A name on the Hugging Face hub, or a folder on the worker."""
    chat_template: ChatTemplate | None = None
    """Jinja, in place of the model's own chat template. A base model needs one."""
    chat_template_kwargs: TemplateKwargs = {}
    """Variables for the chat template, such as `{"enable_thinking": false}` or `{"reasoning_effort": "low"}`."""
    processor_kwargs: ProcessorKwargs = {}
    """Options for a vision-language model's image processor, such as `{"do_image_splitting": false}`."""
    tool_call_format: Literal["auto", "generic"] = "auto"
    """`auto` is the model's own. `generic` keeps only Qwen's and Llama's, and asks others for `<tool_call>` JSON."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds generation and the order of the dataset's tasks."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`bfloat16` is mixed precision: trained weights stay in float32. `auto` is that on a GPU, else `float32`."""
    base_weights: Literal["auto", "float32", "bfloat16", "nf4"] = "auto"
    """How a LoRA base, reference or teacher is held. `nf4` is QLoRA. `auto` is `bfloat16` on a GPU, else `float32`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` waits for a GPU if any worker that could take the run has one, and otherwise uses a CPU."""
    max_restarts: int = Field(5, ge=0, le=1000)
    """How many times in a row a run that was killed or hung is restarted. A new checkpoint resets the count."""
    stall_minutes: float | None = Field(45, gt=0, le=43_200)
    """Restart the run after this long without a token, tool result, reward or training pass. Null turns this off."""
    engine: EngineConfig = EngineConfig()


class EvaluationConfig(ModelSettings):
    """The settings of a run that only evaluates."""

    eval: EvalSettings = EvalSettings()


class RunConfig(ModelSettings):
    """The settings of a run that trains."""

    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """Stop after this many optimizer steps. 40, unless `epochs` or `max_minutes` is set."""
    epochs: float | None = Field(None, gt=0, le=100_000)
    """Stop after this many passes over the dataset, rounded up to a whole step."""
    max_minutes: float | None = Field(None, gt=0, le=1_000_000)
    """Stop once this much training time has passed. The current step is finished first."""
    groups_per_step: int = Field(4, ge=1, le=4096)
    """Prompts (tasks) in one step. Times `group_size`, this is the global batch size."""
    group_size: int = Field(8, ge=1, le=1024)
    """Rollouts generated for each prompt. Advantages compare the rollouts of one group."""
    shuffle: bool = True
    """Whether the dataset is reshuffled in each epoch."""
    max_staleness: int = Field(1, ge=0, le=64)
    """How many steps off-policy a rollout may be, as generation runs ahead. 0 is synchronous and on-policy."""
    deterministic: bool = False
    """Give the same weights, bit for bit, however the run is timed or interrupted. Synchronous, and on a CPU."""
    sampling: Sampling = Sampling()
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: LossConfig = Dppo()
    """The objective."""
    advantage: AdvantageConfig = AdvantageConfig()
    flat_groups: Literal["skip", "refill"] = "skip"
    """For zero-variance (flat) groups: `skip` saves their compute, and `refill` replaces them (dynamic sampling)."""
    max_refills: int = Field(3, ge=1, le=100)
    """With `refill`, a step replaces at most this many times `groups_per_step` groups."""
    revisit_flat_every: int = Field(1, ge=1, le=100)
    """Curriculum: a task whose group was flat is next played this many epochs later. 1 passes over none."""
    max_flat_steps: int = Field(20, ge=1, le=MAX_STEPS)
    """Stop early after this many steps' worth of zero-variance groups in a row, replaced ones included."""
    drop_truncated: bool = False
    """Mask truncated rollouts out of the loss (overlong filtering). Their rewards still count in the baseline."""
    max_trace_tokens: int | None = Field(None, ge=2, le=MAX_TOKENS)
    """The longest sequence (trace) to train on. Longer ones are left out, and counted in `traces_dropped`."""
    token_budget: int = Field(2048, ge=1, le=MAX_TOKENS)
    """Tokens per gradient accumulation micro-batch. A longer sequence is held whole. Affects memory, not the update."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass: much less memory for about a third more compute."""
    offload_activations: bool = False
    """Save VRAM by keeping activations in host memory. Needs CUDA."""
    lora: LoraConfig | None = None
    """Null is full fine-tuning."""
    train_vision_encoder: bool = False
    """Also train the vision tower and projector, or with `lora` adapt them. Frozen, they encode each image once."""
    placement: Literal["colocated", "separate"] = "colocated"
    """`colocated` collects rollouts in the training process. `separate` uses `collectors` jobs on any workers."""
    collectors: int = Field(1, ge=1, le=256)
    """With `separate`, the most rollout workers. The run starts with one, and others join as devices come free."""
    learner: LearnerConfig = LearnerConfig()
    eval: PeriodicEval = PeriodicEval()
    checkpoints: CheckpointConfig = CheckpointConfig()
    keep_rollouts: int | None = Field(None, ge=1, le=MAX_STEPS)
    """At each checkpoint, delete the rollouts of all but this many of the latest steps. Null keeps all."""
    mirror: MirrorConfig = MirrorConfig()

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if all(data.get(limit) is None for limit in ("steps", "epochs", "max_minutes")):
            data = {**data, "steps": DEFAULT_STEPS}
        match data.get("loss"), data.get("advantage", {}):
            case {"name": "dr_grpo"}, dict(advantage):
                data = {**data, "advantage": {"scale": "none", **advantage}}
            case {"name": "sft"}, _:  # So that a stored run states what it used.
                data = {**data, "group_size": 1}
        if data.get("deterministic") is True:
            data = {"max_staleness": 0, **data}
            if data.get("device", "auto") == "auto":
                data["device"] = "cpu"
            if isinstance(engine := data.get("engine", {}), dict) and engine.get("kind", "auto") == "auto":
                data["engine"] = {**engine, "kind": "torch"}
        return data

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if problems := {field: text for found, field, text in self._contradictions() if found}:
            raise InvalidInput(problems)
        return self

    def _contradictions(self) -> Iterator[tuple[object, str, str]]:
        loss, sampling, optimizer = self.loss, self.sampling, self.optimizer
        truncates = (
            "Training needs the whole distribution, or the sampler's and the learner's probabilities "
            "would disagree. Remove it; eval.{} is allowed."
        )
        yield sampling.top_p < 1, "sampling.top_p", truncates.format("top_p")
        yield sampling.top_k, "sampling.top_k", truncates.format("top_k")
        yield sampling.temperature == 0, "sampling.temperature", "Training needs a temperature above 0."
        yield (
            self.groups_per_step * self.group_size * (self.max_staleness + 1) > MAX_ROLLOUTS_IN_FLIGHT,
            "groups_per_step",
            f"groups_per_step x group_size x (max_staleness + 1) may be at most {MAX_ROLLOUTS_IN_FLIGHT:,}.",
        )
        yield self.steps and self.epochs, "epochs", "Set steps or epochs, not both."
        yield (
            optimizer.schedule != "constant" and not (self.steps or self.epochs),
            "optimizer.schedule",
            "A decay needs steps or epochs; max_minutes alone does not say when the run ends.",
        )
        yield (
            self.steps and optimizer.warmup_steps > self.steps,
            "optimizer.warmup_steps",
            f"The warm-up is longer than the run's {self.steps} steps.",
        )
        yield (
            optimizer.final_ratio and optimizer.schedule == "constant",
            "optimizer.final_ratio",
            "It needs an optimizer.schedule that decays.",
        )
        yield (
            loss.length and loss.reduction != "constant",
            "loss.length",
            "It needs loss.reduction: constant.",
        )
        yield (
            isinstance(loss, Clipped) and loss.delta and loss.delta <= 1 + loss.epsilon_high,
            "loss.delta",
            "It must be above 1 + loss.epsilon_high.",
        )
        yield (
            isinstance(loss, Dppo) and not loss.top_logprobs and loss.top_k != Dppo().top_k,
            "loss.top_k",
            "It needs loss.divergence: topk_tv or topk_kl.",
        )
        yield (
            self.flat_groups != "refill"
            and self.max_refills != RunConfig.model_fields["max_refills"].default,
            "max_refills",
            "It needs flat_groups: refill.",
        )
        yield (
            self.group_size == 1 and loss.needs_rewards,
            "group_size",
            "A group of one has no advantage. Only the losses distill and sft can use it.",
        )
        yield (
            loss.kl_beta and not loss.samples_rollouts,
            "loss.kl_beta",
            f"The penalty is estimated on the policy's own samples, and {loss.name} draws none.",
        )
        yield (
            self.flat_groups == "refill" and not loss.needs_rewards,
            "flat_groups",
            f"With loss.name: {loss.name} no group is flat, so there is nothing to refill.",
        )
        yield (
            self.revisit_flat_every > 1 and not loss.needs_rewards,
            "revisit_flat_every",
            f"With loss.name: {loss.name} no group is flat, so no task would be passed over.",
        )
        yield (
            self.engine.context_length and sampling.max_tokens >= self.engine.context_length,
            "sampling.max_tokens",
            "It must be below engine.context_length, which includes the prompt.",
        )
        yield from self._contradictions_of_credit()
        yield from self._contradictions_of_placement()
        yield from self._contradictions_of_memory()
        if self.deterministic:
            yield from self._contradictions_of_determinism()

    def _contradictions_of_credit(self) -> Iterator[tuple[object, str, str]]:
        advantage, loss = self.advantage, self.loss
        yield (
            advantage.credit == "turn" and (loss.needs_rollout_ratios or not loss.needs_rewards),
            "advantage.credit",
            f"Credit for turns needs a loss with an advantage and a ratio for each token, which {loss.name} lacks.",
        )
        for name in ("discount", "turn_weight"):
            is_set = getattr(advantage, name) != AdvantageConfig.model_fields[name].default
            yield (
                is_set and advantage.credit != "turn",
                f"advantage.{name}",
                "It needs advantage.credit: turn.",
            )

    def _contradictions_of_memory(self) -> Iterator[tuple[object, str, str]]:
        is_nf4, engine = self.base_weights == "nf4", self.engine
        yield (
            is_nf4 and not (self.lora or self.loss.kl_beta or self.loss.teacher_model),
            "base_weights",
            "nf4 is for frozen weights, and this run trains all of them. Set lora too.",
        )
        yield (
            is_nf4 and self.lora and (engine.needs_vllm_installed or engine.vllm.urls),
            "base_weights",
            "vLLM would sample from other weights than the nf4 ones that are trained on. Use the torch engine.",
        )
        yield (
            self.optimizer.name == "adamw_8bit" and self.learner.strategy == "fsdp",
            "optimizer.name",
            "adamw_8bit cannot be sharded. Use adamw, or learner.strategy: ddp.",
        )

    def _contradictions_of_determinism(self) -> Iterator[tuple[object, str, str]]:
        needs = "deterministic: true needs {}, since {}.".format
        yield (
            self.max_staleness,
            "max_staleness",
            needs("0", "timing decides which weights sample a stale group"),
        )
        yield self.device != "cpu", "device", needs("cpu", "GPU kernels add in no fixed order")
        yield self.engine.kind != "torch", "engine.kind", needs("torch", "vLLM batches calls as they come")
        yield (
            self.placement != "colocated",
            "placement",
            needs("colocated", "timing decides which collector plays a task"),
        )
        yield self.max_minutes, "max_minutes", needs("it unset", "the clock would decide the last step")

    def _contradictions_of_placement(self) -> Iterator[tuple[object, str, str]]:
        engine, learner, separate = self.engine, self.learner, self.placement == "separate"
        urls, by_nccl = engine.vllm.urls, engine.vllm.weight_transfer == "nccl"
        apart = urls or engine.server_has_own_devices
        yield self.collectors > 1 and not separate, "collectors", "It needs placement: separate."
        yield (
            separate and urls and len(urls) < self.collectors,
            "collectors",
            "Each collector needs a server of its own among engine.vllm.urls.",
        )
        yield (
            separate and engine.vllm.own_devices,
            "engine.vllm.own_devices",
            "It needs placement: colocated. A separate collector always has its own devices.",
        )
        yield (
            by_nccl and (separate or not apart or self.lora),
            "engine.vllm.weight_transfer",
            "nccl sends full weights from a colocated learner to a server on other GPUs. It needs "
            "engine.vllm.own_devices or urls, and neither lora nor placement: separate.",
        )
        yield (
            learner.strategy == "fsdp" and learner.ranks == 1,
            "learner.strategy",
            "Sharding needs learner.processes or learner.nodes above 1.",
        )
        yield (
            learner.strategy == "fsdp" and not (separate or apart),
            "learner.strategy",
            "No process of a sharded learner has a whole model to sample from. It needs placement: separate, "
            "engine.vllm.own_devices or engine.vllm.urls.",
        )

    def total_steps(self, tasks: int) -> int | None:
        """None where only the clock ends the run."""
        return math.ceil(self.epochs * tasks / self.groups_per_step) if self.epochs else self.steps
