"""A run file, checked as far as it can be without the server, so that a mistake uploads nothing."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PlainValidator, StrictInt, StringConstraints

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.schema import Settings, parse
from trainer.config import EvaluationConfig, RunConfig
from webapp.run_files.files import paths_set_aside
from webapp.run_files.grids import Grid, parse_each, with_values
from webapp.run_files.references import beside, inline_files, secret_value
from webapp.run_files.secrets import checked_secrets
from webapp.run_files.yaml_file import read_yaml
from webapp.tables.upload import columns_at

MAX_NAME_LENGTH = 200  # The server's limit. Importing it from there would load Django.
MAX_ENVIRONMENTS = 32


def _path_or_id(value: Any) -> int | str:
    if type(value) not in (int, str):
        raise ValueError("Give a file's path or a dataset's id.")
    return value


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)]
PathOrId = Annotated[int | str, PlainValidator(_path_or_id)]


class Weighted(Settings):
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    """Its share of the run's groups, relative to the others' weights."""


class Mixed(Weighted):
    environment: Any


class Outline(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: Name
    kind: Literal["training", "evaluation"] = "training"
    environment: Any = None
    environments: list[Mixed] | None = Field(None, min_length=1, max_length=MAX_ENVIRONMENTS)
    config: dict[str, Any] = Field(default_factory=dict)
    grid: Any = None
    checkpoint: StrictInt | None = None
    project: StrictInt | None = None
    priority: StrictInt = 0


class InlineEnvironment(EnvironmentSpec):
    name: Name | None = None
    dataset: PathOrId | None = None
    eval_dataset: PathOrId | None = None
    secrets: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class NewEnvironment:
    name: str
    datasets: dict[str, Path | int]
    """`dataset` and `eval_dataset`, where it has them."""
    spec: dict[str, Any]
    """Its `files` may hold paths, which `coppice.files.uploaded` replaces."""
    secrets: dict[str, str | None] = dataclasses.field(repr=False)


@dataclass(frozen=True)
class RunFile:
    environments: list[tuple[NewEnvironment | int, float]]
    """Each with its weight."""
    launch: dict[str, Any]
    """The body of `POST runs/`, or with a `grid` of `POST sweeps/`, less the environments."""


def load_run_file(path: Path, values: Mapping[str, Any] | None = None, grid: Grid | None = None) -> RunFile:
    """`values` and `grid`, by dotted names, take the place of what the file says."""
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise CoppiceError(f"{path} should be a mapping with `environment` and `config`.")
    try:
        # This also gives each use of an anchor its own copy.
        data = _overridden(*json.loads(json.dumps([data, values or {}, grid or {}], allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise CoppiceError(f"{path} holds a value that JSON cannot: {error}.") from None
    try:
        outline = parse(Outline, {"name": path.stem, **data})
        launch = {
            **outline.model_dump(exclude={"environment", "environments", "grid"}),
            **_settings(outline, path.parent),
        }
        return RunFile(_environments(outline, path.parent), launch)
    except InvalidInput as error:
        raise CoppiceError(
            "\n".join(f"{path}: {field}: {text}" for field, text in error.problems.items())
        ) from None


def _overridden(data: dict[str, Any], values: Mapping[str, Any], grid: Grid) -> dict[str, Any]:
    """A name is a setting's, unless it begins with one of the file's own keys, such as `name`."""
    own = {name: value for name, value in values.items() if name.partition(".")[0] in Outline.model_fields}
    own = {name: value for name, value in own.items() if not name.startswith("config.")}
    settings = {name.removeprefix("config."): value for name, value in values.items() if name not in own}
    grid = {name.removeprefix("config."): each for name, each in grid.items()}
    if both := settings.keys() & grid.keys():
        raise CoppiceError(f"Give {min(both)} one value or a grid of them, not both.")
    if "environment" in own:
        data.pop("environments", None)
    data = with_values(data, own)
    if isinstance(config := data.get("config", {}), dict):
        data["config"] = with_values(config, _with_folders(settings, Path()))
    if (settings or grid) and isinstance(swept := data.get("grid") or {}, dict):
        kept = {name: each for name, each in swept.items() if name not in settings}
        data["grid"] = kept | _grid_with_folders(grid, Path()) or None
    return data


def _settings(outline: Outline, folder: Path) -> dict[str, Any]:
    """`config`, and any `grid`."""
    is_training = outline.kind == "training"
    if is_training and outline.checkpoint is not None:
        raise InvalidInput({"checkpoint": "Only `kind: evaluation` takes one."})
    schema = RunConfig if is_training else EvaluationConfig
    config = {**({} if outline.checkpoint is None else {"model": "the checkpoint's"}), **outline.config}
    settings = {"config": _with_folders(outline.config, folder)}
    if outline.grid is None:
        parse(schema, config, under="config")
        return settings
    parse_each(schema, config, outline.grid)
    return {**settings, "grid": _grid_with_folders(outline.grid, folder)}


def _with_folders(settings: Mapping[str, Any], folder: Path, under: str = "") -> dict[str, Any]:
    """A model or a teacher that is a folder beside `folder` gets its whole path."""
    found = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            found[key] = _with_folders(value, folder, f"{under}{key}.")
        elif f"{under}{key}" in ("model", "loss.teacher") and isinstance(value, str) and value:
            with suppress(OSError, ValueError):  # It cannot be a folder's name.
                found[key] = str(local.resolve()) if (local := beside(folder, value)).is_dir() else value
    return found


def _grid_with_folders(grid: Grid, folder: Path) -> Grid:
    return {name: [_with_folders({name: each}, folder)[name] for each in grid[name]] for name in grid}


def _environments(outline: Outline, folder: Path) -> list[tuple[NewEnvironment | int, float]]:
    if outline.environments is None:
        return [(_environment(outline.environment, "environment", outline.name, folder), 1.0)]
    if outline.environment is not None:
        raise InvalidInput({"environments": "Give environment or environments, not both."})
    return [
        (
            _environment(
                each.environment, f"environments.{at}.environment", f"{outline.name[:190]} {at + 1}", folder
            ),
            each.weight,
        )
        for at, each in enumerate(outline.environments)
    ]


def _environment(given: Any, place: str, default_name: str, folder: Path) -> NewEnvironment | int:
    if type(given) is int:
        return given
    if not isinstance(given, dict):
        raise InvalidInput({place: "Give an environment's id, or define one."})
    try:
        return _defined(given, default_name, folder)
    except InvalidInput as error:
        raise InvalidInput(
            {f"{place}.{key}".rstrip("."): text for key, text in error.problems.items()}
        ) from None


def _defined(given: dict[str, Any], default_name: str, folder: Path) -> NewEnvironment:
    with paths_set_aside(given, folder):
        inline_files(given.get("provider"), "provider", folder)
        for index, reward in enumerate(given["rewards"] if isinstance(given.get("rewards"), list) else []):
            inline_files(reward, f"rewards.{index}", folder)
        parsed = parse(InlineEnvironment, given)
    if parsed.dataset is None and not parsed.provider.has_tasks:
        problem = f"This is required, since provider '{parsed.provider.kind}' has no tasks of its own here."
        raise InvalidInput({"dataset": problem})
    datasets: dict[str, Path | int] = {}
    for key, source in {"dataset": parsed.dataset, "eval_dataset": parsed.eval_dataset}.items():
        if isinstance(source, str):
            datasets[key] = path = beside(folder, source)
            parsed.check_columns(_columns(path, key), path.name)
        elif source is not None:
            datasets[key] = source
    secrets = {name: secret_value(each, f"secrets.{name}", folder) for name, each in parsed.secrets.items()}
    spec = {key: value for key, value in given.items() if key in EnvironmentSpec.model_fields}
    return NewEnvironment(parsed.name or default_name, datasets, spec, checked_secrets(secrets))


def _columns(path: Path, key: str) -> list[str]:
    try:
        return columns_at(path)
    except OSError as error:
        raise InvalidInput({key: f"Cannot read {path}: {error.strerror}."}) from None
    except InvalidInput as error:
        raise InvalidInput({key: f"{path}: {' '.join(error.problems.values())}"}) from None
