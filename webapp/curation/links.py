"""Where the launch form opens with other settings."""

from django.urls import reverse

from webapp.runs.models import Run


def relaunch_path(run: Run, settings: dict[str, object]) -> str:
    """With the run's own, but for these."""
    changes = {f"config.{name}": value for name, value in settings.items()}
    return reverse("pages:launch", query={"clone": run.pk, **changes})


def warm_start_path(environment_id: int, dataset_id: int, like: Run | None = None) -> str:
    """With the model of `like`, or else of the environment's latest run."""
    like = (
        like or Run.objects.filter(environments__revision__environment=environment_id).order_by("id").last()
    )
    query = {"environment": environment_id, "config.loss.name": "sft", "config.loss.dataset": dataset_id}
    return reverse("pages:launch", query=query | ({"config.model": like.config["model"]} if like else {}))
