from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import UserAdmin
from django.http import HttpRequest

from webapp.accounts.models import ApiToken, FailedSignIn, Project, SignInLink, User

admin.site.site_header = admin.site.site_title = "Coppice admin"
admin.site.index_title = "Records"
admin.site.register(User, UserAdmin)


@admin.register(Project)
class ProjectAdmin(admin.ModelAdmin[Project]):
    list_display = ["name", "created_at"]
    list_filter = ["created_at"]
    search_fields = ["name"]


class SecretAdmin(admin.ModelAdmin[Any]):
    """Secrets can be revoked here. Only the services make them, since they are shown just once."""

    list_select_related = ["user"]
    search_fields = ["user__username"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


@admin.register(ApiToken)
class ApiTokenAdmin(SecretAdmin):
    list_display = ["name", "user", "created_at", "expires_at", "last_used_at"]
    list_filter = ["created_at", "expires_at"]
    search_fields = ["name", "user__username"]


@admin.register(FailedSignIn)
class FailedSignInAdmin(SecretAdmin):
    """Deleting these lets their address try again at once."""

    list_display = ["address", "created_at"]
    list_select_related = []
    search_fields = ["address"]


admin.site.register(
    SignInLink, SecretAdmin, list_display=["id", "user", "expires_at"], list_filter=["expires_at"]
)
