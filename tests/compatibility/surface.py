"""Describes all that a user's program can depend on.

It names only the modules that are promised to stay, and finds the rest by its shape. Signatures, commands and
run files are written as JSON schemas, so that `narrowing.py` judges them as it does the REST API.
"""

import ast
import dataclasses
import gc
import hashlib
import inspect
import json
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import typer
from channels.routing import URLRouter
from django.apps import apps
from django.contrib.admindocs.views import simplify_regex
from django.db.migrations.loader import MigrationLoader
from django.urls import get_resolver
from drf_spectacular.generators import SchemaGenerator
from pydantic import BaseModel
from typer.testing import CliRunner

import coppice
import rollouts
from webapp.celery import app as celery
from webapp.cli import app as command_line

ROOT = Path(rollouts.__file__).parents[1]
PACKAGES = ("client", "rollouts", "trainer", "webapp")
VARIABLE = r"COPPICE_[A-Z_]+|DATABASE_URL|REDIS_URL"
# Only Coppice's own processes pass these to each other.
PRIVATE_VARIABLES = {"COPPICE_GATEWAY_ORIGIN", "COPPICE_STARTED_BY", "COPPICE_WATCHDOG"}
# What deployments, containers and users' vLLM servers name, with the attribute that they use.
MODULES = {
    "webapp.asgi": "application",
    "webapp.celery": "app",
    "webapp.cli": "app",
    "webapp.settings": "DATABASES",
}
SCRIPTS = {
    "webapp/workers/check.py": 'if __name__ == "__main__"',
    "rollouts/engines/vllm/guest/coppice_worker.py": "class WeightUpdates",
}
JSON_TYPES = {
    NoneType: "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    Path: "string",
    list: "array",
    Sequence: "array",
    dict: "object",
    Mapping: "object",
}


def openapi():
    return json.loads(json.dumps(SchemaGenerator().get_schema(public=True), default=str))


def surface():
    """All but the REST API, whose schema also has the settings and the metrics of a step."""
    texts = _texts_in_source()
    described = {
        "names": {
            "URL": sorted(set(_urls(get_resolver().url_patterns))),
            "websocket": sorted(set(_websockets())),
            "variable": _variables(texts),
            "app label": sorted(app.label for app in _our_apps()),
            "entry point": sorted(_entry_points(texts)),
        },
        "migrations": _migrations(),
        "calls": {**dict(commands(typer.main.get_command(command_line), "coppice")), **_tasks()},
        "run file": _run_file(),
        "python": {name: public(getattr(rollouts, name)) for name in rollouts.__all__}
        | {f"coppice.{name}": public(getattr(coppice, name)) for name in coppice.__all__},
    }
    return json.loads(json.dumps(described))


def _urls(patterns, prefix=""):
    for each in patterns:
        route = prefix + simplify_regex(each.pattern.regex.pattern).lstrip("/").replace("\\", "")
        if hasattr(each, "url_patterns"):
            yield from _urls(each.url_patterns, route)
        elif not route.startswith("admin/") or (each.name or "").endswith("_changelist"):
            yield "/" + re.sub("<.*?>", "*", route)  # A parameter's name is not part of a URL.


def _websockets():
    import_module("webapp.asgi")
    for router in [each for each in gc.get_objects() if type(each) is URLRouter]:
        yield from (url for url in _urls(router.routes) if url != "/")


def _texts_in_source():
    """Whole string literals, so a variable that only a message or a comment mentions does not count."""
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _variables(texts):
    compose = "".join(path.read_text() for path in (ROOT / "docker").glob("compose*.yaml"))
    read = {text for text in texts if re.fullmatch(VARIABLE, text)} - PRIVATE_VARIABLES
    return sorted(read | {f"{name} in Compose" for name in re.findall(rf"\$\{{({VARIABLE})", compose)})


def _our_apps():
    return [app for app in apps.get_app_configs() if app.name.startswith("webapp.")]


def _entry_points(texts):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"{name} = {target}" for name, target in project["scripts"].items())
    yield from (f"{project['name']}[{extra}]" for extra in project["optional-dependencies"])
    yield from texts & {"coppice.providers"}
    yield from (f"{name}:{used}" for name, used in MODULES.items() if hasattr(import_module(name), used))
    for name, line in SCRIPTS.items():
        if (ROOT / name).exists() and line in (ROOT / name).read_text():
            yield name


def _migrations():
    """Loading them also shows that what they import is still there."""
    labels = {app.label for app in _our_apps()}
    return {
        f"{label}.{name}": hashlib.sha256(Path(inspect.getfile(type(migration))).read_bytes()).hexdigest()
        for (label, name), migration in sorted(MigrationLoader(None).disk_migrations.items())
        if label in labels
    }


def commands(command, name):
    properties, required = {}, []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        spellings = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts
        facts = {"default": each.default, "minimum": each.min, "maximum": each.max, "x-variable": each.envvar}
        schema = _type(each.type_descriptor.annotation) | {k: v for k, v in facts.items() if v is not None}
        properties |= dict.fromkeys([*spellings, *each.secondary_opts], {"default": None} | schema)
        required += spellings[:1] * each.required
    yield name, {"type": "object", "properties": properties, "required": required}
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def _tasks():
    """A message may wait in the broker across an upgrade. It has its arguments by position."""
    celery.loader.import_default_modules()
    tasks = {}
    for name, task in celery.tasks.items():
        if not name.startswith("celery."):
            signature = _parameters(task.run)
            places = {each: f"argument {at}" for at, each in enumerate(signature["x-order"], 1)}
            tasks[f"Celery task {name}"] = {
                "type": "object",
                "properties": {place: signature["properties"][each] for each, place in places.items()},
                "required": [places.get(each, each) for each in signature["required"]],
            }
    return tasks


def _run_file():
    CliRunner().invoke(command_line, ["run", str(ROOT / "missing.yaml")])  # It imports the schemas.

    def with_keys(*keys):
        [model] = [each for each in _subclasses(BaseModel) if each.model_fields.keys() >= set(keys)]
        return model.model_json_schema()

    environment = with_keys("dataset", "secrets", "provider")
    # Its other keys are an environment's settings, and the OpenAPI schema has what lies within those.
    own = ("name", "dataset", "eval_dataset", "secrets")
    environment["properties"] = {k: v if k in own else {} for k, v in environment["properties"].items()}
    return {
        "run file": _inlined(with_keys("environments", "config")),
        "run file's environment": _inlined(environment),
    }


def _subclasses(base):
    return {each for child in base.__subclasses__() for each in {child} | _subclasses(child)}


def _inlined(node, definitions=None):
    """Without references or titles, which hold the names of private classes."""
    if isinstance(node, list):
        return [_inlined(each, definitions) for each in node]
    if not isinstance(node, dict):
        return node
    definitions = node.get("$defs", definitions)
    if "$ref" in node:
        return _inlined(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {
        k: _inlined(v, definitions) for k, v in node.items() if k not in ("$defs", "title", "description")
    }


def public(value):
    if get_origin(value) or not inspect.isclass(value):
        return {"bases": [], "abstract": [], "calls": {}, "values": {"alias": _type(value)}}
    ours = [base for base in value.__mro__ if base.__module__.startswith(PACKAGES)]
    hints = {name: hint for base in reversed(ours) for name, hint in _hints(base).items()}
    members = {name: member for base in reversed(ours) for name, member in vars(base).items()}
    calls, values = {}, {}
    if inspect.isfunction(members.get("__init__")):
        calls["__init__"] = _parameters(value.__init__, hints if dataclasses.is_dataclass(value) else None)
    for name in sorted(hints.keys() | members.keys()):
        member = members.get(name)
        if name.startswith(("_", "model_")):
            continue
        if inspect.isfunction(member):
            calls[name] = _parameters(member) | {"x-async": inspect.iscoroutinefunction(member)}
            values[f"{name}()"] = _type(_hints(member).get("return", Any))
        elif isinstance(member, property):
            values[name] = _type(_hints(member.fget).get("return", Any))
        else:
            values[name] = _type(hints.get(name, Any))
    return {
        "bases": sorted({_type(base)["type"] for base in value.__mro__[1:]} - {"private", "ABC"}),
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "calls": calls,
        "values": values,
    }


def _parameters(function, hints=None):
    hints = hints or _hints(function)
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    properties = {each.name: _type(hints.get(each.name, Any)) for each in given}
    for each in given:
        if each.default is not each.empty:
            properties[each.name]["default"] = repr(each.default)
    named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {
        "type": "object",
        "properties": properties,
        "required": [each.name for each in named if each.default is each.empty],
        "x-order": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
    }


class Private:
    """Stands for a class that is imported only for type checkers."""


def _hints(owner, **unknown):
    try:
        return get_type_hints(owner, vars(sys.modules[owner.__module__]) | unknown)
    except NameError as error:
        return _hints(owner, **unknown, **{error.name: getattr(rollouts, error.name, Private)})


def _type(hint):
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return {}
    if isinstance(hint, list):  # A callable's parameters.
        return {"type": "array", "prefixItems": [_type(each) for each in hint]}
    if origin in (Union, UnionType):
        return {"anyOf": [_type(each) for each in arguments]}
    if origin is Literal:
        return _type(type(arguments[0])) | {"enum": list(arguments)}
    name = getattr(origin, "__name__", str(origin))
    if origin is Private or (
        getattr(origin, "__module__", "").startswith(PACKAGES) and name not in rollouts.__all__
    ):
        name = "private"  # It may be renamed.
    within = {"prefixItems": [_type(each) for each in arguments]} if arguments else {}
    return {"type": JSON_TYPES.get(origin, name), **within}
