from django.contrib import admin

from webapp.automation.models import Bookmark, Delivery, LaunchKey, Webhook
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


@admin.register(LaunchKey)
class LaunchKeyAdmin(EvidenceAdmin):
    list_display = ["key", "user", "run", "created_at"]
    search_fields = ["key", "run__name"]


admin.site.register(Bookmark, EvidenceAdmin, list_display=["run", "seq"], search_fields=["run__name"])
