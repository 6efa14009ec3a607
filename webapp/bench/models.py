from pathlib import Path

from django.db import models

from webapp.accounts.models import User
from webapp.environments.models import Dataset, Environment, Revision
from webapp.fields import ExactJSONField
from webapp.jobs.models import Holder, Job, ShortJob
from webapp.jobs.needs import CONTROL, Need
from webapp.runs.models import Checkpoint, Run, RunEnvironment
from webapp.trajectories.models import Group, Rollout

MAX_GROUPS_ON_CONTROL = 5000
JUDGED_BY_MODELS = ("judge", "group_judge", "reward_model")
UNRANKED = models.Q(change="same") & (models.Q(scored_before__lt=2) | models.Q(scored_after__lt=2))
"""Rescored groups with no two rollouts to put in order, as an evaluation's groups of one."""


def has_rollouts() -> models.Exists:
    """Of a group. `keep_rollouts` deletes them, and leaves the group."""
    return models.Exists(Rollout.objects.filter(group=models.OuterRef("pk")))


class Trial(ShortJob):
    """Tries rewards, which may be unsaved, on a typed answer or on stored rollouts, and probes them."""

    environment = models.ForeignKey(Environment, models.CASCADE, related_name="+")
    dataset = models.ForeignKey(Dataset, models.PROTECT, related_name="+")
    spec = ExactJSONField(help_text="The environment's settings, with the rewards to try.")
    task = models.PositiveIntegerField(null=True, blank=True, help_text="The row that `answer` answers.")
    answer = ExactJSONField(default=str, blank=True)
    groups = models.JSONField(default=list, blank=True, help_text="The ids of the stored groups to score.")
    probe = models.BooleanField(help_text="Whether the probes run too.")
    result = ExactJSONField(default=dict, help_text="`groups` and then `probes`, as each is ready.")
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    kept_in = "reward-trials"

    def __str__(self) -> str:
        return f"Trial {self.pk}"

    def holder(self) -> Holder:
        return Holder("Reward trial")

    def secrets(self) -> list[dict[str, str]]:
        return [self.environment.secret_values()]


class Rescore(Job):
    """Scores a run's stored rollouts with another revision's rewards. The run's own records never change."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="rescores")
    played = models.ForeignKey(
        RunEnvironment, models.CASCADE, related_name="+", help_text="Whose groups are scored."
    )
    revision = models.ForeignKey(Revision, models.PROTECT, related_name="+", help_text="Whose rewards score.")
    first_step = models.PositiveIntegerField()
    last_step = models.PositiveIntegerField()
    groups_total = models.PositiveIntegerField(default=0)
    groups_done = models.PositiveIntegerField(default=0)
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return f"Rescore {self.pk}"

    @property
    def folder(self) -> Path:
        return self.run.folder / "rescores" / str(self.pk)

    def need(self) -> Need:
        """A long one must not keep a slot from the trials and tests that people are waiting for."""
        is_judged = any(reward["kind"] in JUDGED_BY_MODELS for reward in self.revision.spec["rewards"])
        return Need("rollouts") if is_judged or self.groups_total > MAX_GROUPS_ON_CONTROL else CONTROL

    def holder(self) -> Holder:
        return Holder("Rescore", self.run_id, self.run.name)

    def secrets(self) -> list[dict[str, str]]:
        return [self.revision.environment.secret_values()]

    def stored_groups(self) -> models.QuerySet[Group]:
        """Those of its steps, and of the evaluations at them, that still have their rollouts."""
        return self._groups().filter(has_rollouts())

    def deleted_until(self) -> int | None:
        """The last of its steps whose rollouts `keep_rollouts` has deleted."""
        last: int | None = self._groups().filter(~has_rollouts()).aggregate(last=models.Max("step"))["last"]
        return last

    def _groups(self) -> models.QuerySet[Group]:
        steps = (self.first_step, self.last_step)
        within = models.Q(step__range=steps) | models.Q(evaluation__step__range=steps)
        return Group.objects.filter(within, run=self.run_id, environment=self.played_id)


class RescoredGroup(models.Model):
    class Change(models.TextChoices):
        FLIPPED = "flipped", "Flipped"
        SEPARATED = "separated", "Ties broken"
        TIED = "tied", "Newly tied"
        SAME = "same", "Same order"

    rescore = models.ForeignKey(Rescore, models.CASCADE, related_name="groups", db_index=False)
    group = models.ForeignKey(Group, models.CASCADE, related_name="+")
    step = models.PositiveIntegerField()
    held_out = models.BooleanField(help_text="Whether it belongs to the evaluation at that step.")
    change = models.CharField(max_length=16, choices=Change, help_text="What became of its ranking.")
    rollouts = models.JSONField(help_text="For each: `id`, and its reward `before` and `after`.")
    # Sums and counts, so that the database can give the mean of a step.
    sum_before = models.FloatField()
    scored_before = models.PositiveIntegerField()
    sum_after = models.FloatField()
    scored_after = models.PositiveIntegerField()
    error = ExactJSONField(default=str, blank=True, help_text="The first failure of the new rewards.")
    failures = models.PositiveIntegerField(help_text="How many of its rollouts the new rewards failed on.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["rescore", "group"], name="one_result_per_group")]

    def __str__(self) -> str:
        return f"Group {self.group_id}, rescored"


class Fork(models.Model):
    """Says that a run began with the weights of another's checkpoint."""

    run = models.OneToOneField(Run, models.CASCADE, related_name="+")
    checkpoint = models.ForeignKey(Checkpoint, models.PROTECT, related_name="forks")

    def __str__(self) -> str:
        return f"Fork of checkpoint {self.checkpoint_id}"
