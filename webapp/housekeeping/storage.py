"""What takes the space, on disk and in Postgres."""

import os
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.postgres.expressions import ArraySubquery
from django.db import connection
from django.db.models import Count, Func, IntegerField, OuterRef, QuerySet, Sum

from trainer.store.manifest import OPTIMIZER_FILE
from webapp.environments.models import Dataset, FileArchive, Task
from webapp.housekeeping.kinds import KINDS
from webapp.housekeeping.purging import pending
from webapp.images.models import StoredImage
from webapp.jobs.models import Status
from webapp.projects.scope import visible
from webapp.runs.models import Checkpoint, Event, Export, Run
from webapp.trajectories.models import Call, Group, Rollout, Transcript

SAMPLED_ROWS = 50
ROW_OVERHEAD = 80
"""Bytes of a task's header, keys and index entries."""
PARTS = {
    "weights": "Checkpoints' weights",
    "optimizer_state": "Optimizer state",
    "exports": "Exports",
    "logs": "Runs' logs",
    "rollouts": "Rollouts",
    "datasets": "Datasets",
    "images": "Images",
    "environment_files": "Environments' files",
}
_counted: dict[tuple[Any, ...], int] = {}
"""Rollouts, by the state that their run was in when this process counted them."""


@dataclass(frozen=True)
class Usage:
    record: Any
    parts: Counter[str]
    """Bytes, by the keys of `PARTS`."""

    @property
    def size_bytes(self) -> int:
        return self.parts.total()


@dataclass(frozen=True)
class Storage:
    parts: dict[str, int]
    runs: list[Usage]
    """Largest first, as are `datasets`."""
    datasets: list[Usage]
    being_freed: int
    """How many deleted records still have rows or files."""
    disk_bytes: int
    free_bytes: int


def measure(project_id: int | None = None) -> Storage:
    """Of one project, or of all that the user can see."""

    def own(model: Any) -> QuerySet[Any]:
        return visible(model.objects.filter(**{} if project_id is None else {"project": project_id}))

    runs, datasets = _of_runs(own(Run)), _of_datasets(own(Dataset))
    total = sum((each.parts for each in (*runs, *datasets)), Counter[str]())
    for name, model in (("images", StoredImage), ("environment_files", FileArchive)):
        total[name] = own(model).aggregate(size=Sum("size", default=0))["size"]
    disk = shutil.disk_usage(settings.COPPICE_HOME)
    return Storage(
        {name: total[name] for name in PARTS},
        sorted(runs, key=lambda usage: -usage.size_bytes),
        sorted(datasets, key=lambda usage: -usage.size_bytes),
        being_freed=sum(visible(pending(model)).count() for model in KINDS.values()),
        disk_bytes=disk.total,
        free_bytes=disk.free,
    )


def optimizer_bytes(folder: Path) -> int:
    try:
        return (folder / OPTIMIZER_FILE).stat().st_size
    except OSError:
        return 0


def _of_runs(runs: QuerySet[Run]) -> list[Usage]:
    shown = runs.only("name", "status", "tags", "archived", "project")
    usages = {run.pk: Usage(run, Counter(logs=_log_bytes(run.folder))) for run in shown}
    saved = Checkpoint._base_manager.filter(
        run__in=list(usages), deleted_at=None
    )  # Damaged ones take space too.
    for run_id, path, size in saved.values_list("run", "relative_path", "size_bytes"):
        optimizer = optimizer_bytes(usages[run_id].record.folder / path)
        usages[run_id].parts.update(weights=max(0, size - optimizer), optimizer_state=optimizer)
    exports = Export.objects.filter(checkpoint__run__in=list(usages)).values_list("checkpoint__run")
    for run_id, size in exports.annotate(Sum("size_bytes")):
        usages[run_id].parts["exports"] = size or 0
    counts = _rollout_counts()
    each = _table_bytes(Rollout, Call, Transcript, Group, Event) / max(1, sum(counts.values()))
    for run_id, usage in usages.items():
        usage.parts["rollouts"] = round(each * counts.get(run_id, 0))
    return list(usages.values())


def _rollout_counts() -> dict[int, int]:
    """By run. Only running and deleted runs gain or lose rollouts, so any other is counted once as it stands."""
    global _counted
    runs = Run._base_manager.values_list("pk", "status", "deleted_at", "attempt", "step", "created_at")
    states = {run[0]: run for run in runs}
    known = _counted
    counts = {pk: known[state] for pk, state in states.items() if state in known}
    rollouts = Rollout.objects.filter(run__in=states.keys() - counts.keys())
    counts |= rollouts.values_list("run").annotate(count=Count("*"))
    _counted = {
        (pk, status, deleted_at, *rest): counts.get(pk, 0)
        for pk, status, deleted_at, *rest in states.values()
        if status != Status.RUNNING and not deleted_at
    }
    return counts


def _log_bytes(folder: Path) -> int:
    with suppress(OSError), os.scandir(folder) as entries:
        return sum(entry.stat().st_size for entry in entries if entry.is_file(follow_symlinks=False))
    return 0


def _table_bytes(*models: Any) -> int:
    with connection.cursor() as cursor:
        tables = [model._meta.db_table for model in models]
        cursor.execute(
            "SELECT sum(pg_total_relation_size(name::regclass)) FROM unnest(%s::text[]) name", [tables]
        )
        return int(cursor.fetchone()[0])


def _of_datasets(datasets: QuerySet[Dataset]) -> list[Usage]:
    """From the stored size of each one's first rows."""
    first = Task.objects.filter(dataset=OuterRef("pk"), index__lt=SAMPLED_ROWS)
    sizes = first.values(size=Func("data", function="pg_column_size", output_field=IntegerField()))
    return [
        Usage(each, Counter(datasets=round(each.row_count * (ROW_OVERHEAD + mean))))
        for each in datasets.defer("columns", "notes").annotate(sizes=ArraySubquery(sizes))
        for mean in [sum(each.sizes) / max(1, len(each.sizes))]
    ]
