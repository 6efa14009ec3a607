"""Any setting or metric of runs by its dotted name, and conditions on it.

They are compared in Python, since settings are stored as text that Postgres's JSON types may refuse.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db import connection, transaction
from django.db.models import F, JSONField, OuterRef, QuerySet, Subquery
from django.db.models.functions import JSONObject

from rollouts.errors import InvalidInput
from trainer.config import EvaluationConfig, RunConfig
from trainer.metrics.names import STEP_METRICS
from webapp.pages.display import MISSING, model_name, number
from webapp.pages.schema_forms.texts import text_of
from webapp.runs.listing import RESULTS, evaluations_so_far, latest_metric, steps_so_far
from webapp.runs.models import Run, RunEnvironment

FIELDS = {
    **{name: F(name) for name in ("id", "name", "status", "kind", "step", "priority", "notes", "worker")},
    "created": F("created_at"),
    "ended": F("ended_at"),
    "creator": F("created_by__username"),
    "environment": Subquery(RunEnvironment.objects.filter(run=OuterRef("pk"), position=0).values("name")),
    "reward": latest_metric("reward_mean"),
    "held_out": RESULTS["last_held_out_reward"],
    "best": RESULTS["best_held_out_reward"],
    "best_step": RESULTS["best_held_out_step"],
}
_EVALUATION = JSONObject(
    **{name: name for name in ("tasks", "reward_mean", "reward_low", "reward_high", "metrics")}
)
NESTED = {
    "config": F("config"),
    "metrics": Subquery(steps_so_far().values("metrics")[:1]),
    "eval": Subquery(evaluations_so_far().order_by("-step").values(all=_EVALUATION)[:1], JSONField()),
}
"""Below these are the settings, the last step's metrics, and the last evaluation's."""
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
CONDITION = re.compile(r"(.+?)(<=|>=|!=|==?|<|>|~)(.*)", re.DOTALL)


def full_key(typed: str) -> str:
    """A setting or a metric may be given without `config.` or `metrics.`."""
    key = typed.strip()
    if key in FIELDS or (head := key.partition(".")[0]) in NESTED:
        return key
    if head in RunConfig.model_fields or head in EvaluationConfig.model_fields:
        return f"config.{key}"
    return f"metrics.{key}" if head in STEP_METRICS else key


def read(runs: QuerySet[Run], keys: Collection[str]) -> dict[int, dict[str, Any]]:
    """Each run's values by key, in one query. `config`, `metrics` or `eval` alone gives all that is below it."""
    sources = {key.partition(".")[0] for key in keys} & NESTED.keys() | FIELDS.keys() & set(keys)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL jit = off")  # Compiling a query over many runs takes longer than it does.
        rows = list(runs.values_list("pk", *((FIELDS | NESTED)[name] for name in sources)))
    found = {}
    for pk, *row in rows:
        values = dict(zip(sources, row, strict=True))
        for name in ("created", "ended"):
            if isinstance(values.get(name), datetime):
                values[name] = f"{values[name]:%Y-%m-%d %H:%M:%S}"
        if evaluation := values.get("eval"):
            evaluation |= evaluation.pop("metrics")
        found[pk] = {key: value for key in keys for value in _below(values, key)}
    return found


def _below(value: Any, path: str) -> Iterator[Any]:
    """Nothing if it has no such key. A reward's or an environment's name may itself hold a dot."""
    if isinstance(value, dict):
        if path in value:
            yield value[path]
        for at in (at for at, letter in enumerate(path) if letter == "." and path[:at] in value):
            yield from _below(value[path[:at]], path[at + 1 :])


def flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from flattened(each, f"{key}.{name}")
    else:
        yield key, value


def sort_key(value: Any) -> tuple[bool, Any]:
    return (False, value) if isinstance(value, int | float) else (True, text_of(value).casefold())


def shown(key: str, value: Any) -> str:
    """A setting is shown exactly, and a measurement rounded."""
    if value is None:
        return MISSING
    if isinstance(value, int | float) and not key.startswith("config.") and key != "id":
        return number(value)
    return model_name(text_of(value))


@dataclass(frozen=True)
class Condition:
    key: str
    sign: str
    text: str

    @classmethod
    def parse(cls, typed: str) -> "Condition":
        if not (match := CONDITION.fullmatch(typed)) or not match[3].strip():
            problem = "Give a name, one of = != < <= > >= ~, and a value, such as best > 0.8"
            raise InvalidInput({"filter": f"'{typed}' is left out. {problem}."})
        return cls(full_key(match[1]), match[2], match[3].strip().strip("\"'"))

    def holds(self, value: Any) -> bool:
        own, wanted = sort_key("null" if value is None else value), sort_key(self.text)
        if self.sign == "~":
            return self.text.casefold() in text_of(value).casefold()
        if isinstance(value, bool):
            own = True, str(value).lower()
        elif isinstance(value, int | float):
            with suppress(ValueError):
                wanted = False, int(self.text) if self.text.isdecimal() else float(self.text)
        if self.sign in COMPARISONS:
            return value is not None and own[0] == wanted[0] and COMPARISONS[self.sign](own, wanted)
        return (own == wanted) != (self.sign == "!=")
