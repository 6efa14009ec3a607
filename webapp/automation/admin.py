from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from webapp.automation.models import Bookmark, Delivery, LaunchKey, Webhook
from webapp.automation.webhooks.services import readable
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(Webhook)
class WebhookAdmin(EvidenceAdmin):
    hidden = ("sealed_secret",)
    list_display = ["name", "url", "project", "enabled_at", "created_at"]
    search_fields = ["name", "url"]


@admin.register(Delivery)
class DeliveryAdmin(EvidenceAdmin):
    list_display = ["message_id", "webhook", "type", "summary", "status", "created_at"]
    list_filter = ["status", "type"]
    search_fields = ["message_id", "summary"]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Delivery]:
        return readable(super().get_queryset(request))


@admin.register(LaunchKey)
class LaunchKeyAdmin(EvidenceAdmin):
    list_display = ["key", "user", "run", "created_at"]
    search_fields = ["key", "run__name"]


admin.site.register(Bookmark, EvidenceAdmin, list_display=["run", "seq"], search_fields=["run__name"])
