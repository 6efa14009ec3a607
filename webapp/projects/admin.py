from django.contrib import admin

from webapp.projects.admin_base import EvidenceAdmin
from webapp.projects.models import AuditEntry, Membership


@admin.register(Membership)
class MembershipAdmin(EvidenceAdmin):
    """They are changed on their project's page, which keeps an owner."""

    list_display = ["user", "project", "role", "created_at"]
    list_filter = ["role", "project"]
    search_fields = ["user__username", "project__name"]


@admin.register(AuditEntry)
class AuditEntryAdmin(EvidenceAdmin):
    list_display = ["created_at", "username", "action", "record_type", "record_name", "project", "via"]
    list_filter = ["via", "project"]
    search_fields = ["username", "action", "record_name"]
