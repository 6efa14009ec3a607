"""The settings of every objective. `trainer.algorithm.losses` has their formulas."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, model_validator

from rollouts.schema import Settings

Reduction: TypeAlias = Literal["token", "rollout", "constant"]


class Objective(Settings):
    name: str
    reduction: Reduction = "token"
    """Loss aggregation: average over the batch's tokens, within each rollout first, or by a constant length."""
    length: int | None = Field(None, ge=1, le=100_000_000)
    """The length by which the `constant` reduction divides. `sampling.max_tokens`, unless set."""
    kl_beta: float = Field(0.0, ge=0)
    """The coefficient of the KL penalty. Its reference is the model that the run began with."""

    @property
    def top_logprobs(self) -> int:
        """How many of its likeliest tokens the sampler must record."""
        return 0

    @property
    def needs_rewards(self) -> bool:
        """Without them there is no advantage and no flat group, and every finished rollout trains."""
        return True

    @property
    def samples_rollouts(self) -> bool:
        """Otherwise a group is one row's demonstration, and only evaluations are sampled."""
        return True

    @property
    def needs_rollout_ratios(self) -> bool:
        """Whether a token's loss depends on the importance ratio of its whole rollout."""
        return False

    @property
    def teacher_model(self) -> str | None:
        """A model whose distributions it needs."""
        return None


def _with_defaults(data: Any, key: str, fallback: str, defaults: dict[str, dict[str, Any]]) -> Any:
    """Fills in the defaults that depend on another setting, so that a stored run states what it used."""
    if not isinstance(data, dict):
        return data
    chosen = defaults.get(str(data.get(key, fallback)), {})
    return {**data, **{name: value for name, value in chosen.items() if data.get(name) is None}}


class Clipped(Objective):
    """PPO's clipped importance ratio. `gspo` clips one sequence-level ratio for the whole rollout."""

    name: Literal["grpo", "dapo", "dr_grpo", "gspo"]
    reduction: Reduction = "rollout"
    """`rollout` for `grpo` and `gspo`, `token` for `dapo`, `constant` for `dr_grpo`."""
    epsilon_low: float = Field(0.2, gt=0, le=1)
    """The lower clip range: how far the ratio may fall below 1. 0.0003 for `gspo`."""
    epsilon_high: float = Field(0.2, gt=0)
    """The upper clip range: how far the ratio may rise above 1. 0.28 for `dapo`, 0.0004 for `gspo`."""
    delta: float | None = Field(None, gt=1)
    """Two-sided clipping: a cap on the ratio where the advantage is negative."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_name(cls, data: Any) -> Any:
        defaults: dict[str, dict[str, Any]] = {
            "dapo": {"reduction": "token", "epsilon_high": 0.28},
            "dr_grpo": {"reduction": "constant"},
            "gspo": {"epsilon_low": 3e-4, "epsilon_high": 4e-4},
        }
        return _with_defaults(data, "name", "grpo", defaults)

    @property
    def needs_rollout_ratios(self) -> bool:
        return self.name == "gspo"


class Cispo(Objective):
    """The policy gradient, weighted by a capped importance ratio. No token loses its gradient."""

    name: Literal["cispo"]
    ratio_cap: float = Field(5.0, gt=0)
    """The cap on the importance ratio."""


class Sapo(Objective):
    """A smooth gate on the importance ratio, in place of clipping."""

    name: Literal["sapo"]
    reduction: Reduction = "rollout"
    """Loss aggregation, as for the other losses."""
    tau_positive: float = Field(1.0, gt=0)
    """The gate's steepness where the advantage is positive."""
    tau_negative: float = Field(1.05, gt=0)
    """The gate's steepness elsewhere."""


class Dppo(Objective):
    """A trust region: masks a token once the policy has moved too far from the one that sampled it."""

    name: Literal["dppo"] = "dppo"
    divergence: Literal["binary_tv", "binary_kl", "topk_tv", "topk_kl"] = "binary_tv"
    """Total variation or KL. `binary` compares the sampled token's probability, and `topk` the top tokens'."""
    threshold_low: float = Field(0.15, gt=0)
    """The divergence allowed where the advantage is not positive. 0.05 for the KL forms."""
    threshold_high: float = Field(0.15, gt=0)
    """The divergence allowed where the advantage is positive. 0.05 for the KL forms."""
    ratio_cap: float = Field(20.0, gt=0)
    """The cap on the importance ratio."""
    top_k: int = Field(20, ge=1, le=20)
    """How many of the sampler's likeliest tokens the `topk` forms compare."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_by_divergence(cls, data: Any) -> Any:
        kl = {"threshold_low": 0.05, "threshold_high": 0.05}
        return _with_defaults(data, "divergence", "binary_tv", {"binary_kl": kl, "topk_kl": kl})

    @property
    def top_logprobs(self) -> int:
        return self.top_k if self.divergence.startswith("topk") else 0


class ScoreCentering(Objective):
    """Drops tokens whose ratio is out of range, and subtracts the drift that doing so causes."""

    name: Literal["score_centering"]
    ratio_min: float = Field(0.5, gt=0, le=1)
    """The lowest ratio that is kept."""
    ratio_max: float = Field(5.0, ge=1)
    """The highest ratio that is kept."""
    top_k: int = Field(8, ge=1, le=20)
    """How many of the sampler's likeliest tokens estimate the drift."""

    @property
    def top_logprobs(self) -> int:
        return self.top_k


class Distill(Objective):
    """On-policy distillation: the student matches a teacher on its own rollouts. Rewards are only charted."""

    name: Literal["distill"]
    teacher: str = Field(min_length=1, max_length=500)
    """A hub name or folder. It must have the student's tokenizer."""
    beta: float = Field(0.5, ge=0, le=1)
    """Generalised Jensen-Shannon: 0 is forward KL, 1 is reverse KL."""

    @property
    def needs_rewards(self) -> bool:
        return False

    @property
    def teacher_model(self) -> str | None:
        return self.teacher


class Sft(Objective):
    """Supervised fine-tuning on demonstrations. A step is `groups_per_step` rows, and rewards only evaluate."""

    name: Literal["sft"]
    dataset: int | None = Field(None, ge=1, lt=2**63)
    """The id of a dataset of demonstrations, in place of the environment's own training rows."""

    @property
    def needs_rewards(self) -> bool:
        return False

    @property
    def samples_rollouts(self) -> bool:
        return False


LossConfig: TypeAlias = Annotated[
    Dppo | Clipped | Cispo | Sapo | ScoreCentering | Distill | Sft,
    Field(discriminator="name"),
    BeforeValidator(lambda data: {"name": "dppo", **data} if isinstance(data, dict) else data),
]
