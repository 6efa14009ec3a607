"""Where the launch form opens with other settings."""

from collections.abc import Mapping
from typing import Any

from django.urls import reverse

from trainer.config.sections import OptimizerConfig
from webapp.runs.models import Run

SFT_EPOCHS, SFT_RATE_FACTOR = 4, 3
"""What suits a few dozen rows. The factor is on RL's learning rate, whose gradients are noisier."""


def relaunch_path(run: Run, settings: Mapping[str, Any]) -> str:
    """With the run's own, but for these."""
    changes = {f"config.{name}": value for name, value in settings.items()}
    return reverse("pages:launch", query={"clone": run.pk, **changes})


def warm_start_path(environment_id: int, dataset_id: int | None = None, like: Run | None = None) -> str:
    """With the settings of `like`, or else of the latest run that trained on this environment alone."""
    settings: dict[str, Any] = {"loss.name": "sft", **({"loss.dataset": dataset_id} if dataset_id else {})}
    trained = Run.objects.filter(environments__revision__environment=environment_id, kind=Run.Kind.TRAINING)
    alone = trained.exclude(environments__position__gt=0).order_by("id")
    run = alone.filter(pk=like.pk if like else 0).first() or alone.last()
    if not (run and run.is_supervised):
        rate = run.config["optimizer"]["learning_rate"] if run else OptimizerConfig().learning_rate
        settings |= {"steps": "", "epochs": SFT_EPOCHS, "optimizer.warmup_steps": ""}
        settings["optimizer.learning_rate"] = f"{SFT_RATE_FACTOR * rate:.2g}"
    if run:
        return relaunch_path(run, settings)
    query = {f"config.{name}": value for name, value in settings.items()}
    query |= {"config.model": like.config["model"]} if like else {}
    return reverse("pages:launch", query={"environment": environment_id, **query})
