"""What goes with a record, and what depends on it. Most is read off the foreign keys."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from django.db.models import CASCADE, PROTECT, BigIntegerField, Model, Q, QuerySet, TextField
from django.db.models.deletion import get_candidate_relations_to_delete
from django.db.models.fields.json import KT
from django.db.models.functions import Cast

from webapp.accounts.models import Project
from webapp.bench.models import Fork, Trial
from webapp.environments.models import Dataset, Environment, Revision
from webapp.housekeeping.kinds import KINDS, ids_of
from webapp.jobs.models import ACTIVE, ENDED, Job
from webapp.launching.models import Preflight
from webapp.runs.models import Checkpoint, Run, RunEnvironment
from webapp.trajectories.models import Group

Rows = QuerySet[Any]


def children(rows: Rows) -> Iterator[Rows]:
    """The rows that go with these, one key away. Lesser jobs go with whatever they were about."""
    model: Any = rows.model
    if model is Revision:
        yield Preflight.objects.filter(environments__revision__in=rows)
    if model is Run:  # A trial quotes the rollouts that it scored.
        trials = Trial.objects.alias(group=Cast(KT("groups__0"), BigIntegerField()))
        yield trials.filter(group__in=Group.objects.filter(run__in=rows).values("pk"))
    for child, key in _keys_to(model):
        yield child._base_manager.filter(**{f"{key}__in": rows})


@functools.cache
def _keys_to(model: type[Model]) -> list[tuple[Any, str]]:
    """Later apps' first, since theirs point at the earlier ones' rows. So a project's images go last."""
    return [
        (child, key.field.name)
        for key in reversed(list(get_candidate_relations_to_delete(model._meta)))
        for child in [key.related_model]
        if key.on_delete is CASCADE
        or (key.on_delete is PROTECT and model is Project)
        or (issubclass(child, Job) and child is not Run)
    ]


class Family:
    """Some records, with all that goes with them."""

    def __init__(self, records: Sequence[Model]) -> None:
        self._parts: dict[type[Model], list[Rows]] = {}
        for model in KINDS.values():
            if ids := ids_of(records, model):
                self._add(model._base_manager.filter(pk__in=ids))

    def _add(self, rows: Rows) -> None:
        self._parts.setdefault(rows.model, []).append(rows)
        if rows.model is not Group:  # Below it are only the run's rollouts again.
            for each in children(rows):
                self._add(each)

    def rows(self, model: Any) -> Rows:
        first, *others = self._parts.get(model) or [model._base_manager.none()]
        if not others:
            return first
        ids = first.order_by().values("pk").union(*(each.order_by().values("pk") for each in others))
        return model._base_manager.filter(pk__in=ids)

    def jobs(self, *statuses: str) -> Iterator[Job]:
        for model in self._parts:
            if issubclass(model, Job):
                yield from self.rows(model).filter(status__in=statuses).order_by("pk")


class Dependant(NamedTuple):
    record: Any
    reason: str
    """It follows the record's title."""


def dependants(family: Family) -> list[Dependant]:
    """The records outside the family that could not do without it, each once."""
    found: dict[Any, str] = {}
    inside: dict[Any, set[int]] = {
        model: set(family.rows(model).values_list("pk", flat=True)) for model in (Run, Environment)
    }
    of_checkpoints = [(record, reason) for _, record, reason in _of_checkpoints(family.rows(Checkpoint))]
    for record, reason in (*of_checkpoints, *_of_data(family)):
        if not getattr(record, "deleted_at", None) and record.pk not in inside.get(type(record), ()):
            found.setdefault(record, reason)
    return [Dependant(*pair) for pair in found.items()]


def needed_checkpoints(checkpoints: Rows) -> set[int]:
    return {pk for pk, record, _ in _of_checkpoints(checkpoints) if not getattr(record, "deleted_at", None)}


def _of_checkpoints(checkpoints: Rows) -> Iterator[tuple[int, Model, str]]:
    """Each with the id of the one that it needs."""
    rows = list(checkpoints.values_list("pk", "run", "relative_path", "step"))
    if not (steps := {pk: f"step {step} of run {run}" for pk, run, _, step in rows}):
        return
    # By the end of the path, which is the same wherever the home has been mounted.
    paths = {f"{run}/{path}": pk for pk, run, path, _ in rows}
    for fork in Fork.objects.filter(checkpoint__in=checkpoints).select_related("run"):
        how = "is a LoRA fork, whose weights rest on" if fork.run.config.get("lora") else "is a fork of"
        yield fork.checkpoint_id, fork.run, f"{how} {steps[fork.checkpoint_id]}"
    for run in Run.objects.filter(checkpoint__in=checkpoints):
        scored = cast(int, run.checkpoint_id)
        yield scored, run, f"evaluates {steps[scored]}"
    for jobs in (Run.objects.all(), Preflight.objects.filter(status__in=ACTIVE)):
        for job in _naming_paths(jobs, "config"):
            yield from ((pk, job, f"has {steps[pk]} as its {key}") for key, pk in _named(job.config, paths))
    for revision in _naming_paths(Revision.objects.select_related("environment"), "spec"):
        for _, pk in _named(revision.spec["rewards"], paths):
            users: list[Model] = list(
                Run.objects.filter(environments__revision=revision).exclude(status__in=ENDED)
            )
            users += [revision.environment] * (revision.environment.current_id == revision.pk)
            yield from ((pk, each, f"has a reward that loads {steps[pk]}") for each in users)


def _naming_paths(rows: Rows, field: str) -> Rows:
    return rows.alias(text=Cast(field, TextField())).filter(text__contains="/runs/")


def _named(value: Any, paths: dict[str, int], key: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _named(each, paths, name)
    elif isinstance(value, str) and (pk := paths.get(value.rpartition("/runs/")[2].rstrip("/"))):
        yield key, pk


def _of_data(family: Family) -> Iterator[tuple[Model, str]]:
    datasets, revisions = family.rows(Dataset), family.rows(Revision)
    played = RunEnvironment.objects.select_related("run").order_by("run")
    for each in played.filter(revision__in=revisions):
        yield each.run, f"plays the environment '{each.name}'"
    for field, use in (("dataset", "training set"), ("eval_dataset", "held-out set")):
        using = Q(**{f"{field}__in": datasets})
        for revision in Revision.objects.filter(using).select_related("environment").order_by("-number"):
            dataset = getattr(revision, f"{field}_id")
            yield revision.environment, f"has dataset {dataset} as the {use} of revision {revision.number}"
        for each in played.filter(using):
            yield each.run, f"has dataset {getattr(each, f'{field}_id')} as its {use}"
