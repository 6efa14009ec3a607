from django.contrib.postgres.fields import ArrayField
from django.contrib.postgres.indexes import GinIndex
from django.db import models

from webapp.fields import ArrayBytesField, ExactJSONField, SafeTextField
from webapp.images.models import ImageUse
from webapp.runs.models import Evaluation, Part, Run, RunEnvironment

PENDING = ("open", "finished")
GIVEN_BACK = ("dropped", "lost", "superseded")
"""The statuses of groups whose tasks are played again."""


class Group(models.Model):
    """The rollouts of one task. The table is also the queue between collectors and the learner."""

    class Status(models.TextChoices):
        OPEN = "open", "Being played"
        FINISHED = "finished", "Waiting for the learner"
        TRAINED = "trained", "Consumed by a step"
        FLAT = "flat", "Consumed by a step, with nothing to learn"
        REPLACED = "replaced", "Flat, and replaced by another task"
        DROPPED = "dropped", "Left over when an attempt ended"
        LOST = "lost", "Its collector ended before it did"
        SUPERSEDED = "superseded", "Undone when the run resumed from a checkpoint"
        EVALUATED = "evaluated", "Part of an evaluation"

    run = models.ForeignKey(Run, models.CASCADE, related_name="groups", db_index=False)
    attempt = models.PositiveIntegerField()
    status = models.CharField(max_length=16, choices=Status)
    version = models.PositiveIntegerField(help_text="The published version when it was admitted.")
    newest_version = models.PositiveIntegerField(null=True, blank=True, help_text="Among its tokens.")
    draw = models.PositiveBigIntegerField(
        null=True, blank=True, help_text="Its place in the run's order of tasks. Null in an evaluation."
    )
    environment = models.ForeignKey(
        RunEnvironment,
        models.CASCADE,
        null=True,
        blank=True,
        related_name="groups",
        help_text="Null until it is played.",
    )
    collector = models.ForeignKey(
        Part, models.SET_NULL, null=True, blank=True, related_name="groups", help_text="Null if colocated."
    )
    task = models.PositiveIntegerField(null=True, blank=True, help_text="The row's index, once it is played.")
    step = models.PositiveIntegerField(null=True, blank=True, help_text="The step that consumed it.")
    evaluation = models.ForeignKey(Evaluation, models.CASCADE, null=True, blank=True, related_name="groups")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        indexes = [
            models.Index(fields=["run", "status"]),
            models.Index(fields=["run", "step"]),
            models.Index(fields=["run", "task"]),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["run", "draw"],
                condition=~models.Q(status__in=GIVEN_BACK),
                name="each_draw_played_once",
            )
        ]

    def __str__(self) -> str:
        return f"Group {self.pk}"


class Rollout(models.Model):
    group = models.ForeignKey(Group, models.CASCADE, related_name="rollouts", db_index=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="rollouts", db_index=False)  # Its group's.
    index = models.PositiveSmallIntegerField(help_text="Its place among its siblings.")
    reward = models.FloatField(null=True, blank=True, help_text="Null if it is unscored.")
    advantage = models.FloatField(null=True, blank=True, help_text="Null if unscored, or not yet consumed.")
    scores = ExactJSONField(help_text="For each reward component: `value`, `error`, `notes` and `metrics`.")
    stop_reason = models.CharField(max_length=32)
    error = SafeTextField(blank=True, help_text="Why it is unscored.")
    completion = SafeTextField(blank=True, help_text="The last reply's text.")
    messages = ExactJSONField(help_text="The conversation as the provider ended it.")
    info = ExactJSONField()
    crashes = ExactJSONField(
        default=dict, blank=True, help_text="Of its agent, verifier or tools: a message by cause."
    )
    tools = ArrayField(SafeTextField(), default=list, blank=True, help_text="The tools that it called.")
    output_tokens = models.PositiveIntegerField()
    seconds = models.FloatField()
    retries = models.PositiveSmallIntegerField(
        default=0, help_text="How often it was played again after a fault of its environment."
    )

    class Meta:
        constraints = [models.UniqueConstraint(fields=["group", "index"], name="one_rollout_per_index")]
        # The partial ones hold what is rare, which a walk along ids would take long to find.
        indexes = [
            models.Index(fields=["run", "id"], name="rollouts_of_run"),
            models.Index(fields=["reward"], name="rollouts_by_reward"),
            models.Index(
                fields=["stop_reason", "id"],
                condition=~models.Q(stop_reason="stop"),
                name="rollouts_cut_short",
            ),
            models.Index(
                fields=["run", "stop_reason", "id"],
                condition=~models.Q(stop_reason="stop"),
                name="rollouts_of_run_cut_short",
            ),
            GinIndex(fields=["tools"], fastupdate=False, name="rollouts_by_tool"),
        ]

    def __str__(self) -> str:
        return f"Rollout {self.pk}"


class Call(models.Model):
    """One generation, as its parent plus the new ids. `calls_of` gives whole prompts back."""

    rollout = models.ForeignKey(Rollout, models.CASCADE, related_name="calls", db_index=False)
    index = models.PositiveIntegerField()
    parent = models.PositiveIntegerField(
        null=True, blank=True, help_text="The index of the call it continues."
    )
    new_prompt_ids = ArrayBytesField(dtype="<u4")
    image_spans = models.JSONField(
        null=True, blank=True, help_text="Where images are among the new ids: start, length, row and hash."
    )
    output_ids = ArrayBytesField(dtype="<u4")
    logprobs = ArrayBytesField(dtype="<f4")
    versions = ArrayBytesField(dtype="<u4")
    top_ids = ArrayBytesField(dtype="<u4")
    top_logprobs = ArrayBytesField(dtype="<f4")
    finish_reason = models.CharField(max_length=16)
    trained = models.BooleanField(
        help_text="False if it is kept out of the loss, or belongs to an evaluation."
    )
    messages = ExactJSONField(help_text="The messages that it added to its parent's, with the reply last.")
    tools = ExactJSONField(
        null=True,
        blank=True,
        help_text="The schemas offered. Null if they are its parent's, or not recorded.",
    )
    is_turn = models.BooleanField(
        default=True, help_text="False for a side call, or a reply that nobody received."
    )
    state = SafeTextField(  # type: ignore[misc]
        null=True, blank=True, help_text="The provider's name for the state that the turn began in."
    )
    reward = models.FloatField(null=True, blank=True, help_text="The turn's own.")
    advantage = models.FloatField(null=True, blank=True, help_text="Under `credit: turn`.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["rollout", "index"], name="one_call_per_index")]

    def __str__(self) -> str:
        return f"Call {self.index} of rollout {self.rollout_id}"


class RolloutImage(ImageUse):
    rollout = models.ForeignKey(Rollout, models.CASCADE, related_name="images")


class Transcript(models.Model):
    """What searches read. It is apart from the rollout, whose later update would index the text again."""

    rollout = models.OneToOneField(Rollout, models.CASCADE, primary_key=True, related_name="transcript")
    run = models.ForeignKey(Run, models.DO_NOTHING, related_name="+", db_index=False, db_constraint=False)
    text = SafeTextField(help_text="All that the model wrote, and any error, in lower case.")

    class Meta:
        indexes = [
            GinIndex(
                fields=["run", "text"],
                opclasses=["int8_ops", "gin_trgm_ops"],
                gin_pending_list_limit=1024,  # KiB. The writer that fills the list waits while it is merged.
                name="transcripts_by_trigram",
            )
        ]

    def __str__(self) -> str:
        return f"Transcript of rollout {self.pk}"


class Vocabulary(models.Model):
    """The bytes of each token of a tokenizer. All runs with that tokenizer share the row."""

    digest = models.CharField(max_length=64, unique=True)
    pieces = models.BinaryField(help_text="Every token's bytes, in the order of their ids.")
    ends = models.BinaryField(help_text="Where each piece ends, as four little-endian bytes.")

    class Meta:
        verbose_name_plural = "vocabularies"

    def __str__(self) -> str:
        return f"Vocabulary {self.digest[:12]}"


class RunVocabulary(models.Model):
    run = models.OneToOneField(Run, models.CASCADE, related_name="+")
    vocabulary = models.ForeignKey(Vocabulary, models.PROTECT, related_name="uses")

    class Meta:
        verbose_name_plural = "run vocabularies"

    def __str__(self) -> str:
        return f"Vocabulary of run {self.run_id}"
