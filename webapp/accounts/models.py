from django.contrib.auth.models import AbstractUser
from django.db import models
from django.utils import timezone

from webapp.records import Deletable


class User(AbstractUser):
    """Django's user, under our own name so that it can grow."""


class Project(Deletable):
    name = models.CharField(max_length=200, unique=True)
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name


class ProjectRecord(models.Model):
    """A record that people make and name. Every other record belongs to a project through one of these."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="%(class)ss")
    name = models.CharField(max_length=200)
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name


class ApiToken(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=200)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField()
    last_used_at = models.DateTimeField(null=True, blank=True, help_text="To the minute.")

    class Meta:
        verbose_name = "API token"

    def __str__(self) -> str:
        return self.name

    @property
    def has_expired(self) -> bool:
        return self.expires_at <= timezone.now()


class FailedSignIn(models.Model):
    """Counts against further attempts for a quarter of an hour."""

    name = models.CharField(max_length=64, help_text="A keyed digest of the name that was typed.")
    address = models.CharField(max_length=64)
    browser = models.CharField(max_length=32, blank=True, help_text="Set if it has signed in so before.")
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)

    class Meta:
        verbose_name = "failed sign-in"

    def __str__(self) -> str:
        return f"Failed sign-in from {self.address}"


class SignInLink(models.Model):
    """Signs its user in once."""

    user = models.ForeignKey(User, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    expires_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"Sign-in link of {self.user}"
