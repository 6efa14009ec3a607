"""What the apps' admin classes share."""

from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.contrib.admin.utils import get_fields_from_path
from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import Field, Model, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html

from rollouts.errors import InvalidInput
from webapp.errors import Conflict
from webapp.fields import ArrayBytesField
from webapp.pages.display import as_text
from webapp.pages.edits import changed_since, version_of
from webapp.pages.responses import whole_number
from webapp.projects import audit
from webapp.projects.scope import usable, visible

PREFORMATTED = ("JSONField", "TextField")
PAGES_AHEAD = 10
MAX_CHOICES = 100


class NearPaginator(Paginator[Any]):
    """Counts only some pages past the one that is shown."""

    def __init__(self, rows: QuerySet[Any], per_page: int, page: int) -> None:
        super().__init__(rows, per_page)
        self._rows, self._limit = rows, (min(page, 10**9) + PAGES_AHEAD) * per_page

    @cached_property
    def count(self) -> int:
        return self._rows.values("pk")[: self._limit].count()

    @property
    def has_more(self) -> bool:
        return self.count == self._limit


class VisibleChoices(admin.RelatedFieldListFilter):
    """The newest, and the one that the address names."""

    def field_choices(self, field: Any, request: HttpRequest, model_admin: Any) -> Any:
        rows = visible(field.related_model._default_manager.all())
        newest = list(rows.order_by("-pk").values_list("pk", flat=True)[:MAX_CHOICES])
        chosen = rows.filter(pk__in=[whole_number(each) for each in self.lookup_val or ()])
        listed = [*newest, *chosen.values_list("pk", flat=True)]
        choices = field.get_choices(include_blank=False, limit_choices_to={"pk__in": listed})
        return sorted(choices, reverse=True)


class CarefulEdits(admin.ModelAdmin[Any]):
    """Refuses a form that was opened before the newest save, and says in the history what an edit changed."""

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("change"):  # In the address, since the admin draws only a model's own fields.
            version = request.GET.get("version") if request.method == "POST" else None
            version = version or version_of(_values(context["adminform"].form))
            kwargs["form_url"] = f"?{urlencode({'version': version})}"
        return super().render_change_form(request, context, *args, **kwargs)

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **kwargs: Any) -> Any:
        base: Any = super().get_form(request, obj, change=change, **kwargs)
        check = self.check_edit

        class Checked(base):
            def clean(self) -> Any:
                if changed := changed_since(request.GET.get("version", ""), _values(self)):
                    raise ValidationError(
                        f"Nothing was saved, because somebody changed this meanwhile: {', '.join(changed)}. "
                        "Open it again in another tab, and make your change there."
                    )
                try:
                    check(request, self)
                except InvalidInput as error:
                    raise ValidationError(dict(error.problems)) from None
                except Conflict as error:
                    raise ValidationError(str(error)) from None
                return super().clean()

        return Checked if obj else base

    def check_edit(self, request: HttpRequest, form: Any) -> None:
        """May raise what a service does. The form's instance does not have the new values yet."""

    def construct_change_message(
        self, request: HttpRequest, form: Any, formsets: Any, add: bool = False
    ) -> Any:
        if add or not hasattr(form, "instance"):  # The form that sets a password has none.
            return super().construct_change_message(request, form, formsets, add)
        after = {name: _plain(form.cleaned_data[name]) for name in form.changed_data}
        return audit.changes(_values(form), after, hidden=["notes"]) or "Nothing."


def _values(form: Any) -> dict[str, Any]:
    return {name: _plain(form.initial.get(name)) for name in form.fields if name != "password"}


def _plain(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, list | QuerySet) else value


class EvidenceAdmin(CarefulEdits):
    """Shows every field but the `hidden`, and changes none: only the services and the workers write these records."""

    editable: tuple[str, ...] = ()
    """The exceptions, such as a name."""
    hidden: tuple[str, ...] = ()
    page = ""
    """The name of the route that shows one of its records on the site."""
    is_scoped_by_project = True
    """Without this, only administrators are let in."""
    show_full_result_count = False  # These tables grow to millions of rows.
    show_facets = admin.ShowFacets.NEVER
    list_per_page = 50
    ordering = ["-id"]

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        shown = []
        for field in model._meta.concrete_fields:
            if field.name in self.hidden:
                continue
            if isinstance(field, ArrayBytesField) or field.get_internal_type() in PREFORMATTED:
                self._add_viewer(field)
                shown.append(f"shown_{field.name}")
            elif field.name not in self.editable:
                shown.append(field.name)
        # The conversation is what people come for.
        self._shown = sorted(shown, key=lambda name: name != "shown_messages")

    def _add_viewer(self, field: Field[Any, Any]) -> None:
        if not hasattr(self, name := f"shown_{field.name}"):  # A subclass may show a field in its own way.
            setattr(self, name, _viewer(field))

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return visible(super().get_queryset(request)).defer(*self.hidden)

    def get_list_select_related(self, request: HttpRequest) -> Any:
        """Unless it is set: the relations that the list shows. Django's own default skips those that may be null."""
        if self.list_select_related is not False:
            return self.list_select_related
        relations = {field.name for field in self.opts.concrete_fields if field.is_relation}
        return list(relations & {str(column).partition("__")[0] for column in self.list_display})

    def get_view_on_site_url(self, obj: Any = None) -> str | None:
        return reverse(self.page, args=[obj.pk]) if obj and self.page else super().get_view_on_site_url(obj)

    def get_list_filter(self, request: HttpRequest) -> Any:
        return [
            (each, VisibleChoices)
            if isinstance(each, str) and get_fields_from_path(self.model, each)[-1].is_relation
            else each
            for each in self.list_filter
        ]

    def get_paginator(self, request: HttpRequest, queryset: Any, per_page: int, *_: Any, **__: Any) -> Any:
        return NearPaginator(queryset, per_page, whole_number(request.GET.get("p")) or 1)

    def get_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return [*self.editable, *self.get_readonly_fields(request, obj)]

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        return self._shown

    def lookup_allowed(self, lookup: str, value: str, request: Any = None) -> bool:
        if lookup.partition("__")[0] in self.hidden:
            return False
        return "\0" not in value and super().lookup_allowed(lookup, value, request)  # Postgres refuses NUL.

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        if not (self.editable and super().has_change_permission(request, obj)):
            return False
        return obj is None or usable(self.model._default_manager.filter(pk=obj.pk)).exists()

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: Model, form: Any, change: bool) -> None:
        obj.save(update_fields=self.editable)  # A whole save would undo what a worker wrote meanwhile.


def _viewer(field: Field[Any, Any]) -> Callable[[Model], str]:
    @admin.display(description=field.verbose_name)
    def view(record: Model) -> str:
        value = getattr(record, field.name)
        if isinstance(field, ArrayBytesField):
            value = " ".join(f"{each:.4f}" if isinstance(each, float) else str(each) for each in value)
        return format_html('<pre class="evidence">{}</pre>', text) if (text := as_text(value)) else "-"

    return view
