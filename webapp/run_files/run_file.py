"""A run file, checked as far as it can be without the server, so that a mistake uploads nothing."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PlainValidator, StrictInt, StringConstraints

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.schema import Settings, parse
from trainer.config import EvaluationConfig, RunConfig
from webapp.run_files.files import paths_set_aside
from webapp.run_files.references import beside, inline_files, secret_value
from webapp.run_files.secrets import checked_secrets
from webapp.run_files.yaml_file import read_yaml
from webapp.tables import read_table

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
    """The body of `POST runs/`, less the environments."""


def load_run_file(path: Path) -> RunFile:
    data = read_yaml(path)
    if not isinstance(data, dict):
        raise CoppiceError(f"{path} should be a mapping with `environment` and `config`.")
    try:
        data = json.loads(json.dumps(data, allow_nan=False))  # Also gives each use of an anchor its own copy.
    except (TypeError, ValueError) as error:
        raise CoppiceError(f"{path} holds a value that JSON cannot: {error}.") from None
    try:
        outline = parse(Outline, {"name": path.stem, **data})
        launch = {
            **outline.model_dump(exclude={"environment", "environments"}),
            "config": _config(outline, path.parent),
        }
        return RunFile(_environments(outline, path.parent), launch)
    except InvalidInput as error:
        raise CoppiceError(
            "\n".join(f"{path}: {field}: {text}" for field, text in error.problems.items())
        ) from None


def _config(outline: Outline, folder: Path) -> dict[str, Any]:
    config = dict(outline.config)
    if outline.kind == "training":
        if outline.checkpoint is not None:
            raise InvalidInput({"checkpoint": "Only `kind: evaluation` takes one."})
        parse(RunConfig, config, under="config")
    else:
        supplied = {} if outline.checkpoint is None else {"model": "the checkpoint's"}
        parse(EvaluationConfig, {**supplied, **config}, under="config")
    for owner, key in ((config, "model"), (config.get("loss", {}), "teacher")):
        if key in owner and (local := beside(folder, owner[key])).is_dir():
            owner[key] = str(local.resolve())
    return config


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
        with path.open("rb") as file:
            return read_table(file, path.name).columns
    except OSError as error:
        raise InvalidInput({key: f"Cannot read {path}: {error.strerror}."}) from None
    except InvalidInput as error:
        raise InvalidInput({key: f"{path}: {' '.join(error.problems.values())}"}) from None
