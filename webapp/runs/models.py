import shutil
from pathlib import Path
from typing import Any, TypeVar

from django.conf import settings
from django.db import models, transaction

from trainer.config import EvaluationConfig, RunConfig
from webapp.accounts.models import ProjectRecord, User
from webapp.environments.models import Dataset, Revision
from webapp.errors import Conflict
from webapp.fields import ExactJSONField
from webapp.jobs.models import Holder, Job, Status

MAX_NOTICES = 20
STANDING = models.Q(superseded=False)
M = TypeVar("M", bound=models.Model)


class Run(ProjectRecord, Job):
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
    last_seq = models.PositiveBigIntegerField(default=0, help_text="The `seq` of the newest event.")

    saves_when_ended = True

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
        from webapp.runs.events import emit_status  # It imports this module.

        emit_status(self)

    def tidy_up(self) -> None:
        is_final = self.status in (Status.SUCCEEDED, Status.STOPPED)  # A failed run can be resumed.
        left_over = ["open", "finished"] if is_final else ["open"]
        self.groups.filter(status__in=left_over).update(status="dropped")
        Handover.objects.filter(run=self).delete()
        published = self.weights_folder
        transaction.on_commit(lambda: shutil.rmtree(published, ignore_errors=True))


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
    work = "webapp.execution.kinds.part"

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
        from webapp.runs.events import emit_part  # It imports this module.

        emit_part(self)

    def tidy_up(self) -> None:
        from webapp.runs.parts import settle  # It imports this module.

        settle(self)


class Handover(models.Model):
    """What a running learner tells its parts. It is deleted when the attempt ends."""

    run = models.OneToOneField(Run, models.CASCADE, related_name="+")
    attempt = models.PositiveIntegerField()
    leader_address = models.CharField(max_length=300, blank=True, help_text="Where the learner's nodes meet.")
    weights = models.JSONField(null=True, blank=True, help_text="The newest that were published.")
    evaluation_due = models.BooleanField(default=False)
    evaluator = models.ForeignKey(Part, models.SET_NULL, null=True, blank=True, related_name="+")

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

    @property
    def held_out(self) -> Dataset | None:
        """The dataset that evaluations play. An evaluation run falls back on the training set."""
        return self.eval_dataset or (self.dataset if self.run.kind == Run.Kind.EVALUATION else None)


class Standing(models.Manager[M]):
    """Leaves out what a rollback has undone, so that a run has each step once wherever it is read."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().filter(superseded=False)


class Step(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="steps")
    attempt = models.PositiveIntegerField()
    step = models.PositiveIntegerField()
    metrics = models.JSONField()
    fates = models.JSONField(default=dict, blank=True, help_text="What it added to the ledger.")
    superseded = models.BooleanField(default=False, help_text="The run resumed from an earlier checkpoint.")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = Standing["Step"]()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "step"], condition=STANDING, name="each_step_once")
        ]

    def __str__(self) -> str:
        return f"Step {self.step}"

    def summary(self) -> dict[str, Any]:
        return {"step": self.step, **self.metrics}


class Evaluation(models.Model):
    """Held-out results of one version."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="evaluations")
    attempt = models.PositiveIntegerField()
    step = models.PositiveIntegerField()
    tasks = models.PositiveIntegerField(help_text="How many tasks have a scored rollout.")
    reward_mean = models.FloatField(null=True, blank=True)
    reward_low = models.FloatField(
        null=True, blank=True, help_text="The low end of a 95% interval over tasks."
    )
    reward_high = models.FloatField(null=True, blank=True, help_text="Its high end.")
    metrics = models.JSONField(default=dict)
    superseded = models.BooleanField(default=False, help_text="The run resumed from an earlier checkpoint.")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = Standing["Evaluation"]()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "step"], condition=STANDING, name="each_evaluation_once")
        ]

    def __str__(self) -> str:
        return f"Evaluation at step {self.step}"

    def summary(self) -> dict[str, Any]:
        fields = ("step", "tasks", "reward_mean", "reward_low", "reward_high")
        return {**{name: getattr(self, name) for name in fields}, **self.metrics}


class Checkpoint(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="checkpoints", db_index=False)
    attempt = models.PositiveIntegerField()
    step = models.PositiveIntegerField()
    relative_path = models.CharField(max_length=255, help_text="Its folder, within the run's.")
    size_bytes = models.PositiveBigIntegerField()
    pinned = models.BooleanField(default=False, help_text="Retention never removes a pinned checkpoint.")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "step"], name="one_checkpoint_per_step")]

    def __str__(self) -> str:
        return f"Checkpoint at step {self.step}"

    @property
    def path(self) -> Path:
        """A folder that `from_pretrained` loads."""
        return self.run.folder / self.relative_path

    def hold(self) -> None:
        """Keeps retention, which chooses under the run's row, away until the caller's transaction ends."""
        Run.objects.select_for_update().get(pk=self.run_id)
        if not Checkpoint.objects.filter(pk=self.pk).exists():
            raise Conflict("This checkpoint has just been removed.")


class Export(Job):
    """A checkpoint packed for download. It succeeds only once it has been reloaded and compared."""

    class Format(models.TextChoices):
        MERGED = "merged"
        ADAPTER = "adapter"

    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="exports")
    format = models.CharField(max_length=16, choices=Format)
    size_bytes = models.PositiveBigIntegerField(null=True, blank=True)
    logprob_gap = models.FloatField(
        null=True, blank=True, help_text="The largest difference between its logprobs and the checkpoint's."
    )
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Export {self.pk} ({self.format})"

    @property
    def folder(self) -> Path:
        return self.checkpoint.run.folder / "exports" / str(self.pk)

    @property
    def archive(self) -> Path:
        return self.folder / "model.zip"

    def holder(self) -> Holder:
        return Holder("Export", self.checkpoint.run_id, self.checkpoint.run.name)

    def announce(self) -> None:
        from webapp.runs.events import emit_export  # It imports this module.

        emit_export(self)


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
