"""Tasks that occur twice: within a dataset, or in both a training set and a held-out one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

import numpy as np
from numpy.typing import NDArray

from rollouts.errors import InvalidInput
from webapp.environments.fingerprints import asked_columns, fingerprints, prompt_columns, spelled_in
from webapp.environments.models import Dataset, Revision

LISTED_ROWS = 100
COMPARED_PAIRS = 3


@dataclass(frozen=True)
class Match:
    """Rows that are one task. Each list holds the first `LISTED_ROWS` indices."""

    count: int
    rows: list[int]
    other_count: int
    other_rows: list[int]


class Duplicates:
    """The tasks of a dataset that it repeats or, given another dataset, that both have."""

    def __init__(self, dataset: Dataset, columns: Sequence[str] = (), other: Dataset | None = None) -> None:
        if other and other.project_id != dataset.project_id:
            raise InvalidInput({"other": "It belongs to another project."})
        self.dataset, self.other = dataset, other
        self.columns = spelled_in(dataset, columns or asked_columns(dataset))
        self._own = fingerprints(dataset, self.columns)
        self._others = fingerprints(other, self.columns) if other else self._own[:0]
        _, first, counts = np.unique(self._own, return_index=True, return_counts=True)
        found = np.isin(self._own[first], self._others) if other else counts > 1
        self._firsts = np.sort(first[found])
        self.task_count = len(self._firsts)
        self.row_count = int(counts[found].sum()) - (0 if other else self.task_count)
        """The rows that the other dataset has too, or without one, those that repeat an earlier row."""

    @property
    def share(self) -> float:
        return self.row_count / max(1, self.dataset.row_count)

    @property
    def query(self) -> str:
        """Asks for this comparison, of the duplicates page or the API."""
        other = {"other": self.other.pk} if self.other else {}
        is_guess = self.columns == asked_columns(self.dataset)
        return urlencode({"columns": [] if is_guess else self.columns, **other}, True, errors="replace")

    def matches(self, start: int, stop: int) -> list[Match]:
        """In the order in which they first occur."""
        found = []
        for fingerprint in self._own[self._firsts[start:stop]]:
            own, others = (np.flatnonzero(each == fingerprint) for each in (self._own, self._others))
            found.append(
                Match(len(own), own[:LISTED_ROWS].tolist(), len(others), others[:LISTED_ROWS].tolist())
            )
        return found

    def remaining(self) -> NDArray[np.intp]:
        """The indices of the rows that `row_count` does not count."""
        if self.other:
            return np.flatnonzero(~np.isin(self._own, self._others))
        return np.sort(np.unique(self._own, return_index=True)[1])


@dataclass(frozen=True)
class DataCheck:
    """An environment's datasets, compared by the columns that its prompt reads."""

    training: Duplicates | None
    held_out: Duplicates | None
    overlap: Duplicates | None
    """The held-out rows that are trained on."""


def check_data(revision: Revision) -> DataCheck:
    training, held_out = (
        Duplicates(dataset, prompt_columns(revision, dataset)) if dataset else None
        for dataset in (revision.dataset, revision.eval_dataset)
    )
    return DataCheck(training, held_out, overlap_in(revision))


def overlap_in(revision: Revision) -> Duplicates | None:
    """None without two datasets that have the prompt's columns in common."""
    if not (revision.dataset and revision.eval_dataset):
        return None
    try:
        columns = prompt_columns(revision, revision.eval_dataset)
        return Duplicates(revision.eval_dataset, columns, revision.dataset)
    except InvalidInput:
        return None


def overlaps_in(revisions: Iterable[Revision]) -> list[Duplicates]:
    """One for each of the first few pairs of datasets."""
    pairs: dict[tuple[int, int], Revision] = {}
    for revision in revisions:
        if revision.dataset_id and revision.eval_dataset_id and len(pairs) < COMPARED_PAIRS:
            pairs.setdefault((revision.dataset_id, revision.eval_dataset_id), revision)
    return list(filter(None, map(overlap_in, pairs.values())))
