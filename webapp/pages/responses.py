"""What every page's view needs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.contrib import messages
from django.core.paginator import Page, Paginator
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string

from rollouts.errors import InvalidInput
from webapp.errors import Conflict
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


@contextmanager
def problems_to(show: Callable[[Mapping[str, str]], None]) -> Iterator[None]:
    """Bad input ends the block, and the view goes on to show its form again."""
    try:
        yield
    except InvalidInput as error:
        show(error.problems)


@contextmanager
def outcome_as_message(request: HttpRequest, success: str = "") -> Iterator[None]:
    """A refusal ends the block, and is shown on the next page."""
    try:
        yield
    except InvalidInput as error:
        messages.error(request, " ".join(error.problems.values()))
    except Conflict as error:
        messages.error(request, str(error))
    else:
        if success:
            messages.success(request, success)
