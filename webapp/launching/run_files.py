"""Run files as text, in and out. The dialect and the outline are those of `coppice run`."""

import re
from typing import Any

import yaml
from django.http import HttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from rollouts.errors import InvalidInput, TooLarge
from rollouts.schema import parse
from webapp.launching.outline import Launch, outlined
from webapp.projects.scope import usable
from webapp.run_files.run_file import Outline
from webapp.run_files.yaml_file import SCALARS, Lines, TooManyValues, YamlError, load_yaml
from webapp.runs.mixing import MixEntry, mix_of
from webapp.runs.models import Checkpoint, Run

FIELD = "yaml"
MAX_BYTES = 128 * 1024
MAX_VALUES = 5000
HEADER = "# Launch with `coppice run FILE`. Settings that are left out have their defaults.\n"
HEADER += "# An environment's id stands for its newest revision.\n"
INLINE = (
    "The file defines an environment of its own, which only `coppice run` can upload. "
    "Its settings are loaded: choose the environment here."
)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes what the loader would read as another type, such as `3e-5`."""
        is_plain = text.isprintable() and not any(re.fullmatch(each, text) for each in SCALARS.values())
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def write_run_file(launch: Launch) -> str:
    return HEADER + yaml.dump(launch.body(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def write_values(values: list[Any]) -> str:
    """As `typed_values` reads them."""
    text = yaml.dump(values, Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=2**30).strip()
    return text if isinstance(values[0], list) else text[1:-1]


def as_download(launch: Launch) -> HttpResponse:
    disposition = content_disposition_header(True, f"{slugify(launch.name) or 'run'}.yaml")
    return HttpResponse(
        write_run_file(launch),
        "application/yaml; charset=utf-8",
        headers={"Content-Disposition": disposition},
    )


def read_run_file(content: str | bytes) -> tuple[Launch, list[str]]:
    """The launch, and notices of what was left out. A problem is given under its field, with its line."""
    data, lines = _load(content)
    if not isinstance(data, dict):
        raise InvalidInput({FIELD: "A run file is a mapping with `environment` and `config`."})
    if "model" in data and "config" not in data:  # Settings alone, as the docs show them.
        data, lines = {"config": data}, {f"config.{name}": line for name, line in lines.items()}
    try:
        return _launch(data)
    except InvalidInput as error:
        raise InvalidInput(
            {name: _at_line(name, text, lines) for name, text in error.problems.items()}
        ) from None


def _load(content: str | bytes) -> tuple[Any, Lines]:
    if len(content.encode(errors="replace") if isinstance(content, str) else content) > MAX_BYTES:
        raise TooLarge({FIELD: f"A run file has at most {MAX_BYTES // 1024} KiB."})
    try:
        data, lines = load_yaml(content, MAX_VALUES)
    except YamlError as error:
        raise (TooLarge if isinstance(error, TooManyValues) else InvalidInput)({FIELD: str(error)}) from None
    if data is None:
        raise InvalidInput({FIELD: "It is empty. Paste a run file, or choose one."})
    return data, lines


def _at_line(name: str, problem: str, lines: Lines) -> str:
    while name and name not in lines:
        name = name.rpartition(".")[0]
    return f"Line {lines[name]}: {problem}" if name else problem


def _launch(data: dict[Any, Any]) -> tuple[Launch, list[str]]:
    outline = parse(Outline, {"name": "unnamed", **data})
    if outline.checkpoint is not None:
        if outline.kind == Run.Kind.TRAINING:
            raise InvalidInput({"checkpoint": "Only `kind: evaluation` takes one."})
        if not usable(Checkpoint.objects.filter(pk=outline.checkpoint)).exists():
            raise InvalidInput({"checkpoint": f"There is no checkpoint {outline.checkpoint}."})
    mix = _mix(outline)
    launch = outlined(
        config=outline.config,
        mix=mix or [],
        name=outline.name if "name" in data else "",
        kind=outline.kind,
        checkpoint=outline.checkpoint,
        priority=outline.priority,
        grid=outline.grid,
    )
    return launch, [INLINE] if mix is None else []


def _mix(outline: Outline) -> list[MixEntry] | None:
    """None where the file defines an environment."""
    if outline.environments and outline.environment is not None:
        raise InvalidInput({"environments": "Give environment or environments, not both."})
    single = [] if outline.environment is None else [{"environment": outline.environment}]
    listed = [dict(each) for each in outline.environments or ()] or single
    if any(isinstance(each["environment"], dict) for each in listed):
        return None
    try:
        return mix_of(listed) if listed else []
    except InvalidInput as error:
        if single:
            raise InvalidInput({"environment": " ".join(error.problems.values())}) from None
        raise
