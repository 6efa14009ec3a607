from django.contrib import admin

from webapp.launching.models import ModelInspection, Preflight, PreflightEnvironment, Sweep, SweepMember
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(Preflight)
class PreflightAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "status", "worker", "created_at"]
    list_filter = ["status"]
    search_fields = ["name"]


@admin.register(PreflightEnvironment)
class PreflightEnvironmentAdmin(EvidenceAdmin):
    list_display = ["id", "preflight", "revision", "weight"]
    list_select_related = ["preflight", "revision__environment"]


@admin.register(ModelInspection)
class ModelInspectionAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "model", "status", "created_by", "created_at"]
    list_filter = ["status"]
    search_fields = ["model", "error"]


@admin.register(Sweep)
class SweepAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["name", "created_by", "created_at"]
    search_fields = ["name"]


@admin.register(SweepMember)
class SweepMemberAdmin(EvidenceAdmin):
    list_display = ["id", "sweep", "run", "variant"]
    list_select_related = ["sweep", "run"]
