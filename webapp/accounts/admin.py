from typing import Any

from django.contrib import admin
from django.contrib.auth.admin import GroupAdmin, UserAdmin
from django.contrib.auth.models import Group
from django.http import HttpRequest

from webapp.accounts.authentication import user_of
from webapp.accounts.models import ApiToken, FailedSignIn, Project, SignInLink, User
from webapp.projects import users
from webapp.projects.admin_base import CarefulEdits
from webapp.projects.services import DEFAULT_NAME, check_may_rename, default_project

admin.site.site_header = admin.site.site_title = "Coppice admin"
admin.site.index_title = "Records"
admin.site.unregister(Group)


@admin.register(Group)
class CarefulGroupAdmin(CarefulEdits, GroupAdmin):
    pass


@admin.register(User)
class CarefulUserAdmin(CarefulEdits, UserAdmin):
    list_display = ["username", "email", "is_active", "is_superuser", "is_staff"]
    readonly_fields = ["last_login", "date_joined"]

    def check_edit(self, request: HttpRequest, form: Any) -> None:
        if not all(form.cleaned_data.get(name) for name in ("is_active", "is_staff", "is_superuser")):
            users.keep_an_administrator(form.instance)
        if not form.cleaned_data.get("is_active"):
            users.check_may_deactivate(form.instance, by=user_of(request))

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        if change and "is_active" in form.changed_data:
            if obj.is_active:
                users.reactivate_user(obj)
            else:
                users.deactivate_user(obj, by=user_of(request))
        super().save_model(request, obj, form, change)
        if change and "is_superuser" in form.changed_data and not obj.is_superuser:
            users.access_reduced.send(User, user=obj)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """Deactivating comes first, since that stops their webhooks and keeps an administrator."""
        return super().has_delete_permission(request, obj) and not (obj and obj.is_active)


@admin.register(Project)
class ProjectAdmin(CarefulEdits):
    list_display = ["name", "created_at"]
    list_filter = ["created_at"]
    search_fields = ["name"]

    def check_edit(self, request: HttpRequest, form: Any) -> None:
        if "name" in form.changed_data:
            check_may_rename(form.instance.name)
            default_project()  # So that nobody comes to own it by taking its name.

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_delete_permission(request, obj) and not (obj and obj.name == DEFAULT_NAME)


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
