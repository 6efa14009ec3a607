"""A sweep's grid: lists of values by settings' dotted names. Each combination of them is one run."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import combinations, product
from typing import Any

from rollouts.errors import InvalidInput, TooLarge
from rollouts.schema import Settings, parse
from webapp.run_files.yaml_file import YamlError, load_yaml

MAX_RUNS = 100
MAX_SETTINGS = 8
MAX_CHARACTERS = 100_000
MAX_TYPED_VALUES = 2000
SHOWN_CHARACTERS = 40
SEED = "seed"
NAME = re.compile(r"\w{1,60}(\.\w{1,60}){0,5}", re.ASCII)
LENGTHS = {"steps": "epochs", "epochs": "steps"}

Grid = dict[str, list[Any]]
Point = dict[str, Any]
"""One value for each of a grid's settings."""


def points_of(grid: Any) -> list[Point]:
    """Seeds vary slowest, so that every variant has a result before any has two."""
    _check(grid)
    names = sorted(grid, key=lambda name: name != SEED)
    chosen = (dict(zip(names, values, strict=True)) for values in product(*map(grid.get, names)))
    return [{name: each[name] for name in grid} for each in chosen]


def _check(grid: Any) -> None:
    if not isinstance(grid, dict) or not grid:
        raise InvalidInput({"grid": "Give a list of values for each setting, such as {seed: [0, 1, 2]}."})
    if len(grid) > MAX_SETTINGS:
        raise TooLarge({"grid": f"A sweep varies at most {MAX_SETTINGS} settings, and this has {len(grid)}."})
    for name, values in grid.items():
        if not (isinstance(name, str) and NAME.fullmatch(name)):
            raise InvalidInput(
                {"grid": f"{label(name)} is no setting's name, as optimizer.learning_rate is."}
            )
        if not isinstance(values, list) or not values:
            hint = " Name a setting within a section with a dot." if isinstance(values, dict) else ""
            raise InvalidInput({f"grid.{name}": f"Give a list of one or more values.{hint}"})
    for outer, inner in combinations(sorted(grid), 2):
        if inner.startswith(f"{outer}."):
            raise InvalidInput({f"grid.{inner}": f"It is part of {outer}, which the grid also has."})
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise TooLarge({"grid": f"That makes {count:,} runs, and a sweep has at most {MAX_RUNS}."})
    try:
        size = len(json.dumps(grid, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InvalidInput({"grid": f"It holds a value that JSON cannot: {error}."}) from None
    if size > MAX_CHARACTERS:
        raise TooLarge({"grid": f"A grid has at most {MAX_CHARACTERS:,} characters, as JSON."})


def with_values(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Each replaces the whole of what its dotted name held. `steps` and `epochs` take each other's place."""
    changed = deepcopy(dict(config))
    for name, value in values.items():
        *sections, key = name.split(".")
        section = changed
        for each in sections:
            if not isinstance(section.get(each), dict):
                section[each] = {}
            section = section[each]
        section[key] = deepcopy(value)
        if name in LENGTHS and value is not None and LENGTHS[name] not in values:
            changed.pop(LENGTHS[name], None)
    return changed


def parse_each(schema: type[Settings], config: Any, grid: Any) -> list[tuple[Point, Settings]]:
    """Every run's settings. Two that come out alike would pass for a comparison, so they are refused."""
    if not isinstance(config, dict):
        raise InvalidInput({"config": "This should be a mapping of settings."})
    parsed: list[tuple[Point, Settings]] = []
    for point in points_of(grid):
        with blaming(point):
            settings = parse(schema, with_values(config, point), under="config")
        if twin := next((earlier for earlier, other in parsed if other == settings), None):
            name = next((name for name in point if point[name] != twin[name]), None)
            name = name or next(name for name in grid if grid[name].count(point[name]) > 1)
            problem = f"{label(twin[name])} and {label(point[name])} give the same run. Remove one."
            raise InvalidInput({f"grid.{name}": problem})
        parsed.append((point, settings))
    return parsed


@contextmanager
def blaming(point: Point) -> Iterator[None]:
    """Says which run a problem is of, and moves that of a swept setting to its place in the grid."""
    try:
        yield
    except InvalidInput as error:
        problems = {}
        for field, text in error.problems.items():
            path = f"{field.removeprefix('config.')}."
            swept = next((each for each in point if _overlap(path, f"{each}.")), None)
            if not field.startswith("config"):
                problems[field] = text
            elif swept:
                within = "" if path == f"{swept}." else f"{path[:-1]}: "
                problems[f"grid.{swept}"] = f"With {describe(point)}: {within}{text}"
            else:
                problems[field] = f"With {describe(point)}: {text}"
        raise type(error)(problems) from None


def _overlap(first: str, second: str) -> bool:
    return first.startswith(second) or second.startswith(first)


def describe(point: Point) -> str:
    """Such as `learning_rate=1e-05, seed=0`. A name is given in full only where its end would not do."""
    ends = [name.rpartition(".")[2] for name in point]
    return ", ".join(
        f"{name if ends.count(end) > 1 or end in ('name', 'kind') else end}={label(value)}"
        for end, (name, value) in zip(ends, point.items(), strict=True)
    )


def label(value: Any) -> str:
    """A long one keeps its end, which is where models' names and paths differ."""
    is_plain = isinstance(value, str) and value.isprintable() and value
    text: str = value if is_plain else json.dumps(value, default=str)
    return text if len(text) <= SHOWN_CHARACTERS else f"…{text[1 - SHOWN_CHARACTERS :]}"


def typed_values(text: str, field: str) -> list[Any]:
    """From `1e-5, 3e-5`, each read as in a run file. The brackets of a list may be there too."""
    try:
        values = load_yaml(f"[{text}]", MAX_TYPED_VALUES)[0] if len(text) <= MAX_CHARACTERS else None
    except YamlError as error:
        raise InvalidInput({field: f"Separate the values with commas: {error.problem}"}) from None
    if not isinstance(values, list):
        raise InvalidInput(
            {field: f"Give values with commas between, in {MAX_CHARACTERS:,} characters at most."}
        )
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values
