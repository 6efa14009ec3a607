from typing import Any

from django import template
from django.template.loader import render_to_string
from django.urls import reverse
from django.utils.safestring import SafeString

from rollouts.types import Message
from webapp.trajectories import reading
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.stored_calls import calls_of

register = template.Library()
register.filter("as_text", reading.as_text)


@register.filter
def question(rollout: Rollout) -> str:
    return reading.opening_question(list(rollout.calls.all()), rollout.messages)


@register.filter
def opening_images(rollout: Rollout) -> list[str]:
    return reading.opening_images(list(rollout.calls.all()))


@register.simple_tag(name="conversation")
def render_conversation(messages: list[Message]) -> SafeString:
    return render_to_string("rollouts/conversation.html", {"turns": reading.turns_of(messages)})


@register.inclusion_tag("rollouts/conversation.html")
def scored_conversation(rollout: Rollout) -> dict[str, Any]:
    return {"turns": reading.credited_turns(rollout.messages, calls_of(rollout))}


@register.filter
def place(group: Group) -> str:
    if group.evaluation_id:
        return f"Evaluation at step {group.version}"
    return f"Step {group.step}" if group.step else "In no step"


@register.filter
def task_path(group: Group) -> str:
    if group.environment is None:
        return ""
    split = "evaluation" if group.evaluation_id else "training"
    path = reverse("pages:run-task", args=[group.run_id, group.task])
    return f"{path}?environment={group.environment.position}&split={split}"


@register.filter
def tone(advantage: float | None) -> str:
    return "muted" if not advantage else "up" if advantage > 0 else "down"


@register.inclusion_tag("rollouts/search_field.html", takes_context=True)
def search_field(context: Any, name: str, label: str, hint: str = "", step: str = "") -> dict[str, Any]:
    """With `step` it takes a number."""
    return {
        "name": name,
        "label": label,
        "hint": hint,
        "step": step,
        "value": context["asked"].get(name, ""),
        "options": context["choices"].get(name),
        "problem": context.get("problems", {}).get(name),
    }
