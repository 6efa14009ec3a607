import secrets

from django.db import models

from webapp.accounts.models import Project, User
from webapp.fields import SafeTextField
from webapp.runs.models import Run


class LaunchKey(models.Model):
    """The `Idempotency-Key` under which a user launched a run."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+", db_index=False)
    key = models.CharField(max_length=255)
    fingerprint = models.CharField(max_length=255, help_text="Stands for the request that first used it.")
    run = models.ForeignKey(Run, models.CASCADE, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "key"], name="one_launch_per_key")]

    def __str__(self) -> str:
        return self.key


class Topic(models.TextChoices):
    SUCCEEDED = "run.succeeded", "A run succeeds"
    FAILED = "run.failed", "A run fails"
    STOPPED = "run.stopped", "A run is stopped"
    FINDING = "run.finding", "A finding appears"


class Webhook(models.Model):
    name = models.CharField(max_length=200)
    url = models.CharField("URL", max_length=2000)
    events = models.JSONField(help_text="The types of message that it gets.")
    project = models.ForeignKey(
        Project, models.CASCADE, null=True, blank=True, related_name="+", help_text="Null for every project."
    )
    sealed_secret = models.TextField()
    enabled_at = models.DateTimeField(
        null=True, blank=True, help_text="It is told of what happens from then on. Null while it is off."
    )
    off_reason = SafeTextField(blank=True, db_default="", help_text="Why Coppice turned it off, if it did.")
    url_set_by = models.ForeignKey(
        User,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="Null if it was never changed.",
    )
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name

    @property
    def enabled(self) -> bool:
        return self.enabled_at is not None

    def turn_off(self, reason: str = "") -> None:
        """Gives up what is pending, too. The caller has a transaction."""
        Webhook.objects.filter(pk=self.pk).exclude(enabled_at=None).update(enabled_at=None, off_reason=reason)
        give_up(self.deliveries.all())


def new_message_id() -> str:
    return f"msg_{secrets.token_hex(16)}"


class Delivery(models.Model):
    """One message to one webhook. Those that are pending are the queue, and the rest are the log."""

    class Status(models.TextChoices):
        PENDING = "pending"
        SUCCEEDED = "succeeded"
        FAILED = "failed"

    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries", db_index=False)
    occasion = models.CharField(max_length=64, help_text="What it reports, which is reported only once.")
    message_id = models.CharField(max_length=64, default=new_message_id, help_text="Its `webhook-id`.")
    type = models.CharField(max_length=32)
    summary = SafeTextField()
    body = models.TextField(help_text="The very text that is signed and sent.")
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    tries_left = models.PositiveSmallIntegerField()
    next_attempt_at = models.DateTimeField(null=True, blank=True, help_text="Null unless it is pending.")
    attempts = models.JSONField(default=list, help_text="How each went, oldest first.")
    earlier_project = models.BigIntegerField(
        null=True,
        blank=True,
        help_text="Its webhook's project then, if it has moved since. 0 for every project.",
    )
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        verbose_name_plural = "deliveries"
        constraints = [
            models.UniqueConstraint(fields=["webhook", "occasion"], name="one_delivery_per_occasion")
        ]
        indexes = [
            models.Index(
                fields=["next_attempt_at"], condition=models.Q(status="pending"), name="due_deliveries"
            )
        ]

    def __str__(self) -> str:
        return self.message_id


def give_up(deliveries: models.QuerySet[Delivery]) -> None:
    pending = deliveries.filter(status=Delivery.Status.PENDING)
    pending.update(status=Delivery.Status.FAILED, tries_left=0, next_attempt_at=None)


class Bookmark(models.Model):
    """How far a run's events have been read for webhooks."""

    # A constraint would lock the run's row, which its training writes to.
    run = models.OneToOneField(Run, models.CASCADE, related_name="bookmark", db_constraint=False)
    seq = models.PositiveBigIntegerField(default=0)

    def __str__(self) -> str:
        return f"Run {self.run_id}, read up to event {self.seq}"
