"""Keeps an environment's held-out tasks out of the datasets that are made to train it."""

import numpy as np

from rollouts.errors import InvalidInput
from webapp.environments.fingerprints import fingerprints, prompt_columns
from webapp.environments.models import Dataset, Revision


def held_out_rows(dataset: Dataset, revision: Revision) -> set[int]:
    """The rows of an earlier dataset that this revision holds out, as it does after a split.

    What its own two datasets have in common is the user's choice, of which its page warns.
    """
    if revision.eval_dataset is None or dataset.pk == revision.dataset_id:
        return set()
    columns = prompt_columns(revision, revision.eval_dataset)
    try:
        own = fingerprints(dataset, columns)
    except InvalidInput:  # With other columns, they are other tasks.
        return set()
    return set(np.flatnonzero(np.isin(own, fingerprints(revision.eval_dataset, columns))).tolist())
