from django.contrib import admin

from webapp.curation.models import DemonstratedTask, DemonstrationJob
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(DemonstrationJob)
class DemonstrationJobAdmin(EvidenceAdmin):
    editable = ("name",)
    list_display = ["id", "name", "status", "tasks_done", "kept", "created_at"]
    list_filter = ["status"]
    search_fields = ["name"]


admin.site.register(
    DemonstratedTask, EvidenceAdmin, list_display=["id", "job", "task"], search_fields=["job__name"]
)
