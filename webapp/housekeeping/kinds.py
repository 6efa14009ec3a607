"""The kinds of record that people label and delete, and how a request chooses some."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from django.db import transaction
from django.db.models import Model
from django.http import Http404
from django.urls import reverse

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project
from webapp.environments.models import Dataset, Environment
from webapp.projects.relabelling import relabel
from webapp.projects.scope import require_role, visible
from webapp.runs.models import Checkpoint, Export, Run

KINDS: dict[str, Any] = {
    "export": Export,
    "run": Run,
    "checkpoint": Checkpoint,
    "environment": Environment,
    "dataset": Dataset,
    "project": Project,
}
"""Each before what it can depend on. Rows are locked in this order, and purged in it."""
MAX_CHOSEN = 900
"""A page names them in its query, of which Django reads 1,000 fields."""
PARENTS = {Export: "checkpoint__run", Checkpoint: "run"}


def kind_of(record: Model) -> str:
    return str(record._meta.model_name)


def chosen(ids: Mapping[str, Sequence[int]]) -> list[Any]:
    """From ids by kind. A record of another project is refused in the same words as one that does not exist."""
    if not 0 < sum(map(len, ids.values())) <= MAX_CHOSEN:
        raise InvalidInput({"": f"Choose from 1 to {MAX_CHOSEN:,} records."})
    records = []
    for kind, wanted in ids.items():
        found = {each.pk: each for each in visible(with_parents(KINDS[kind]).filter(pk__in=wanted))}
        for pk in dict.fromkeys(wanted):
            if pk not in found:
                raise Http404(f"There is no {kind} {pk}.")
            require_role(found[pk])
            records.append(found[pk])
    return records


@transaction.atomic
def relabel_all(records: Iterable[Any], **changes: Any) -> None:
    for record in sorted(records, key=_lock_order):
        relabel(record, **changes)


def _lock_order(record: Model) -> tuple[int, int]:
    """The same as a deletion's, so that the two never deadlock. A checkpoint is held by its run's row."""
    kind, pk = ("run", record.run_id) if isinstance(record, Checkpoint) else (kind_of(record), record.pk)
    return list(KINDS).index(kind), pk


def with_parents(model: Any) -> Any:
    return model.objects.select_related(PARENTS[model]) if model in PARENTS else model.objects.all()


def ids_of(records: Iterable[Model], model: type[Model]) -> list[int]:
    return [each.pk for each in records if isinstance(each, model)]


def page_of(record: Model) -> str:
    """Where it is shown."""
    if isinstance(record, Export | Checkpoint):
        run_id = (record.checkpoint if isinstance(record, Export) else record).run_id
        return reverse("pages:run", args=[run_id]) + "?tab=checkpoints"
    return reverse(f"pages:{kind_of(record)}", args=[record.pk])


def title_of(record: Model) -> str:
    """It tells apart records of one name."""
    if isinstance(record, Export | Checkpoint):
        checkpoint = record.checkpoint if isinstance(record, Export) else record
        name = f" '{record.name}'" if record.name else ""
        return f"{kind_of(record)} {record.pk}{name} (step {checkpoint.step} of '{checkpoint.run.name}')"
    name = f" '{name}'" if (name := getattr(record, "name", "")) else ""
    return f"{record._meta.verbose_name} {record.pk}{name}"
