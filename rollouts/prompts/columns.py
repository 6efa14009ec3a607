"""Wherever a column is named, `a.b` reaches into a nested value."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rollouts.chat.json_values import read_json

VERL_ANSWER = "reward_model.ground_truth"
"""Where datasets that were made for verl keep the right answer."""


def column_of(name: str, columns: Collection[str]) -> str | None:
    """The column that holds what `name` names. A column's own name may have dots too."""
    while name and name not in columns:
        name = name.rpartition(".")[0]
    return name or None


def cell(row: dict[str, Any], name: str) -> Any:
    """None where the row has nothing there. A number picks from a list."""
    if (column := column_of(name, row)) is None:
        return None
    value = row[column]
    for key in name.removeprefix(column).split(".")[1:]:
        if isinstance(value, str):  # A spreadsheet's cell can hold an object only as JSON text.
            with suppress(ValueError):
                value = read_json(value)
        if isinstance(value, list):
            value = {str(place): each for place, each in enumerate(value)}
        value = value.get(key) if isinstance(value, dict) else None
    return value


def without(row: dict[str, Any], name: str) -> dict[str, Any]:
    """A copy that lacks what `cell` would find. An item of a list becomes None, so that the rest stay in place."""
    column = column_of(name, row)
    return _without(row, [column, *name.removeprefix(column).split(".")[1:]]) if column else row


def _without(value: Any, keys: list[str]) -> Any:
    key, *rest = keys
    if isinstance(value, str):
        with suppress(ValueError):
            if isinstance(parsed := read_json(value), dict | list):
                return json.dumps(_without(parsed, keys), ensure_ascii=False)
    if isinstance(value, list):
        kept = _without({str(place): each for place, each in enumerate(value)}, keys)
        return [kept.get(str(place)) for place in range(len(value))]
    if not isinstance(value, dict) or key not in value:
        return value
    return value | {key: _without(value[key], rest)} if rest else {k: v for k, v in value.items() if k != key}
