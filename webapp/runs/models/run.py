"""A run, its environments and its events."""

import shutil
import time
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import models, transaction

from trainer.config import EvaluationConfig, RunConfig
from trainer.config.changes import Effect, merge, nested
from webapp.accounts.models import ProjectRecord
from webapp.environments.models import Dataset, Revision
from webapp.fields import ExactJSONField
from webapp.jobs.models import Holder, Job, Status
from webapp.records import Labelled
from webapp.runs.viewers import wake_viewers

MAX_NOTICES = 20
AWAITS_AGENT = "Waiting for an agent to claim a task"


class Run(Labelled, ProjectRecord, Job):
    class Kind(models.TextChoices):
        TRAINING = "training"
        EVALUATION = "evaluation"

    kind = models.CharField(max_length=16, choices=Kind, default=Kind.TRAINING)
    config = ExactJSONField(help_text="The settings, with every default filled in.")
    checkpoint = models.ForeignKey(
        "Checkpoint",
        models.PROTECT,
        null=True,
        blank=True,
        related_name="evaluated_by",
        help_text="The checkpoint that an evaluation run scores, in place of `config.model`.",
    )
    step = models.PositiveIntegerField(default=0, help_text="Steps finished, which is the published version.")
    total_steps = models.PositiveIntegerField(
        null=True, blank=True, help_text="Null for an evaluation, and where only the clock ends the run."
    )
    priority = models.SmallIntegerField(default=0, help_text="A queued run with a higher one starts sooner.")
    queue_position = models.PositiveIntegerField(
        null=True, blank=True, help_text="From 1, while it is queued."
    )
    model_revision = models.CharField(
        max_length=64, blank=True, help_text="The hub commit that collectors load."
    )
    notices = ExactJSONField(default=list, help_text="What the user should know, such as a fallback.")
    restarts = models.PositiveIntegerField(default=0, help_text="Abnormal ends since its last checkpoint.")
    lacks_collector = models.BooleanField(default=False, help_text="Its learner waits for one to be placed.")
    last_seq = models.PositiveBigIntegerField(default=0, help_text="The `seq` of the newest event.")
    why_not_resumable = models.TextField(
        blank=True, default="", help_text="Set once what it would go on from has been deleted."
    )

    saves_when_ended = uses_all_cores = True

    @property
    def folder(self) -> Path:
        return Path(settings.COPPICE_HOME) / "runs" / str(self.pk)

    @property
    def weights_folder(self) -> Path:
        return self.weights_folder_of(self.attempt)

    def weights_folder_of(self, attempt: int) -> Path:
        return self.folder / "weights" / f"attempt-{attempt}"

    @property
    def checkpoints_folder(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def progress_path(self) -> Path:
        """A file that its parts touch whenever they have moved."""
        return self.folder / "parts" / "moved"

    @property
    def queue(self) -> str:
        return "train" if self.kind == Run.Kind.TRAINING else "rollouts"

    @property
    def is_separate(self) -> bool:
        return bool(self.config.get("placement") == "separate")

    @property
    def has_parts(self) -> bool:
        return self.is_separate or self.config.get("learner", {}).get("nodes", 1) > 1

    @property
    def first(self) -> "RunEnvironment":
        """Its first environment, and most often its only one. Prefetch `environments` to spare a query."""
        return self.environments.all()[0]

    @property
    def is_mixed(self) -> bool:
        return len(self.environments.all()) > 1

    @property
    def is_supervised(self) -> bool:
        return isinstance(config := self.parsed_config(), RunConfig) and not config.loss.samples_rollouts

    @property
    def has_external_agents(self) -> bool:
        specs = self.environments.values_list("revision__spec", flat=True)
        return any(spec["provider"]["kind"] == "external" for spec in specs)

    @property
    def may_evaluate(self) -> bool:
        """True also while a provider has yet to say whether it holds tasks out."""
        return any(each.held_out or not each.dataset_id for each in self.environments.all())

    @property
    def model_names(self) -> list[str]:
        """The hub names or folders of its model and of any teacher."""
        names = self.config.get("model"), self.config.get("loss", {}).get("teacher")
        return [name for name in names if name]

    def parsed_config(self) -> RunConfig | EvaluationConfig:
        return (RunConfig if self.kind == Run.Kind.TRAINING else EvaluationConfig).model_validate(self.config)

    def config_in(self, attempt: int) -> dict[str, Any]:
        """Its settings as they were then."""
        config: dict[str, Any] = self.config
        for change in self.changes.filter(attempt__gt=attempt).reverse():
            config = merge(config, nested({name: each["old"] for name, each in change.settings.items()}))
        return config

    def unchanged_since(self, effect: Effect) -> int:
        """The first attempt after its last change with that effect, or a greater one."""
        changes = self.changes.filter(effect__gte=effect)
        return int(changes.aggregate(attempt=models.Max("attempt", default=0))["attempt"])

    def best_steps(self) -> list[int]:
        """Its best checkpoint by each reward that it has had, the latest first. Their scores cannot be compared."""
        scored = self.evaluations.filter(step__in=self.checkpoints.values("step")).exclude(reward_mean=None)
        starts = self.changes.filter(effect=Effect.SCORING).reverse().values_list("attempt", flat=True)
        best: list[int] = []
        for start in (*starts, 0):
            ranked = scored.filter(attempt__gte=start).order_by("-reward_mean", "-step")
            best += ranked.values_list("step", flat=True)[:1]
            scored = scored.filter(attempt__lt=start)
        return best

    def holder(self) -> Holder:
        training = "Learner" if self.is_separate else "Learner and collector"
        return Holder(training if self.kind == Run.Kind.TRAINING else "Evaluation", self.pk, self.name)

    def add_notice(self, notice: str) -> None:
        """The caller holds the row's lock."""
        if notice not in self.notices:
            self.change(notices=[*self.notices, notice][-MAX_NOTICES:])

    def secrets(self) -> list[dict[str, str]]:
        return [each.revision.environment.secret_values() for each in self.environments.all()]

    def announce(self) -> None:
        emit(self.pk, ("status", self.status_event()))

    def status_event(self) -> dict[str, Any]:
        fields = ("status", "requested", "phase", "error", "step", "total_steps", "notices", "priority")
        return {name: getattr(self, name) for name in (*fields, "queue_position")}

    def ask_to_fail(self, error: str) -> None:
        """Has it save a checkpoint and fail. The caller holds its row. The first cause stands."""
        if not self.error and not self.requested:
            self.change(requested=Status.FAILED, error=error)

    def ask_to_restart(self, cause: str) -> None:
        """Like `ask_to_fail`, for a cause that may pass: it is restarted, if it has restarts left."""
        if not self.error and not self.requested:
            self.change(requested=Status.QUEUED, error=cause)

    def requeue_without(self, worker: str) -> None:
        """Has it save and wait for another node, since this worker is leaving. The caller holds its row."""
        if self.status == Status.RUNNING and not self.requested:
            self.add_notice(
                f"It was queued again at step {self.step}, because the worker {worker} shut down."
            )
            self.change(requested=Status.QUEUED)

    def refuse_restart(self, cause: str) -> str | None:
        if self.requested == Status.PAUSED or self.restarts < self.config["max_restarts"]:
            return None
        if not self.restarts:
            return cause
        first, newline, rest = cause.partition("\n")
        times = "once" if self.restarts == 1 else f"{self.restarts} times"
        return f"{first} It had been restarted {times} without reaching a new checkpoint.{newline}{rest}"

    def note_restart(self, cause: str) -> None:
        self.restarts += 1
        self.save(update_fields=["restarts"])
        self.add_notice(f"Attempt {self.attempt} ended at step {self.step}. {cause.splitlines()[0]}")

    def patience(self) -> float | None:
        return minutes * 60 if (minutes := self.config["stall_minutes"]) else None

    def progress_of_suppliers(self) -> int | None:
        """Only a change of the file's time counts, so machines need not agree on the time of day."""
        if not self.is_separate:
            return None
        if not self.parts.filter(role="collector", status=Status.RUNNING, run_attempt=self.attempt).exists():
            return time.monotonic_ns()  # The scheduler bounds a wait for a collector.
        try:
            return self.progress_path.stat().st_mtime_ns
        except OSError:
            return 0

    def tidy_up(self) -> None:
        is_final = self.status in (Status.SUCCEEDED, Status.STOPPED)  # A failed run can be resumed.
        left_over = ["open", "finished"] if is_final else ["open"]
        self.groups.filter(status__in=left_over).update(status="dropped")
        Handover.objects.filter(run=self).delete()
        published = self.weights_folder
        transaction.on_commit(lambda: shutil.rmtree(published, ignore_errors=True))


class Handover(models.Model):
    """What a running learner tells its parts. It is deleted when the attempt ends."""

    run = models.OneToOneField(Run, models.CASCADE, related_name="+")
    attempt = models.PositiveIntegerField()
    leader_address = models.CharField(max_length=300, blank=True, help_text="Where the learner's nodes meet.")
    weights = models.JSONField(null=True, blank=True, help_text="The newest that were published.")
    evaluation_due = models.BooleanField(default=False)
    evaluator = models.ForeignKey("Part", models.SET_NULL, null=True, blank=True, related_name="+")

    def __str__(self) -> str:
        return f"Hand-over of run {self.run_id}"


class RunEnvironment(models.Model):
    """One of a run's environments, pinned to a revision and to the very rows that the run plays."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="environments", db_index=False)
    position = models.PositiveSmallIntegerField()
    revision = models.ForeignKey(Revision, models.PROTECT, related_name="uses")
    name = models.CharField(max_length=220, help_text="Its name in the run's metrics.")
    weight = models.FloatField(help_text="Its share of the run's groups, relative to the others' weights.")
    dataset = models.ForeignKey(
        Dataset,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="+",
        help_text="The revision's, or else the provider's tasks once the run has asked for them.",
    )
    eval_dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, blank=True, related_name="+")

    class Meta:
        ordering = ["position"]
        constraints = [
            models.UniqueConstraint(fields=["run", "position"], name="one_environment_per_position"),
            models.UniqueConstraint(fields=["run", "name"], name="one_environment_per_name"),
            models.CheckConstraint(condition=models.Q(weight__gt=0), name="weights_are_positive"),
        ]

    def __str__(self) -> str:
        return f"{self.name}, revision {self.revision.number}"

    def revision_in(self, attempt: int) -> Revision:
        """The one that it played then."""
        for change in self.run.changes.filter(attempt__gt=attempt, effect=Effect.SCORING):
            for each in change.revisions:
                if each["environment"] == self.revision.environment_id:
                    return Revision.objects.get(environment=each["environment"], number=each["old"])
        return self.revision

    @property
    def held_out(self) -> Dataset | None:
        """The dataset that evaluations play. An evaluation run falls back on the training set."""
        return self.eval_dataset or (self.dataset if self.run.kind == Run.Kind.EVALUATION else None)


class Event(models.Model):
    """What viewers are told, kept so that they can catch up. `seq` has no gaps within a run."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="events", db_index=False)
    seq = models.PositiveBigIntegerField()
    type = models.CharField(max_length=32)
    data = ExactJSONField()
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "seq"], name="one_event_per_seq")]

    def __str__(self) -> str:
        return f"Event {self.seq} ({self.type})"

    def message(self) -> dict[str, Any]:
        return {**self.data, "type": self.type, "seq": self.seq}


@transaction.atomic
def emit(run_id: int, *events: tuple[str, dict[str, Any]]) -> None:
    """Stores events, each a type and its data. The run's row lock orders them as their transactions commit."""
    run = Run._base_manager.filter(pk=run_id)  # A part may outlast its run's deletion.
    run.update(last_seq=models.F("last_seq") + len(events))
    first = run.values_list("last_seq", flat=True).get() - len(events) + 1
    Event.objects.bulk_create(
        Event(run_id=run_id, seq=seq, type=kind, data=data) for seq, (kind, data) in enumerate(events, first)
    )
    wake_viewers(run_id)
