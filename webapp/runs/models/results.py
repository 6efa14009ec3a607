"""What a run leaves: steps, evaluations, checkpoints and exports."""

from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from django.db import models

from webapp.accounts.models import User
from webapp.errors import Conflict
from webapp.jobs.models import Holder, Job
from webapp.records import Labelled
from webapp.runs.models.run import Run, emit

STANDING = models.Q(superseded=False)
M = TypeVar("M", bound=models.Model)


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


class Checkpoint(Labelled):
    """One that is deleted is also marked superseded, so that its step is free at once."""

    name = models.CharField(max_length=200, blank=True, default="")
    run = models.ForeignKey(Run, models.CASCADE, related_name="checkpoints", db_index=False)
    attempt = models.PositiveIntegerField()
    step = models.PositiveIntegerField()
    relative_path = models.CharField(max_length=255, help_text="Its folder, within the run's.")
    size_bytes = models.PositiveBigIntegerField()
    pinned = models.BooleanField(default=False, help_text="Retention never removes a pinned checkpoint.")
    superseded = models.BooleanField(
        default=False, help_text="It was damaged, and the run resumed from an earlier one."
    )
    created_at = models.DateTimeField(auto_now_add=True)

    objects: ClassVar[Standing[Self]] = Standing()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "step"], condition=STANDING, name="each_checkpoint_once")
        ]

    def __str__(self) -> str:
        return self.name or f"Checkpoint at step {self.step}"

    @property
    def path(self) -> Path:
        """A folder that `from_pretrained` loads."""
        return self.run.folder / self.relative_path

    def hold(self) -> None:
        """Keeps retention, which chooses under the run's row, away until the caller's transaction ends."""
        run = Run.objects.filter(pk=self.run_id).select_for_update().values_list("pk")
        if not run or not Checkpoint.objects.filter(pk=self.pk).exists():
            raise Conflict("This checkpoint has just been removed.")


class Export(Labelled, Job):
    """A checkpoint packed for download. It succeeds only once it has been reloaded and compared."""

    class Format(models.TextChoices):
        MERGED = "merged"
        ADAPTER = "adapter"

    class Dtype(models.TextChoices):
        FLOAT32 = "float32", "float32"
        BFLOAT16 = "bfloat16", "bfloat16"
        FLOAT16 = "float16", "float16"

    class Visibility(models.TextChoices):
        PRIVATE = "private"
        PUBLIC = "public"

    name = models.CharField(max_length=200, blank=True, default="")
    checkpoint = models.ForeignKey(Checkpoint, models.CASCADE, related_name="exports")
    format = models.CharField(max_length=16, choices=Format)
    dtype = models.CharField(max_length=16, choices=Dtype, default=Dtype.FLOAT32)
    hub_repository = models.CharField(
        max_length=200, blank=True, help_text="Where it is pushed, if anywhere."
    )
    hub_visibility = models.CharField(max_length=16, choices=Visibility, default=Visibility.PRIVATE)
    hub_url = models.TextField(blank=True, help_text="The commit that the push made.")
    size_bytes = models.PositiveBigIntegerField(null=True, blank=True)
    logprob_gap = models.FloatField(
        null=True, blank=True, help_text="The largest difference between its logprobs and the checkpoint's."
    )
    base_gap = models.FloatField(
        null=True,
        blank=True,
        help_text="The same on the base as it was published, for an adapter trained on bfloat16 or NF4 weights.",
    )
    outdated = models.BooleanField(
        default=False,
        help_text="Coppice 0.1 packed it, without the base's own files. Other programs may misread it.",
    )
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name or f"Export {self.pk} ({self.format})"

    @property
    def folder(self) -> Path:
        return self.checkpoint.run.folder / "exports" / str(self.pk)

    @property
    def archive(self) -> Path:
        return self.folder / "model.zip"

    def holder(self) -> Holder:
        return Holder("Export", self.checkpoint.run_id, self.checkpoint.run.name)

    def announce(self) -> None:
        fields = ("id", "format", "status", "phase", "error", "size_bytes", "logprob_gap")
        data = {name: getattr(self, name) for name in (*fields, "dtype", "base_gap", "hub_url")}
        data["checkpoint"] = self.checkpoint_id
        emit(self.checkpoint.run_id, ("export", data))
