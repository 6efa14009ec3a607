import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from django.apps import apps
from django.db import models

from webapp.fields import SafeTextField
from webapp.jobs.needs import Need


class Status(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


ENDED = (Status.SUCCEEDED, Status.FAILED, Status.STOPPED)
ACTIVE = (Status.QUEUED, Status.RUNNING)


class Job(models.Model):
    """A status and a lease. Whoever changes them holds the row's lock, and then calls `announce`."""

    status = models.CharField(max_length=16, choices=Status, default=Status.QUEUED, db_index=True)
    requested = models.CharField(
        max_length=16,
        choices=Status,
        blank=True,
        help_text="The status that a running job was asked to take.",
    )
    phase = SafeTextField(blank=True, help_text="What it is doing or waiting for.")
    error = SafeTextField(blank=True, help_text="Why it failed: the cause, then any traceback.")
    attempt = models.PositiveIntegerField(default=0, help_text="How many times its lease has been taken.")
    worker = models.CharField(max_length=255, blank=True, help_text="Where it was last placed.")
    devices = models.JSONField(
        default=list, help_text="Its devices there, which it holds until it pauses or ends."
    )
    lease_expires_at = models.DateTimeField(null=True, blank=True)
    started_at = models.DateTimeField(null=True, blank=True)
    attempt_started_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)

    status_after_shutdown = Status.QUEUED
    """What it becomes when its worker shuts down in good order."""
    work: ClassVar[str] = "webapp.execution.kinds.run"
    """The module whose `perform` its subprocess calls."""
    saves_when_ended: ClassVar[bool] = False
    deadline_seconds: ClassVar[float | None] = None
    """How long an attempt may take before it is killed."""

    class Meta:
        abstract = True

    @property
    def folder(self) -> Path:
        """Where its files and its log are."""
        raise NotImplementedError

    @property
    def queue(self) -> str:
        return self.need().queue

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def secrets(self) -> list[dict[str, str]]:
        """Those of each of its environments, in order."""
        return []

    def need(self) -> Need:
        """The devices that it waits for. A run and its parts are placed together, by `needs_of`."""
        return Need("train")

    def holder(self) -> "Holder":
        return Holder(str(self._meta.verbose_name).capitalize())

    def may_begin(self) -> bool:
        return True

    def asked_for(self) -> str:
        """The status that it should wind down to, if any."""
        return self.requested

    def change(self, **fields: object) -> None:
        """The caller holds the row's lock."""
        for name, value in fields.items():
            setattr(self, name, value)
        self.save(update_fields=list(fields))
        self.announce()

    def announce(self) -> None:
        """Tells viewers the job's status."""
        raise NotImplementedError

    def tidy_up(self) -> None:
        """Settles what an attempt that has ended left half done."""
        for scratch in self.folder.glob("tmp*"):  # One that was killed has left its scratch folder behind.
            shutil.rmtree(scratch, ignore_errors=True)


@dataclass(frozen=True)
class Holder:
    """How a job is shown beside its devices."""

    role: str
    run: int | None = None
    run_name: str = ""


def job_models() -> list[type[Job]]:
    return [model for model in apps.get_models() if issubclass(model, Job)]
