"""The sections of a run's settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rollouts.engines.base import Sampling
from rollouts.errors import InvalidInput
from rollouts.schema import Settings

MAX_STEPS = 10_000_000
LayerName = Annotated[str, Field(min_length=1, max_length=500)]


class OptimizerConfig(Settings):
    """AdamW and its schedule."""

    name: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps Adam's moments in 2 bytes a parameter in place of 8. It needs the `bitsandbytes` extra."""
    learning_rate: float = Field(3e-5, ge=0, le=1)
    """The peak learning rate. LoRA wants about ten times the rate of full fine-tuning."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after the warm-up."""
    warmup_steps: int = Field(0, ge=0, le=MAX_STEPS)
    """Steps over which the rate rises to its peak."""
    final_ratio: float = Field(0.0, ge=0, le=1)
    """The learning rate at the end of a decay, as a share of the peak."""
    weight_decay: float = Field(0.0, ge=0, le=100)
    """Decoupled weight decay, on matrices only."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay rate for the first moment."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Adam's decay rate for the second moment."""
    epsilon: float = Field(1e-8, gt=0, le=1)
    """Added to the update's denominator."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradients are clipped to this norm. Null turns clipping off."""


class AdvantageConfig(Settings):
    """How rewards become advantages."""

    baseline: Literal["mean", "leave_one_out"] = "mean"
    """Subtract the group's mean, or the mean of the other rollouts."""
    scale: Literal["group", "batch", "none"] = "group"
    """Divide by the standard deviation of the group's rewards, of the step's, or not. `none` for `dr_grpo`."""
    aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """`normalize_then_sum` (GDPO) normalises each reward component within its group first. `scale` is then `batch`."""
    credit: Literal["rollout", "turn"] = "rollout"
    """`turn` (GiGPO) also compares each turn's return with those of the group's turns that began in the same state."""
    discount: float = Field(1.0, ge=0, le=1)
    """With `credit: turn`, the discount factor (gamma) of a turn's return."""
    turn_weight: float = Field(1.0, gt=0, le=1000)
    """With `credit: turn`, the weight of a turn's own advantage beside its rollout's."""

    @model_validator(mode="before")
    @classmethod
    def _scale_follows_aggregation(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("aggregation") != "normalize_then_sum":
            return data
        if data.get("scale") == "group":  # It would blow up what is left of components that all but cancel.
            problem = (
                "normalize_then_sum has already scaled by the group. Choose batch, as TRL does, or none."
            )
            raise InvalidInput({"advantage.scale": problem})
        return {"scale": "batch", **data}


class LoraConfig(Settings):
    """Trains a low-rank adapter in place of full fine-tuning. The model's own weights stay frozen."""

    rank: int = Field(16, ge=1, le=1024)
    """The adapter's rank."""
    alpha: float | None = Field(None, gt=0, le=100_000)
    """The adapter is scaled by alpha / rank. Twice the rank, unless set."""
    target_modules: list[LayerName] | None = Field(None, min_length=1, max_length=10_000)
    """The layers to adapt. The language model's linear layers, but not its head or routed experts, unless set."""
    stack: bool = False
    """If `model` is a LoRA checkpoint, freeze its adapter and train a new one on top, in place of training that one."""


class EvalSettings(Settings):
    """How the eval (held-out) set is sampled and scored."""

    tasks: int | None = Field(None, ge=1, le=100_000_000)
    """Evaluate on a random subset of this many tasks, the same in every run. All, unless set."""
    samples: int = Field(1, ge=1, le=1024)
    """Rollouts for each task. More than one needs a temperature above 0."""
    temperature: float = Field(0.0, ge=0, le=10)
    """0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling: keep the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(None, ge=1, le=10_000_000)
    """Sample from this many of the likeliest tokens."""
    max_tokens: int | None = Field(None, ge=1, le=1_000_000)
    """The longest completion of one turn, in tokens. As in training, or else 256, unless set."""
    pass_threshold: float = 1.0
    """A rollout with at least this reward counts as a pass in pass@k."""

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            problem = "More than one needs a temperature above 0: greedy samples are all the same."
            raise InvalidInput({"eval.samples": problem})
        if (self.top_p < 1 or self.top_k) and self.temperature == 0:
            field = "eval.top_k" if self.top_k else "eval.top_p"
            raise InvalidInput({field: "It needs an eval.temperature above 0: a greedy choice ignores it."})
        return self

    def sampling(self, max_tokens: int) -> Sampling:
        max_tokens = self.max_tokens or max_tokens
        return Sampling(
            temperature=self.temperature, top_p=self.top_p, top_k=self.top_k, max_tokens=max_tokens
        )


class PeriodicEval(EvalSettings):
    """Evaluation on the eval (held-out) set, if the environment has one."""

    every: int | None = Field(10, ge=1, le=MAX_STEPS)
    """Steps between evaluations. There is always one before the first step and one after the last."""


class CheckpointConfig(Settings):
    """When weights are saved."""

    every: int | None = Field(10, ge=1, le=MAX_STEPS)
    """Steps between checkpoints. There is always one at the end, and on a pause or stop."""
    keep: int | None = Field(10, ge=1, le=1_000_000)
    """How many of the latest are kept, besides the best and those pinned, labelled or in use. Null keeps all."""


class WandbMirror(Settings):
    """Weights & Biases. The worker needs the `wandb` extra, and `WANDB_API_KEY` in its environment."""

    project: str = Field("coppice", min_length=1, max_length=128, pattern=r"^[^/\\#?%:\x00-\x1f]+$")
    """The W&B project."""
    entity: str | None = Field(None, min_length=1, max_length=128, pattern=r"^[\w.-]+$")
    """The W&B user or team. The API key's own, unless set."""


class MirrorConfig(Settings):
    """Logs the run's metrics to experiment trackers. If one fails, the run shows a notice and continues."""

    tensorboard: bool = False
    """Write event files to `tensorboard/` in the run's folder. The worker needs the `tensorboard` extra."""
    wandb: WandbMirror | None = None
    """Null sends nothing to Weights & Biases."""
