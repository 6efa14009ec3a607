"""What webhooks are told."""

import json
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models.functions import Now
from django.utils import timezone

from webapp.automation.models import Delivery, Topic, Webhook
from webapp.jobs.models import ENDED
from webapp.runs.models import Event, Run

MAX_ERROR_LENGTH = 1000
TEST = "webhook.test"


@dataclass(frozen=True)
class Message:
    type: str
    occasion: str
    happened_at: datetime
    summary: str
    data: dict[str, Any]

    def to(self, webhook: Webhook, tries: int) -> Delivery:
        data = {"summary": self.summary, **self.data}
        return Delivery(
            webhook=webhook,
            occasion=self.occasion,
            type=self.type,
            summary=self.summary,
            body=json.dumps({"type": self.type, "timestamp": self.happened_at.isoformat(), "data": data}),
            tries_left=tries,
            next_attempt_at=Now(),
        )


def trial_message(webhook: Webhook) -> Message:
    data = {"webhook": {"id": webhook.pk, "name": webhook.name}}
    return Message(TEST, f"test {secrets.token_hex(8)}", timezone.now(), "A test from Coppice", data)


def occasions_of(run_id: int) -> str:
    """How the occasion of each message about this run begins."""
    return f"run {run_id} event "


def message_of(event: Event, run: Run) -> Message | None:
    """None for an event that webhooks are not told of."""
    occasion = f"{occasions_of(run.pk)}{event.seq}"
    if event.type == "finding":
        finding = {name: event.data.get(name) for name in ("kind", "title", "text", "advice", "step")}
        summary, data = f"{run.name}: {finding['title']}", {"run": _described(run), "finding": finding}
        return Message(Topic.FINDING.value, occasion, event.created_at, summary, data)
    if event.type == "status" and (status := event.data["status"]) in ENDED and _is_change(event, run):
        then = {"status": status, "step": event.data["step"], "error": _cause(event.data["error"])}
        data = {"run": _described(run) | then}
        return Message(f"run.{status}", occasion, event.created_at, f"{run.name} {status}", data)
    return None


def _is_change(event: Event, run: Run) -> bool:
    """A run announces its status again whenever something else about it changes."""
    before = run.events.filter(type="status", seq__lt=event.seq).order_by("seq").last()
    return before is None or before.data["status"] != event.data["status"]


def _cause(error: str) -> str:
    return error.partition("\n")[0][:MAX_ERROR_LENGTH]


def _described(run: Run) -> dict[str, Any]:
    evaluations = run.evaluations.order_by("-step", "-attempt")
    return {
        **{name: getattr(run, name) for name in ("id", "name", "kind", "status", "step", "total_steps")},
        "project": run.project_id,
        "model": run.config["model"],
        "held_out_reward": evaluations.values_list("reward_mean", flat=True).first(),
        "error": _cause(run.error),
        "page": f"/runs/{run.pk}/",
    }
