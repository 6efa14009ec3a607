from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from webapp.projects.admin_base import EvidenceAdmin
from webapp.workers.models import Home, Worker


@admin.register(Worker)
class WorkerAdmin(EvidenceAdmin):
    list_display = ["name", "host", "cpu_slots", "has_vllm", "accepting", "seen_at"]
    search_fields = ["name", "host"]

    is_scoped_by_project = False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """So that runs stop waiting for one that is gone for good. A live one reports itself again."""
        return admin.ModelAdmin.has_delete_permission(self, request, obj)


admin.site.register(Home, EvidenceAdmin)
