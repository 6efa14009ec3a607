"""From RL's settings to those of a supervised warm start, and from that run back to RL."""

from typing import Any

from trainer.config import RunConfig
from trainer.config.changes import LIMITS
from trainer.config.sections import OptimizerConfig
from webapp.accounts.models import User
from webapp.curation.links import SFT_RATE_FACTOR
from webapp.errors import MAX_NAME_LENGTH, Conflict
from webapp.launching.outline import without_defaults
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import launch_training

OF_ONE_LOSS = ("loss", "group_size", "advantage", "flat_groups", "max_refills", "revisit_flat_every")
"""Settings that another loss may refuse, or would want otherwise."""
LORA_RATE_FACTOR = 10


def for_another_loss(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in OF_ONE_LOSS}


def continue_with_rl(run: Run, *, user: User) -> Run:
    """Forks its best checkpoint, or else its last, with the default loss."""
    if not run.is_supervised:
        raise Conflict("This run is no supervised one. Fork a checkpoint instead.")
    best = run.checkpoints.filter(step__in=run.best_steps()[:1]).first()
    if not (checkpoint := best or run.checkpoints.order_by("step").last()):
        raise Conflict("This run has no checkpoint yet.")
    ending = f", RL from step {checkpoint.step}"
    return launch_training(
        name=run.name[: MAX_NAME_LENGTH - len(ending)] + ending,
        mix=[MixEntry(each.revision.environment, each.weight) for each in run.environments.all()],
        config={**_rl_settings(RunConfig.model_validate(run.config)), "model": str(checkpoint.path)},
        user=user,
    )


def _rl_settings(supervised: RunConfig) -> dict[str, Any]:
    """The length, batch and schedule that suited demonstrations give way to the defaults."""
    config = for_another_loss(without_defaults(supervised))
    config = {name: value for name, value in config.items() if name not in (*LIMITS, "groups_per_step")}
    # RL's gradients are noisier. The supervised rate is all that tells the model's size.
    most = OptimizerConfig().learning_rate * (LORA_RATE_FACTOR if supervised.lora else 1)
    rate = float(f"{min(supervised.optimizer.learning_rate / SFT_RATE_FACTOR, most):.2g}")
    config["optimizer"] = {"name": supervised.optimizer.name, "learning_rate": rate}
    if supervised.lora:
        config["lora"] = {**config["lora"], "stack": False}
    return config
