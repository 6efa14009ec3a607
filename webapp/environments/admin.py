from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.text import Truncator

from webapp.environments.models import (
    ConnectionTest,
    Dataset,
    Environment,
    Fingerprints,
    HubImport,
    PromptPreview,
    Revision,
    Secret,
    Task,
)
from webapp.pages.display import as_text
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(Dataset)
class DatasetAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "row_count", "discovered", "project", "created_by", "created_at"]
    list_select_related = ["project", "created_by"]
    list_filter = ["project", "created_at"]
    search_fields = ["name"]

    def view_on_site(self, dataset: Dataset) -> str:
        return reverse("pages:dataset", args=[dataset.pk])


@admin.register(Task)
class TaskAdmin(EvidenceAdmin):
    list_display = ["__str__", "dataset", "row"]
    list_select_related = ["dataset"]
    list_filter = ["dataset"]
    search_fields = ["dataset__name", "data"]

    def row(self, task: Task) -> str:
        return Truncator(as_text(task.data)[:400]).chars(160)


@admin.register(Environment)
class EnvironmentAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "current__number", "project", "created_by", "created_at"]
    list_select_related = ["current", "project", "created_by"]
    list_filter = ["project", "created_at"]
    search_fields = ["name"]

    def view_on_site(self, environment: Environment) -> str:
        return reverse("pages:environment", args=[environment.pk])


@admin.register(Revision)
class RevisionAdmin(EvidenceAdmin):
    list_display = ["__str__", "dataset", "eval_dataset", "created_by", "created_at"]
    list_select_related = ["environment", "dataset", "eval_dataset", "created_by"]
    list_filter = ["environment", "created_at"]
    search_fields = ["environment__name", "spec"]


@admin.register(Secret)
class SecretAdmin(EvidenceAdmin):
    hidden = ("sealed",)
    list_display = ["name", "environment"]
    list_select_related = ["environment"]
    search_fields = ["name", "environment__name"]


@admin.register(ConnectionTest)
class ConnectionTestAdmin(EvidenceAdmin):
    editable, hidden = ("name",), ("sealed_secrets",)
    list_display = ["name", "status", "created_by", "created_at"]
    list_select_related = ["created_by"]
    list_filter = ["status"]
    search_fields = ["name", "error"]


@admin.register(Fingerprints)
class FingerprintsAdmin(EvidenceAdmin):
    hidden = ("values",)
    list_display = ["__str__", "dataset"]
    list_select_related = ["dataset"]
    search_fields = ["dataset__name"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Fingerprints]:
        return super().get_queryset(request).defer("values")


@admin.register(HubImport)
class HubImportAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "repository", "status", "dataset", "created_by", "created_at"]
    list_select_related = ["dataset", "created_by"]
    list_filter = ["status"]
    search_fields = ["name", "repository", "error"]


@admin.register(PromptPreview)
class PromptPreviewAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "model", "status", "created_by", "created_at"]
    list_select_related = ["created_by"]
    list_filter = ["status"]
    search_fields = ["name", "model", "error"]
