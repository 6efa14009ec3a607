from pathlib import Path

from django.db import models

from webapp.accounts.models import User
from webapp.jobs.models import ACTIVE, Holder, Job, Status
from webapp.jobs.needs import Need
from webapp.runs.models import Checkpoint


class Endpoint(Job):
    """A checkpoint that a worker serves, beside the model that its run began with."""

    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="endpoints")
    idle_minutes = models.PositiveIntegerField(
        null=True, blank=True, help_text="It ends after this long without a request. Null is never."
    )
    loaded_attempt = models.PositiveIntegerField(
        null=True, blank=True, help_text="The last attempt that got as far as answering requests."
    )
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["checkpoint"],
                condition=models.Q(status__in=ACTIVE, requested=""),
                name="one_endpoint_per_checkpoint",
            )
        ]

    def __str__(self) -> str:
        return f"Endpoint {self.pk}"

    @property
    def folder(self) -> Path:
        return self.checkpoint.run.folder / "endpoints" / str(self.pk)

    @property
    def is_ready(self) -> bool:
        return (self.status, self.loaded_attempt, self.requested) == (Status.RUNNING, self.attempt, "")

    def need(self) -> Need:
        return Need("rollouts", self.checkpoint.run.config.get("device", "auto"))

    def patience(self) -> None:
        """It rightly stands still between requests."""

    def holder(self) -> Holder:
        return Holder(
            f"Serving step {self.checkpoint.step}", self.checkpoint.run_id, self.checkpoint.run.name
        )
