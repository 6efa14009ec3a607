"""What was changed when a run was resumed."""

import json
from typing import Any

from django.db import models

from trainer.config.changes import Effect
from webapp.accounts.models import User
from webapp.fields import ExactJSONField


class Change(models.Model):
    """It holds for its attempt and all later ones, so a record's own `attempt` says which settings made it."""

    run = models.ForeignKey("Run", models.CASCADE, related_name="changes")
    attempt = models.PositiveIntegerField(help_text="The first that has it.")
    step = models.PositiveIntegerField(help_text="The last step without it.")
    settings = ExactJSONField(default=dict, help_text="Each one's `old` and `new` value, by its dotted name.")
    revisions = ExactJSONField(
        default=list, help_text="For each `environment` (an id) and its `name`: the `old` and `new` number."
    )
    effect = models.PositiveSmallIntegerField(choices=[(each.value, each.name.lower()) for each in Effect])
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["id"]

    def __str__(self) -> str:
        return f"Change after step {self.step}"

    @property
    def lines(self) -> list[str]:
        return [
            *(f"{each['name']}: revision {each['old']} → {each['new']}" for each in self.revisions),
            *(
                f"{name}: {json.dumps(each['old'])} → {json.dumps(each['new'])}"
                for name, each in self.settings.items()
            ),
        ]

    def summary(self) -> dict[str, Any]:
        fields = ("id", "step", "attempt", "settings", "revisions")
        return {**{name: getattr(self, name) for name in fields}, "created_by": self.created_by_id}
