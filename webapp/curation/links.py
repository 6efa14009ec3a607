"""Where the launch form opens with other settings."""

from django.urls import reverse

from webapp.pages.schema_forms import flatten
from webapp.runs.models import Run

SAME_IN_WARM_START = (
    "model",
    "chat_template",
    "chat_template_kwargs",
    "tool_call_format",
    "lora",
    "sampling",
)
"""So that the model learns the prompts, and is evaluated with the room, that RL will give it."""


def relaunch_path(run: Run, settings: dict[str, object]) -> str:
    """With the run's own, but for these."""
    changes = {f"config.{name}": value for name, value in settings.items()}
    return reverse("pages:run-relaunch", args=[run.pk], query=changes)


def warm_start_path(environment_id: int, dataset_id: int | None = None, like: Run | None = None) -> str:
    """With the model of `like`, or else of the environment's latest training run."""
    runs = Run.objects.filter(environments__revision__environment=environment_id, kind=Run.Kind.TRAINING)
    like = like if like and like.kind == Run.Kind.TRAINING else runs.order_by("id").last()
    query = {"environment": str(environment_id), "config.loss.name": "sft"}
    query |= {"config.loss.dataset": str(dataset_id)} if dataset_id else {}
    for name in SAME_IN_WARM_START:
        query |= flatten(value, f"config.{name}") if like and (value := like.config.get(name)) else {}
    return reverse("pages:launch", query=query)
