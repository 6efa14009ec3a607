"""Guesses at where a dataset keeps its right answers, and at how the rewards want them written."""

import json
from dataclasses import dataclass
from typing import Any

from rollouts.environment import EnvironmentSpec
from rollouts.images.marks import is_image
from rollouts.images.references import references_in
from rollouts.prompts.columns import cell
from rollouts.prompts.templates import PROMPT_COLUMNS, Prompt, template_columns
from rollouts.rewards.config import GroupJudge, RewardModel
from rollouts.types import Row

USUAL_COLUMNS = ("answer", "label", "target", "solution", "output", "ground_truth", "expected")
MAX_COLUMNS = 3
MAX_ANSWER_LENGTH = 4000
_THOUGHT = "<think>\nI will work it out.\n</think>\n"
FORMS = (
    ("", ""),
    ("\\boxed{", "}"),
    ("#### ", ""),
    ("Answer: ", ""),
    ("<answer>", "</answer>"),
    (_THOUGHT, ""),
    (f"{_THOUGHT}<answer>", "</answer>"),
)
"""What comes before and after an answer. The plainest is first, and wins a tie."""


@dataclass(frozen=True)
class Reading:
    """One way to make a right reply of a row."""

    column: str
    form: tuple[str, str] = FORMS[0]

    def answer(self, row: Row) -> str:
        return _as_text(cell(row, self.column))[:MAX_ANSWER_LENGTH]

    def written(self, answer: str) -> str:
        return answer.join(self.form)


def likely_readings(spec: EnvironmentSpec, columns: list[str]) -> list[Reading]:
    """Columns that the rewards mention come first, then usual names, then the rightmost."""
    prompt = spec.prompt or Prompt()
    asked = {
        *prompt.images,
        *(column for text in prompt.templates().values() for column in template_columns(text)),
    }
    settings = " ".join(str(getattr(each, key, "")) for each in spec.rewards for key in ("code", "rubric"))
    named = {getattr(each, "column", None) for each in spec.rewards}

    def rank(column: str) -> tuple[bool, bool, bool]:
        return (
            column in asked,
            not (column in named or column in settings),
            column.lower() not in USUAL_COLUMNS,
        )

    # A column that the prompt shows holds the question, unless it is named like an answer.
    offered = [
        column
        for column in [*sorted(filter(None, named.difference(columns))), *reversed(columns)]
        if column not in PROMPT_COLUMNS and (column not in asked or column.lower() in USUAL_COLUMNS)
    ]
    weighted = [each for each in spec.rewards if each.weight]
    if all(isinstance(each, GroupJudge | RewardModel) for each in weighted):
        # They have no answer key, so any other column would beat an unrelated sentence only by chance.
        rubrics = (each.rubric for each in weighted if isinstance(each, GroupJudge))
        shown = {column for rubric in rubrics for column in template_columns(rubric)}
        offered = [column for column in offered if column in shown]
    return [Reading(column, form) for column in sorted(offered, key=rank)[:MAX_COLUMNS] for form in FORMS]


def _as_text(value: Any) -> str:
    if any(references_in(value, is_image)):
        return ""
    if isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]  # Any of several right answers.
    if isinstance(value, str):
        return value.rpartition("####")[2].strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
