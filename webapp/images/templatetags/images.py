from collections.abc import Iterable
from typing import Any

from django import template
from django.urls import reverse
from django.utils.html import format_html, format_html_join

from rollouts.images.recognising import is_reference
from rollouts.images.references import hashes_in, replaced
from webapp.pages.display import as_text

register = template.Library()
MAX_SHOWN = 24


@register.filter
def thumbnail(sha256: str) -> str:
    """It opens the image itself."""
    return format_html(
        '<a class="thumbnail" href="{}"><img src="{}" alt="Image {}" loading="lazy"></a>',
        reverse("pages:image", args=[sha256]),
        reverse("pages:thumbnail", args=[sha256]),
        sha256[:12],
    )


@register.filter
def gallery(hashes: Iterable[str] | None) -> str:
    if not (listed := list(hashes or ())):
        return ""
    shown = format_html_join("", "{}", ([thumbnail(each)] for each in listed[:MAX_SHOWN]))
    more = f"and {len(listed) - MAX_SHOWN:,} more" if len(listed) > MAX_SHOWN else ""
    return format_html('<span class="thumbnails">{}{}</span>', shown, more)


@register.filter
def thumbnails(value: Any) -> str:
    """Of the images anywhere in a JSON value."""
    return gallery(hashes_in(value))


@register.filter
def beside_images(value: Any) -> str:
    """What a JSON value holds that its thumbnails do not show."""
    if is_reference(value) or (isinstance(value, list) and value and all(map(is_reference, value))):
        return ""
    return as_text(images_named(value))


@register.filter
def images_named(value: Any) -> Any:
    return replaced(value, lambda each: f"[image {each['sha256'][:12]}]")
