from datetime import timedelta

from django.db import models

from webapp.accounts.models import Project, ProjectRecord, User
from webapp.environments.encryption import decrypt
from webapp.fields import ExactJSONField, SafeTextField
from webapp.images.models import ImageUse
from webapp.jobs.models import LOGS_KEPT, ShortJob
from webapp.records import Labelled


class Dataset(Labelled, ProjectRecord):
    """A table of tasks. Its rows never change."""

    columns = ExactJSONField()
    image_columns = ExactJSONField(
        default=list, blank=True, help_text="Those in which some row has an image."
    )
    row_count = models.PositiveIntegerField()
    discovered = models.BooleanField(
        default=False, help_text="True if a provider gave these tasks to a run, false if it was uploaded."
    )
    origin = SafeTextField(blank=True, help_text="Where its rows came from, if not from an upload.")
    held_out = models.ForeignKey(
        "self",
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="What was split off from it.",
    )
    digest = models.CharField(
        max_length=64,
        blank=True,
        default="",
        help_text="A hash of its upload, by which the same one is known again.",
    )

    reused = False
    """Set on what an upload gets in place of a new dataset."""


class DatasetImage(ImageUse):
    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="images")


class Task(models.Model):
    """One row of a dataset."""

    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="tasks", db_index=False)
    index = models.PositiveIntegerField()
    data = ExactJSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["dataset", "index"], name="one_task_per_index")]

    def __str__(self) -> str:
        return f"Task {self.index}"


class Environment(Labelled, ProjectRecord):
    """A name for a line of revisions."""

    # Null only inside the transaction that makes the first revision.
    current = models.OneToOneField("Revision", models.SET_NULL, null=True, related_name="+", editable=False)

    @property
    def revision(self) -> "Revision":
        """The newest revision. Select `current` with the environment to have it without a query."""
        if self.current is None:
            raise Revision.DoesNotExist(f"Environment {self.pk} has no revision.")
        return self.current

    @property
    def secret_names(self) -> list[str]:
        return sorted(secret.name for secret in self.secrets.all())

    def secret_values(self) -> dict[str, str]:
        return {secret.name: secret.value() for secret in self.secrets.all()}


class Secret(models.Model):
    """It belongs to no revision, so that a new value also reaches a paused run."""

    environment = models.ForeignKey(Environment, models.CASCADE, related_name="secrets", db_index=False)
    name = models.CharField(max_length=100)
    sealed = models.TextField(editable=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["environment", "name"], name="one_secret_per_name")]

    def __str__(self) -> str:
        return self.name

    def value(self) -> str:
        return decrypt(self.sealed, f"Secret {self.name} of environment '{self.environment.name}'")


class Revision(models.Model):
    """An environment as it was at one time. It never changes, and a run pins one."""

    environment = models.ForeignKey(Environment, models.CASCADE, related_name="revisions", db_index=False)
    number = models.PositiveIntegerField()
    dataset = models.ForeignKey(
        Dataset,
        models.PROTECT,
        null=True,
        blank=True,
        related_name="revisions",
        help_text="Null where the provider has tasks of its own.",
    )
    eval_dataset = models.ForeignKey(
        Dataset, models.PROTECT, null=True, blank=True, related_name="eval_revisions"
    )
    spec = ExactJSONField(help_text="The prompt, provider and rewards, with every default filled in.")
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["environment", "number"], name="one_revision_per_number")
        ]

    def __str__(self) -> str:
        return f"{self.environment.name}, revision {self.number}"


class FileArchive(models.Model):
    """Folders and files that revisions name by their hash. It never changes."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="file_archives", db_index=False)
    digest = models.CharField(max_length=64, help_text="A hash of the files' names and contents.")
    files = ExactJSONField(help_text="Each one's name and size.")
    size = models.PositiveBigIntegerField(help_text="Of the zip archive, in bytes.")
    created_by = models.ForeignKey(User, models.SET_NULL, null=True, blank=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "digest"], name="one_archive_per_digest")]

    def __str__(self) -> str:
        return f"Files {self.digest[:12]}"


class ArchivePart(models.Model):
    """A stretch of an archive's bytes, so that neither side of a query holds all of them."""

    archive = models.ForeignKey(FileArchive, models.CASCADE, related_name="parts", db_index=False)
    index = models.PositiveIntegerField()
    content = models.BinaryField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["archive", "index"], name="one_part_per_index")]

    def __str__(self) -> str:
        return f"Part {self.index} of file archive {self.archive_id}"


class ConnectionTest(ProjectRecord, ShortJob):
    """Opens an environment without a model. It has its own copy of the settings, which may be unsaved."""

    environment = models.ForeignKey(Environment, models.CASCADE, null=True, blank=True, related_name="+")
    dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, blank=True, related_name="+")
    eval_dataset = models.ForeignKey(Dataset, models.PROTECT, null=True, blank=True, related_name="+")
    spec = ExactJSONField()
    sealed_secrets = ExactJSONField(default=dict, editable=False, help_text="Erased when the test ends.")
    notices = ExactJSONField(default=list, help_text="What a run's page would show.")
    result = ExactJSONField(default=dict, help_text="What it found, once it has succeeded.")

    kept_in = "connection-tests"
    record_kept = timedelta(days=1)

    def secrets(self) -> list[dict[str, str]]:
        return [{name: decrypt(sealed, f"Secret {name}") for name, sealed in self.sealed_secrets.items()}]

    def tidy_up(self) -> None:
        if self.has_ended:
            self.sealed_secrets = {}
            self.save(update_fields=["sealed_secrets"])


class Fingerprints(models.Model):
    """A hash of some columns of each row of a dataset. It can be made again from the rows."""

    dataset = models.ForeignKey(Dataset, models.CASCADE, related_name="fingerprints", db_index=False)
    key = models.CharField(max_length=64, help_text="A digest of the columns' names.")
    columns = ExactJSONField()
    values = models.BinaryField(help_text="Eight bytes for each row.")

    class Meta:
        verbose_name_plural = "fingerprints"
        constraints = [models.UniqueConstraint(fields=["dataset", "key"], name="one_fingerprint_per_columns")]

    def __str__(self) -> str:
        return f"Fingerprints of dataset {self.dataset_id}"


class HubImport(ProjectRecord, ShortJob):
    """Makes a dataset of one split of a dataset on the Hugging Face hub."""

    repository = models.CharField(max_length=200)
    config = models.CharField(max_length=200, blank=True)
    split = models.CharField(max_length=200, blank=True)
    revision = models.CharField(max_length=200, blank=True)
    max_rows = models.PositiveIntegerField(null=True, blank=True)
    commit = models.CharField(max_length=64, blank=True, help_text="The commit that was read.")
    dataset = models.ForeignKey(
        Dataset,
        models.SET_NULL,
        null=True,
        blank=True,
        related_name="+",
        help_text="Null until it is stored.",
    )

    kept_in = "hub-imports"
    deadline_seconds = 900
    logs_kept = LOGS_KEPT


class PromptPreview(ProjectRecord, ShortJob):
    """Renders an environment's prompts through a model's chat template, and counts their tokens."""

    revision = models.ForeignKey(Revision, models.CASCADE, related_name="previews")
    model = models.CharField(max_length=500)
    chat_template = models.TextField(blank=True, default="", help_text="Empty for the model's own.")
    chat_template_kwargs = ExactJSONField(
        default=dict, blank=True, help_text="Variables for the chat template."
    )
    processor_kwargs = ExactJSONField(default=dict, blank=True, help_text="Settings of the image processor.")
    tool_call_format = models.CharField(max_length=20, default="auto", help_text="As a run's setting.")
    max_tokens = models.PositiveIntegerField(help_text="The room that a reply needs.")
    context_length = models.PositiveIntegerField(null=True, blank=True, help_text="Null for the model's own.")
    result = ExactJSONField(default=dict, help_text="What it found, once it has succeeded.")

    kept_in = "prompt-previews"
    logs_kept = LOGS_KEPT

    def secrets(self) -> list[dict[str, str]]:
        return [self.revision.environment.secret_values()]
