"""What the records that people look after have in common: labels, and being deleted."""

from typing import Any, ClassVar, TypeVar

from django.contrib.postgres.fields import ArrayField
from django.db import models

from webapp.errors import Conflict
from webapp.fields import SafeTextField

MAX_TAGS, MAX_TAG_LENGTH, MAX_NOTES_LENGTH = 32, 64, 20_000
LABEL_FIELDS = ("tags", "notes", "archived")
M = TypeVar("M", bound=models.Model)


class Undeleted(models.Manager[M]):
    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().filter(deleted_at=None)


class Deletable(models.Model):
    """Deleting one hides it at once. Its rows and files go afterwards, and it goes last of all."""

    deleted_at = models.DateTimeField(null=True, blank=True, editable=False, db_index=True)

    objects: ClassVar[models.Manager[Any]] = Undeleted()

    class Meta:
        abstract = True

    def hold(self) -> None:
        """Whoever is about to depend on it calls this, which keeps it until their transaction ends."""
        row = type(self).objects.filter(pk=self.pk).select_for_update(no_key=True)
        if not row.values_list("pk"):
            raise Conflict(f"The {self._meta.verbose_name} '{self}' has just been deleted.")


class Labelled(Deletable):
    tags = ArrayField(models.CharField(max_length=MAX_TAG_LENGTH), default=list, blank=True)
    notes = SafeTextField(blank=True, default="")
    archived = models.BooleanField(default=False, help_text="Pages leave it out of their lists.")

    class Meta:
        abstract = True
