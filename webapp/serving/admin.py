from django.contrib import admin

from webapp.projects.admin_base import EvidenceAdmin
from webapp.serving.models import Endpoint


@admin.register(Endpoint)
class EndpointAdmin(EvidenceAdmin):
    list_display = ["__str__", "checkpoint__run", "checkpoint", "status", "worker", "created_at"]
    list_select_related = ["checkpoint__run"]
    list_filter = ["status"]
    search_fields = ["checkpoint__run__name", "error"]
