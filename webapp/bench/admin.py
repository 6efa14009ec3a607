from django.contrib import admin

from webapp.bench.models import Fork, Rescore, RescoredGroup, Trial
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(Trial)
class TrialAdmin(EvidenceAdmin):
    list_display = ["id", "environment", "status", "created_by", "created_at"]
    list_filter = ["status"]
    search_fields = ["environment__name"]


@admin.register(Rescore)
class RescoreAdmin(EvidenceAdmin):
    list_display = ["id", "run", "revision", "status", "groups_done", "groups_total", "created_at"]
    list_select_related = ["run", "revision__environment"]
    list_filter = ["status"]
    search_fields = ["run__name"]


@admin.register(RescoredGroup)
class RescoredGroupAdmin(EvidenceAdmin):
    list_display = ["id", "rescore", "group", "step", "held_out", "change"]
    list_filter = ["change", "held_out"]


admin.site.register(
    Fork, EvidenceAdmin, list_display=["id", "run", "checkpoint"], search_fields=["run__name"]
)
