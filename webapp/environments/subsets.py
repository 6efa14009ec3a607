"""New datasets made of another's rows, since a dataset itself never changes."""

from collections.abc import Sequence

import numpy as np
from django.db import connection, transaction
from numpy.typing import NDArray

from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.environments.duplicates import Duplicates
from webapp.environments.fingerprints import fingerprints
from webapp.environments.models import Dataset, Task
from webapp.environments.services import keep_images
from webapp.environments.split_columns import split_columns
from webapp.errors import MAX_NAME_LENGTH, Conflict
from webapp.projects import audit


@transaction.atomic
def split_dataset(
    dataset: Dataset, *, size: float, seed: int = 0, columns: Sequence[str] = (), user: User
) -> Dataset:
    """Returns the training part, whose `held_out` is the other. `size` is a share below 1, or a number of rows."""
    wanted = max(1, round(size * dataset.row_count)) if 0 < size < 1 else size
    if not 1 <= wanted < dataset.row_count or wanted != int(wanted):
        problem = (
            f"Give a share below 1, or a whole number of rows, that leaves some of the {dataset.row_count:,}."
        )
        raise InvalidInput({"size": problem})
    columns = columns or split_columns(dataset)
    is_held_out = choose_held_out(fingerprints(dataset, columns), int(wanted), seed)
    if is_held_out.all():
        problem = (
            f"Every row has the same {', '.join(columns)}, so they are all one task. Compare other columns."
        )
        raise InvalidInput({"columns": problem})
    share = f"{int(is_held_out.sum()):,} of {dataset.row_count:,} rows"
    origin = f"Split from {dataset.name} with seed {seed}, holding out {share}"
    labels = _free_labels(dataset, "training", "held out")
    held_out = subset_of(dataset, np.flatnonzero(is_held_out), labels[1], origin, user)
    return subset_of(dataset, np.flatnonzero(~is_held_out), labels[0], origin, user, held_out)


def choose_held_out(tasks: NDArray[np.uint64], wanted: int, seed: int) -> NDArray[np.bool_]:
    """Takes whole tasks in a random order while they fit, so that no task is on both sides."""
    _, task_of_row, counts = np.unique(tasks, return_inverse=True, return_counts=True)
    taken = np.zeros(len(counts), bool)
    for task in np.random.default_rng(seed).permutation(len(counts)):
        if counts[task] <= wanted:
            taken[task] = True
            if not (wanted := wanted - counts[task]):
                break
    if not taken.any():
        taken[counts.argmin()] = True
    return taken[task_of_row]


@transaction.atomic
def copy_without(duplicates: Duplicates, *, user: User) -> Dataset:
    """The dataset with only the first of each set of duplicates, or without the rows that the other has."""
    dataset, kept = duplicates.dataset, duplicates.remaining()
    if not duplicates.row_count:
        raise Conflict("There are no such rows to leave out.")
    if not len(kept):
        raise Conflict("No row would be left.")
    left_out = f"that {duplicates.other.name} has too" if duplicates.other else "that repeat an earlier one"
    origin = f"Copied from {dataset.name} without the rows {left_out}"
    label = "no overlap" if duplicates.other else "no duplicates"
    return subset_of(dataset, kept, label, origin, user, dataset.held_out)


def _name_of(source: Dataset, label: str) -> str:
    return f"{source.name[: MAX_NAME_LENGTH - len(label) - 3]} ({label})"


def _free_labels(source: Dataset, *labels: str) -> list[str]:
    """With the first number after them that no dataset of the project has, so that a second split is told apart."""
    source.hold()  # It is not deleted while it is copied, and two copies at once take turns.
    own, numbered, number = Dataset.objects.filter(project=source.project_id), list(labels), 1
    while own.filter(name__in=[_name_of(source, label) for label in numbered]).exists():
        number += 1
        numbered = [f"{label} {number}" for label in labels]
    return numbered


def subset_of(
    source: Dataset,
    indices: NDArray[np.intp],
    label: str,
    origin: str,
    user: User,
    held_out: Dataset | None = None,
) -> Dataset:
    subset = Dataset.objects.create(
        project_id=source.project_id,
        name=_name_of(source, *_free_labels(source, label)),
        created_by=user,
        columns=source.columns,
        image_columns=source.image_columns,
        row_count=len(indices),
        origin=origin,
        held_out=held_out,
    )
    table = Task._meta.db_table
    with connection.cursor() as cursor:  # The rows never leave the database.
        cursor.execute(
            f"INSERT INTO {table} (dataset_id, index, data) SELECT %s, kept.place - 1, task.data "
            f"FROM unnest(%s::integer[]) WITH ORDINALITY AS kept(index, place) "
            f"JOIN {table} AS task ON task.dataset_id = %s AND task.index = kept.index",
            [subset.pk, indices.tolist(), source.pk],
        )
    if source.images.exists():
        keep_images(subset, dict(subset.tasks.values_list("index", "data")))
    return audit.note("create", subset)
