from typing import Any

from django.db import models

from webapp.fields import ExactJSONField, SafeTextField
from webapp.runs.models import Run, RunEnvironment


class Finding(models.Model):
    """Something amiss in a run. One that clears and comes back is the same finding."""

    class Question(models.TextChoices):
        LEARNING = "learning"
        CORRECT = "correct"

    run = models.ForeignKey(Run, models.CASCADE, related_name="findings", db_index=False)
    kind = models.CharField(max_length=32)
    subject = models.CharField(
        max_length=80, blank=True, help_text="The reward component, if it is about one."
    )
    question = models.CharField(max_length=16, choices=Question, help_text="What it casts doubt on.")
    title = SafeTextField()
    text = SafeTextField(help_text="What was seen, as of `last_step`.")
    advice = SafeTextField(help_text="What to try.")
    metric = models.CharField(max_length=32, help_text="The curve that shows it.")
    evidence = ExactJSONField(help_text="The numbers behind `text`, by name.")
    search = ExactJSONField(
        default=dict, blank=True, help_text="The filters that find its rollouts, if any do."
    )
    step = models.PositiveIntegerField(help_text="Where it was first found.")
    last_step = models.PositiveIntegerField(help_text="Where it was last found.")
    active = models.BooleanField(default=True, help_text="False once it has cleared.")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "kind", "subject"], name="one_finding_per_kind")
        ]

    def __str__(self) -> str:
        return self.title

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("id", "kind", "title", "text", "advice", "step")}


class Tally(models.Model):
    """What became of the rollouts that a run's steps consumed, so that the ledger need not read them."""

    run = models.OneToOneField(Run, models.CASCADE, related_name="+")
    trained = models.PositiveBigIntegerField(default=0)
    stale = models.PositiveBigIntegerField(default=0)
    flat = models.PositiveBigIntegerField(default=0)
    replaced = models.PositiveBigIntegerField(default=0)
    unscored = models.PositiveBigIntegerField(default=0)
    left_out = models.PositiveBigIntegerField(default=0)

    class Meta:
        verbose_name_plural = "tallies"

    def __str__(self) -> str:
        return f"Tally of run {self.run_id}"


class BehaviourCounts(models.Model):
    """What an environment's rollouts did in a step, or in several. `behaviours/counting.py` has the columns."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    environment = models.ForeignKey(RunEnvironment, models.CASCADE, related_name="+")
    attempt = models.PositiveIntegerField()
    first_step = models.PositiveIntegerField()
    last_step = models.PositiveIntegerField()
    rollouts = models.PositiveBigIntegerField(help_text="How many were read.")
    groups = models.PositiveBigIntegerField()
    names = SafeTextField(blank=True, help_text="Of the commonest behaviours, one on each line.")
    rows = models.BinaryField(help_text="A row of little-endian float32 for each.")
    floor = models.PositiveBigIntegerField(help_text="The most rollouts that any other behaviour was in.")
    examples = ExactJSONField(help_text="An instance of each repetition.")

    class Meta:
        verbose_name_plural = "behaviour counts"

    def __str__(self) -> str:
        return f"Behaviours of steps {self.first_step} to {self.last_step}"
