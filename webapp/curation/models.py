from pathlib import Path

from django.conf import settings
from django.db import models

from webapp.accounts.models import ProjectRecord
from webapp.environments.models import Dataset, Revision
from webapp.fields import ExactJSONField, SafeTextField
from webapp.images.models import ImageUse
from webapp.jobs.models import LOGS_KEPT, Holder, Job
from webapp.jobs.needs import Need


class DemonstrationJob(ProjectRecord, Job):
    """Has a model behind a URL play an environment's training tasks, and makes a dataset of its good rollouts."""

    revision = models.ForeignKey(Revision, models.CASCADE, related_name="+")
    remote = ExactJSONField(help_text="The model, and how it is asked.")
    tasks = models.PositiveIntegerField(help_text="The most tasks to play, chosen at random.")
    samples = models.PositiveSmallIntegerField(help_text="Rollouts of each task.")
    min_reward = models.FloatField(help_text="A rollout with at least this reward is kept.")
    tasks_total = models.PositiveIntegerField(default=0, help_text="0 until it has begun.")
    tasks_done = models.PositiveIntegerField(default=0)
    kept = models.PositiveIntegerField(default=0, help_text="Rollouts that are demonstrations.")
    unscored = models.PositiveIntegerField(default=0, help_text="Rollouts without a reward.")
    best_reward = models.FloatField(null=True, blank=True)
    first_failure = SafeTextField(blank=True, help_text="Why the first unscored rollout has no reward.")
    first_rejected = SafeTextField(
        blank=True, help_text="The last reply of the first that was scored and not kept."
    )
    dataset = models.ForeignKey(
        Dataset,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="Null until it is stored.",
    )

    logs_kept = LOGS_KEPT

    @property
    def folder(self) -> Path:
        return Path(settings.COPPICE_HOME) / "demonstration-jobs" / str(self.pk)

    @property
    def rollouts(self) -> int:
        return self.tasks_done * self.samples

    def need(self) -> Need:
        return Need("rollouts")

    def holder(self) -> Holder:
        return Holder("Demonstrations")

    def secrets(self) -> list[dict[str, str]]:
        return [self.revision.environment.secret_values()]


class DemonstratedTask(models.Model):
    """A task that a job has played, so that no later attempt pays for it again. It goes once the dataset is made."""

    job = models.ForeignKey(DemonstrationJob, models.CASCADE, related_name="played", db_index=False)
    task = models.PositiveIntegerField()
    rows = ExactJSONField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["job", "task"], name="each_task_demonstrated_once")]

    def __str__(self) -> str:
        return f"Task {self.task} of demonstration job {self.job_id}"


class DemonstratedImage(ImageUse):
    played = models.ForeignKey(DemonstratedTask, models.CASCADE, related_name="images")
