"""How numbers, settings and help read on every page. `static/js/format.js` does the same for live values."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from django import template
from django.utils import timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from django.utils.timesince import timesince

from webapp.fields import storable
from webapp.pages.schema_forms.texts import text_of

register = template.Library()
MISSING = "\N{EN DASH}"
TREND_WIDTH, TREND_HEIGHT = 80, 22


@register.filter
def number(value: Any) -> str:
    if not isinstance(value, int | float):
        return MISSING
    if isinstance(value, int) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3f}" if value == 0 or 0.001 <= abs(value) < 1000 else f"{value:.2e}"


@register.filter
def signed(value: Any) -> str:
    return f"+{number(value)}" if isinstance(value, int | float) and value > 0 else number(value)


@register.filter
def share(value: Any) -> str:
    return f"{value:.1%}" if isinstance(value, int | float) else MISSING


@register.filter
def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 / 10 else f"{max(1, size // 2**20)} MiB"


@register.filter
def duration(seconds: Any) -> str:
    if not isinstance(seconds, int | float):
        return MISSING
    if seconds < 60:
        return f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


@register.filter
def ago(moment: datetime) -> SafeString:
    is_recent = (timezone.now() - moment).total_seconds() < 60
    text = "just now" if is_recent else f"{timesince(moment, depth=1)} ago"
    exact = f"{moment:%Y-%m-%d %H:%M} UTC"
    return format_html('<time datetime="{}" title="{}">{}</time>', moment.isoformat(), exact, text)


@register.filter
def with_code(text: str) -> SafeString:
    """A docstring, with what it has in backticks as code. A fence that it quotes from a model stays text."""
    return mark_safe(re.sub(r"(?<!`)`([^`]+)`", r"<code>\1</code>", escape(text)))


@register.filter
def model_name(model: str) -> str:
    """A fork's model is the folder of a checkpoint, whose path says little."""
    match = re.search(r"/runs/(\d+)/checkpoints/attempt-\d+-step-(\d+)/?$", model)
    return f"Step {match[2]} of run {match[1]}" if match else model


@register.filter
def first_line(text: str) -> str:
    """Of a job's error, this is the cause."""
    return text.strip().partition("\n")[0]


@register.filter
def other_lines(text: str) -> str:
    return text.strip().partition("\n")[2].strip("\n")


@register.filter
def pairs(mapping: Any) -> list[tuple[str, Any]]:
    """In a template, `mapping.items` would find a user's key named `items` first."""
    return list(mapping.items()) if isinstance(mapping, dict) else []


@register.filter
def by_number(mapping: Any) -> list[tuple[str, Any]]:
    return sorted(pairs(mapping), key=lambda pair: int(pair[0]))


@register.filter
def setting_rows(settings: dict[str, Any], skipped: str = "") -> list[tuple[str, str]]:
    """Nested settings by dotted name, less the top-level keys listed in `skipped`."""
    return list(_rows({key: value for key, value in settings.items() if key not in skipped.split()}, ""))


@register.filter
def leaf_rows(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """As `setting_rows`, and a list of sections is taken apart too, so that a reward's code reads as code."""
    return setting_rows(
        {
            name: dict(enumerate(value)) if isinstance(value, list) and dict in map(type, value) else value
            for name, value in settings.items()
        }
    )


@register.filter
def short(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [row for row in rows if not _is_long(row[1])]


@register.filter
def long(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those that need a block of their own, such as a file or a program's output."""
    return [row for row in rows if _is_long(row[1])]


def _is_long(text: str) -> bool:
    return "\n" in text or len(text) > 80


def _rows(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _rows(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", MISSING if value in (None, [], {}, "") else text_of(value, key)


@register.filter
def percent_done(run: Any) -> int:
    """For a run from `listed_runs`: whichever of its limits is nearer."""
    if run.status == "succeeded":
        return 100
    by_steps = run.step / run.total_steps if run.total_steps else 0
    minutes = run.config.get("max_minutes")
    by_clock = (run.train_seconds or 0) / (60 * minutes) if minutes else 0
    return round(100 * min(1, max(by_steps, by_clock)))


@register.filter
def mix_query(run: Any) -> str:
    """Fills the launch form with a run's environments."""
    first, *others = (each.revision.environment_id for each in run.environments.all())
    return urlencode(
        {"environment": first, **{f"others.{at}.environment": pk for at, pk in enumerate(others)}}
    )


@register.filter
def trend(latest_first: list[float | None]) -> str:
    """The points of an SVG polyline."""
    values = [value for value in latest_first[::-1] if value is not None]
    if len(values) < 2:
        return ""
    low, span = min(values), max(values) - min(values)
    heights = [(value - low) / span if span else 0.5 for value in values]
    step = TREND_WIDTH / (len(values) - 1)
    return " ".join(f"{at * step:.1f},{(1 - height) * TREND_HEIGHT:.1f}" for at, height in enumerate(heights))


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return storable(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))
