"""Writes the reference pages from the schemas: `make docs`. A test fails if they are out of date."""

import json
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from rollouts.environment import EnvironmentSpec
from rollouts.schema import Settings, settings_within
from trainer.config import RunConfig
from trainer.metrics.names import STEP_METRICS

FOLDER = Path(__file__).parent
GENERATED = "<!-- Written by `make docs`. Edit the source, not this page. -->"
SETTINGS_HEAD = """# Settings

Look up any setting of a run (`config` in a run file) or of an environment here. For advice, see
[Choose settings](choosing-settings.md); for the terms, the [glossary](glossary.md).

Unknown settings are refused, and so are settings that contradict each other.
A run that only evaluates takes the settings from `model` to `stall_minutes`, `engine`, and `eval` (without `every`)."""
METRICS_HEAD = """# Metrics

Look up what a chart means here. Each step reports these metrics, on its run's page and at `/api/v1/runs/ID/metrics/`.
A value is null if the step has nothing to measure. Entropy, the logprob gap and token counts cover only the rollouts
that the learner computed, so they leave out zero-variance (*flat*) groups.
[How training works](training.md#flops-and-time) says how FLOPs and phases are counted."""


def pages() -> dict[Path, str]:
    settings = [SETTINGS_HEAD, *_sections("Run", RunConfig, 2), *_sections("Environment", EnvironmentSpec, 2)]
    rows = (
        f"| `{name}` | {metric.title} | {metric.meaning}{' One number for each name.' * metric.series} |"
        for name, metric in STEP_METRICS.items()
    )
    metrics = [METRICS_HEAD, "\n".join(["| Metric | Chart | Meaning |", "|---|---|---|", *rows])]
    parts = {"settings.md": settings, "metrics.md": metrics}
    return {FOLDER / name: "\n\n".join([GENERATED, *sections]) + "\n" for name, sections in parts.items()}


def _sections(
    title: str, schema: type[Settings], level: int, shown: frozenset[str] = frozenset()
) -> Iterator[str]:
    yield f"{'#' * level} {title}"
    yield cleandoc(schema.__doc__ or "")
    nested = {name: list(settings_within(field.annotation)) for name, field in schema.model_fields.items()}
    rows = [
        _row(name, field)
        for name, field in schema.model_fields.items()
        if not nested[name] and name not in shown
    ]
    yield _table(rows)
    for name, members in nested.items():
        if len(members) == 1:
            yield from _sections(f"`{name}`", members[0], level + 1)
        elif members:
            yield from _union(name, members, level + 1)


def _union(name: str, members: list[type[Settings]], level: int) -> Iterator[str]:
    tag = "kind" if "kind" in members[0].model_fields else "name"
    first = {key: _row(key, field) for key, field in members[0].model_fields.items()}
    common = [
        key
        for key, row in first.items()
        if all(key in each.model_fields and _row(key, each.model_fields[key]) == row for each in members)
    ]
    yield f"{'#' * level} `{name}`"
    yield f"`{tag}` chooses among the following.{' All of them take:' * bool(common)}"
    if common:
        yield _table([first[key] for key in common])
    for member in members:
        tags = ", ".join(f"`{each}`" for each in get_args(member.model_fields[tag].annotation))
        yield from filter(None, _sections(tags, member, level + 1, frozenset([tag, *common])))


def _table(rows: list[str]) -> str:
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows]) if rows else ""


def _row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = f" One of {', '.join(f'`{each}`' for each in choices)}." if len(choices) > 1 else ""
    return f"| `{name}` | {default} | {' '.join((field.description or '').split())}{listed} |"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
