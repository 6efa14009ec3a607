"""How runs differ in their settings, prompts and reward code."""

import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Prefetch

from rollouts.errors import InvalidInput
from webapp.pages.schema_forms.texts import text_of
from webapp.projects.scope import visible
from webapp.runs.models import Run, RunEnvironment

MAX_RUNS = 7
"""As many as charts have colours."""
MAX_DIFF_LINES = 2000
"""Of a text. Matching lines can take quadratic time."""
PROSE = (".code", ".rubric", "prompt.system", "prompt.user")


@dataclass(frozen=True)
class Setting:
    name: str
    values: list[str | None]
    """One for each run. None where it has no such setting."""


@dataclass(frozen=True)
class TextChange:
    name: str
    run: int
    """The run whose text differs from the first run's."""
    diff: list[str]
    """The lines of a unified diff."""


@dataclass(frozen=True)
class Differences:
    runs: list[int]
    settings: list[Setting]
    texts: list[TextChange]
    same: int
    """How many settings and texts all the runs share."""


def chosen_runs(ids: Sequence[int]) -> list[Run]:
    """In the order given."""
    ids = list(dict.fromkeys(ids))
    if not 1 <= len(ids) <= MAX_RUNS:
        raise InvalidInput({"run": f"Choose from 1 to {MAX_RUNS} runs."})
    pinned = RunEnvironment.objects.select_related("revision", "dataset", "eval_dataset")
    runs = visible(Run.objects.prefetch_related(Prefetch("environments", pinned), "changes")).in_bulk(ids)
    if missing := [id_ for id_ in ids if id_ not in runs]:
        raise InvalidInput({"run": f"There is no run {missing[0]}."})
    return [runs[id_] for id_ in ids]


def differences_of(runs: Sequence[Run]) -> Differences:
    described = [_described(run) for run in runs]
    names = dict.fromkeys(name for each in described for name in each)
    settings, texts = [], []
    for name in names:
        values = [each.get(name) for each in described]
        if len(set(values)) == 1:
            continue
        if name.endswith(PROSE) or any(value and ("\n" in value or len(value) > 200) for value in values):
            others = ((run, value) for run, value in zip(runs, values, strict=True) if value != values[0])
            texts += [TextChange(name, run.pk, _diff(values[0] or "", value or "")) for run, value in others]
        else:
            settings.append(Setting(name, values))
    same = len(names) - len(settings) - len({text.name for text in texts})
    return Differences([run.pk for run in runs], settings, texts, same)


def _described(run: Run) -> dict[str, str]:
    settings = {"kind": run.kind, "checkpoint": run.checkpoint_id, **run.config}
    for pinned in run.environments.all():
        spec, datasets = (
            pinned.revision.spec,
            {"dataset": pinned.dataset, "eval_dataset": pinned.eval_dataset},
        )
        settings[f"environment {pinned.position + 1}" if pinned.position else "environment"] = {
            "name": pinned.name,
            "revision": pinned.revision.number,
            "weight": pinned.weight,
            **{key: each and f"{each.name} (#{each.pk})" for key, each in datasets.items()},
            **spec,
            # By name, so that a reward which was put in front of others does not make them all differ.
            "rewards": {each["name"] or each["kind"]: each for each in spec["rewards"]},
        }
    return dict(_flattened(settings, ""))


def _flattened(settings: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield f"{prefix}{key}", text_of(value, key)


def _diff(before: str, after: str) -> list[str]:
    old, new = before.split("\n") if before else [], after.split("\n") if after else []
    lines = list(difflib.unified_diff(old[:MAX_DIFF_LINES], new[:MAX_DIFF_LINES], lineterm=""))[2:]
    if max(len(old), len(new)) > MAX_DIFF_LINES:
        lines.append(f"@@ Only the first {MAX_DIFF_LINES:,} lines were compared. @@")
    return lines
