"""What every page's view needs."""

from typing import Any

from django.core.paginator import Page, Paginator
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string

from webapp.fields import storable


def render_page(
    request: HttpRequest, template: str, context: dict[str, Any], *, status: int = 200
) -> HttpResponse:
    """Stored rows and messages may hold NUL or lone surrogates, which a response cannot carry."""
    return HttpResponse(storable(render_to_string(template, context, request)), status=status)


def paged(request: HttpRequest, items: Any, per_page: int = 25) -> Page[Any]:
    return Paginator(items, per_page).get_page(request.GET.get("page"))


def whole_number(text: str | None) -> int | None:
    """An id or a step from a query or a form. None for anything else."""
    return int(text) if text and text.isdecimal() and len(text) <= 18 else None
