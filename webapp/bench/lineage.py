"""Where a run's weights came from, and which runs began with its own."""

from dataclasses import dataclass

from django.db.models import QuerySet

from webapp.bench.models import Fork
from webapp.runs.models import Run

MAX_ANCESTORS = 20
MAX_FORKS = 100


@dataclass(frozen=True)
class Relative:
    run: int
    name: str
    status: str
    checkpoint: int
    """The checkpoint that joins it to its neighbour in the line."""
    step: int
    revision: int
    """Of its first environment."""


@dataclass(frozen=True)
class Lineage:
    ancestors: list[Relative]
    """The parent first."""
    forks: list[Relative]
    """The newest first."""


def lineage_of(run: Run) -> Lineage:
    ancestors: list[Relative] = []
    while len(ancestors) < MAX_ANCESTORS:
        child = ancestors[-1].run if ancestors else run.pk
        if not (parent := _relatives(Fork.objects.filter(run=child), "checkpoint__run")):
            break
        ancestors += parent
    return Lineage(ancestors, _relatives(Fork.objects.filter(checkpoint__run=run), "run"))


def _relatives(forks: QuerySet[Fork], side: str) -> list[Relative]:
    rows = forks.filter(**{f"{side}__environments__position": 0}).order_by("-id")
    fields = [side, f"{side}__name", f"{side}__status", "checkpoint", "checkpoint__step"]
    fields.append(f"{side}__environments__revision__number")
    return [Relative(*row) for row in rows.values_list(*fields)[:MAX_FORKS]]
