from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.text import Truncator

from webapp.environments import models
from webapp.images.templatetags.images import beside_images, thumbnails
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(models.Dataset)
class DatasetAdmin(EvidenceAdmin):
    editable = ("name",)
    page = "pages:dataset"
    list_display = ["name", "row_count", "discovered", "project", "created_by", "created_at"]
    list_filter = ["project", "created_at"]
    search_fields = ["name"]


@admin.register(models.Task)
class TaskAdmin(EvidenceAdmin):
    list_display = ["__str__", "dataset", "row", "images"]
    list_filter = ["dataset"]
    search_fields = ["dataset__name", "data"]

    def row(self, task: models.Task) -> str:
        return Truncator(beside_images(task.data)[:400]).chars(160)

    def images(self, task: models.Task) -> str:
        return thumbnails(task.data)

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*super().get_readonly_fields(request, obj), *["images"] * bool(obj and thumbnails(obj.data))]


@admin.register(models.Environment)
class EnvironmentAdmin(EvidenceAdmin):
    editable = ("name",)
    page = "pages:environment"
    list_display = ["name", "current__number", "project", "created_by", "created_at"]
    list_filter = ["project", "created_at"]
    search_fields = ["name"]


@admin.register(models.Revision)
class RevisionAdmin(EvidenceAdmin):
    list_display = ["__str__", "dataset", "eval_dataset", "created_by", "created_at"]
    list_select_related = ["environment", "dataset", "eval_dataset", "created_by"]
    list_filter = ["environment", "created_at"]
    search_fields = ["environment__name", "spec"]


@admin.register(models.FileArchive)
class FileArchiveAdmin(EvidenceAdmin):
    list_display = ["__str__", "size", "project", "created_by", "created_at"]
    list_filter = ["project", "created_at"]
    search_fields = ["digest", "files"]


@admin.register(models.ArchivePart)
class ArchivePartAdmin(EvidenceAdmin):
    hidden = ("content",)
    list_display = ["__str__", "archive"]
    search_fields = ["archive__digest"]


@admin.register(models.Secret)
class SecretAdmin(EvidenceAdmin):
    hidden = ("sealed",)
    list_display = ["name", "environment"]
    search_fields = ["name", "environment__name"]


@admin.register(models.ConnectionTest)
class ConnectionTestAdmin(EvidenceAdmin):
    editable, hidden = ("name",), ("sealed_secrets",)
    list_display = ["name", "status", "created_by", "created_at"]
    list_filter = ["status"]
    search_fields = ["name", "error"]


@admin.register(models.Fingerprints)
class FingerprintsAdmin(EvidenceAdmin):
    hidden = ("values",)
    list_display = ["__str__", "dataset"]
    search_fields = ["dataset__name"]


@admin.register(models.HubImport)
class HubImportAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "repository", "status", "dataset", "created_by", "created_at"]
    list_filter = ["status"]
    search_fields = ["name", "repository", "error"]


@admin.register(models.PromptPreview)
class PromptPreviewAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "model", "status", "created_by", "created_at"]
    list_filter = ["status"]
    search_fields = ["name", "model", "error"]
