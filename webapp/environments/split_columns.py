"""Which columns make two rows one task, when a dataset is split and nobody has said."""

import re

import numpy as np

from webapp.environments.fingerprints import CONTEXT_NAMES, IDENTIFIER, asked_columns
from webapp.environments.models import Dataset
from webapp.tables.layout import USUAL_NAMES

SAMPLED_ROWS = 500
LEAST_TEXT = 0.25
"""Of the wordiest column's distinct text. A column with less is taken for a label."""
ANSWER = re.compile(r"answer|response|output|completion|solution|label|target|chosen|rejected", re.IGNORECASE)


def split_columns(dataset: Dataset) -> list[str]:
    """Names come first. Values decide where no name is usual, or the named columns hold a few instructions."""
    places = np.linspace(0, dataset.row_count - 1, SAMPLED_ROWS).astype(int).tolist()
    rows = list(dataset.tasks.filter(index__in=places).values_list("data", flat=True))
    guess = asked_columns(dataset)
    # Two questions about one image must not be on both sides, and a file's name must not tell copies apart.
    by_image = {str([row.get(each) for each in dataset.image_columns]) for row in rows}
    if dataset.image_columns and "messages" not in dataset.image_columns and len(by_image) ** 2 > len(rows):
        return list(dataset.image_columns)
    usual = USUAL_NAMES | CONTEXT_NAMES
    named = guess if all(each.lower() in usual or each in dataset.image_columns for each in guess) else []
    if len({str([row.get(each) for each in named]) for row in rows}) ** 2 > len(rows):
        return named
    others = [
        each
        for each in dataset.columns
        if not (each in named or IDENTIFIER.fullmatch(each) or ANSWER.search(each))
    ]
    text = {each: sum(map(len, {str(row.get(each)) for row in rows})) for each in others}
    return [*named, *(each for each in others if text[each] >= LEAST_TEXT * max(text.values()))] or guess
