"""A run's separate collectors, and the further nodes of its learner."""

from contextlib import suppress
from pathlib import Path

from django.db import models

from webapp.jobs.models import Holder, Job, Status
from webapp.jobs.wake_ups import wake
from webapp.runs.models.run import Handover, Run, emit


class Part(Job):
    """A piece of a run with a process and a lease of its own. One that ends is replaced by a new row."""

    class Role(models.TextChoices):
        COLLECTOR = "collector", "Collector"
        NODE = "node", "Learner node"

    run = models.ForeignKey(Run, models.CASCADE, related_name="parts")
    run_attempt = models.PositiveIntegerField(help_text="The attempt of the run that it serves.")
    role = models.CharField(max_length=16, choices=Role)
    number = models.PositiveSmallIntegerField(help_text="From 1. The run's own process is node 0.")
    version = models.PositiveIntegerField(null=True, blank=True, help_text="What a collector's engine holds.")
    created_at = models.DateTimeField(auto_now_add=True)

    status_after_shutdown = Status.STOPPED
    uses_all_cores = may_idle = True

    def __str__(self) -> str:
        return f"{self.get_role_display()} {self.number}"

    @property
    def folder(self) -> Path:
        return self.run.folder / "parts" / str(self.pk)

    @property
    def queue(self) -> str:
        return "rollouts" if self.role == Part.Role.COLLECTOR else "train"

    def holder(self) -> Holder:
        return Holder(str(self), self.run_id, self.run.name)

    def may_begin(self) -> bool:
        return Run.objects.filter(pk=self.run_id, status=Status.RUNNING, attempt=self.run_attempt).exists()

    def asked_for(self) -> str:
        return "" if self.may_begin() else Status.STOPPED

    def secrets(self) -> list[dict[str, str]]:
        return self.run.secrets() if self.role == Part.Role.COLLECTOR else []

    def announce(self) -> None:
        fields = ("id", "role", "number", "status", "phase", "error", "worker")
        emit(self.run_id, ("part", {name: getattr(self, name) for name in fields}))

    def patience(self) -> float | None:
        """A learner's further nodes are watched through its first."""
        return self.run.patience() if self.role == Part.Role.COLLECTOR else None

    def note_progress(self) -> None:
        with suppress(OSError):
            self.run.progress_path.touch()

    def tidy_up(self) -> None:
        """Settles what its end means for its run. Rows are always locked in the order part, run, group."""
        run = Run._base_manager.select_for_update().get(pk=self.run_id)
        if (run.status, run.attempt) != (Status.RUNNING, self.run_attempt):
            return
        self.groups.filter(status="open").update(status="lost")
        Handover.objects.filter(evaluator=self).update(evaluator=None)
        wake(run.pk, "learner")
        wake(run.pk, "collectors")
        if (self.role, self.status) == (Part.Role.NODE, Status.STOPPED):
            run.requeue_without(self.worker)
        if self.status != Status.FAILED or run.requested:
            return
        if self.role == Part.Role.NODE:
            run.ask_to_restart(f"{self} failed on {self.worker}. {self.error}")
        elif (deaths := self._deaths_since_progress(run)) > run.config["max_restarts"]:
            times = "once" if deaths == 1 else f"{deaths} times"
            run.ask_to_fail(f"{self} died {times} since the last step. {self.error}")
        else:
            cause = self.error.partition("\n")[0]
            run.add_notice(f"{self} died on {self.worker}, and its tasks were queued again. {cause}")

    def _deaths_since_progress(self, run: Run) -> int:
        deaths = run.parts.filter(
            run_attempt=run.attempt, role=self.role, number=self.number, status=Status.FAILED
        )
        stepped = run.steps.filter(step=run.step).values_list("created_at", flat=True).first()
        return (deaths.filter(ended_at__gt=stepped) if stepped else deaths).count()
