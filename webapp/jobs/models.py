import shutil
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

from django.apps import apps
from django.conf import settings
from django.db import models

from webapp.fields import SafeTextField
from webapp.jobs.needs import CONTROL, Need


class Status(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"


ENDED = (Status.SUCCEEDED, Status.FAILED, Status.STOPPED)
ACTIVE = (Status.QUEUED, Status.RUNNING)
USUAL_PATIENCE_SECONDS = 45 * 60
LOGS_KEPT = timedelta(days=7)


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
    saves_when_ended: ClassVar[bool] = False
    deadline_seconds: ClassVar[float | None] = None
    """How long an attempt may take before it is killed."""
    uses_all_cores: ClassVar[bool] = False
    """Such jobs divide their machine's cores between them."""
    may_idle: ClassVar[bool] = False
    """Whether polling for work, with none to do, is no stall."""
    record_kept: ClassVar[timedelta | None] = None
    """How long after its creation it is deleted."""
    logs_kept: ClassVar[timedelta | None] = None
    """How long after its end its folder is removed, which must then hold only logs and be named by its id."""

    class Meta:
        abstract = True

    @property
    def folder(self) -> Path:
        """Where its files and its log are."""
        raise NotImplementedError

    def stacks_path(self, attempt: int) -> Path:
        return self.folder / f"attempt-{attempt}-stacks.log"

    @property
    def standstill_path(self) -> Path:
        """It exists while the job has been quiet for long, and says what it awaits."""
        return self.folder / f"attempt-{self.attempt}-standstill.txt"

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
        """The devices that it waits for, unless its model has a `Placement` of its own."""
        return Need("train")

    def holder(self) -> "Holder":
        return Holder(str(self._meta.verbose_name).capitalize())

    def may_begin(self) -> bool:
        return True

    def asked_for(self) -> str:
        """The status that it should wind down to, if any."""
        return self.requested

    def patience(self) -> float | None:
        """How many seconds it may stand still before the watchdog ends its attempt."""
        return None if self.deadline_seconds else USUAL_PATIENCE_SECONDS

    def note_progress(self) -> None:
        """Called by its watchdog whenever it has moved."""

    def progress_of_suppliers(self) -> int | None:
        """If it waits for other jobs, a number that changes as long as it is right to."""
        return None

    def refuse_restart(self, cause: str) -> str | None:
        """The error with which it fails after an attempt that ended abnormally. None has it restarted."""
        return cause

    def note_restart(self, cause: str) -> None:
        pass

    def note_out_of_memory(self) -> None:
        """It has failed because its process was killed, which that process could not report."""

    def change(self, **fields: object) -> None:
        """The caller holds the row's lock."""
        for name, value in fields.items():
            setattr(self, name, value)
        self.save(update_fields=list(fields))
        self.announce()

    def announce(self) -> None:
        """Tells viewers the job's status, unless they poll for it."""

    def tidy_up(self) -> None:
        """Settles what an attempt that has ended left half done."""
        for scratch in self.folder.glob("tmp*"):  # One that was killed has left its scratch folder behind.
            shutil.rmtree(scratch, ignore_errors=True)


class ShortJob(Job):
    """One that someone is waiting for, and that belongs to no run."""

    deadline_seconds: ClassVar[float] = 300
    kept_in: ClassVar[str]
    """The folder of the home that holds each one's own."""

    class Meta:
        abstract = True

    @property
    def folder(self) -> Path:
        return Path(settings.COPPICE_HOME) / self.kept_in / str(self.pk)

    def need(self) -> Need:
        return CONTROL


@dataclass(frozen=True)
class Holder:
    """How a job is shown beside its devices."""

    role: str
    run: int | None = None
    run_name: str = ""


def job_models() -> list[type[Job]]:
    return [model for model in apps.get_models() if issubclass(model, Job)]
