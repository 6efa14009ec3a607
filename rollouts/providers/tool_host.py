"""The side of the `tools` provider that runs in the sandbox, beside the user's code."""

import inspect
import json
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from rollouts.sandbox.images import with_openable_urls
from rollouts.sandbox.values import awaited, json_values

LIFECYCLE = ("reset", "close")


class Host:
    def __init__(self, module: ModuleType, class_name: str | None, functions: list[str]) -> None:
        self._class = getattr(module, class_name) if class_name else None
        self._owner: Any = module
        if self._class:
            methods = inspect.getmembers(self._class, inspect.isroutine)
            functions = [name for name, _ in methods if not name.startswith("_") and name not in LIFECYCLE]
            if not functions:
                raise TypeError(f"class {class_name} has no public method to serve as a tool")
        # An instance that was never initialised is enough to read bound methods' signatures.
        owner = object.__new__(self._class) if self._class else module
        self._tools = {name: getattr(owner, name) for name in functions}
        self._arguments = {name: _arguments_model(name, tool) for name, tool in self._tools.items()}

    def describe(self) -> list[dict[str, Any]]:
        return [_schema(name, tool, self._arguments[name]) for name, tool in self._tools.items()]

    def start(self, task: dict[str, Any]) -> Any:
        """The text or images that `reset` returned, if any."""
        if not self._class:
            return ""
        task = with_openable_urls(task, {})
        self._owner = _call_with_task(self._class, task)
        opening = _call_with_task(self._owner.reset, task) if hasattr(self._owner, "reset") else None
        return opening if isinstance(opening, str) else _with_images(json_values(opening)) or ""

    def call(self, name: str, arguments: dict[str, Any], limit: int) -> tuple[Any, str | None]:
        """The tool's result, and what it raised. Mistakes come back as text, for the model to learn."""
        if name not in self._tools:
            return f"Error: there is no tool named '{name}'. The tools are: {', '.join(self._tools)}.", None
        try:
            checked = self._arguments[name].model_validate(arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return f"Error: {'; '.join(problems)}", None
        raised, fields = None, type(checked).model_fields
        values = {str(fields[field].alias): value for field, value in checked}
        try:
            result = awaited(getattr(self._owner, name)(**values))
            if _with_images(plain := json_values(result)):
                return plain, None
            text = result if isinstance(result, str) else json.dumps(plain, ensure_ascii=False)
        except Exception as error:
            raised = type(error).__name__
            text = f"Error: {raised}: {error}"
        return text[: limit + 1], raised  # Enough for the caller to see that it is too long.

    def finish(self) -> dict[str, Any]:
        """The instance's public attributes and properties, for rewards to read."""
        if not self._class:
            return {}
        properties = [name for name, _ in inspect.getmembers(self._class, inspect.isdatadescriptor)]
        names = [
            name for name in (*getattr(self._owner, "__dict__", {}), *properties) if not name.startswith("_")
        ]
        state = {name: json_values(getattr(self._owner, name, None)) for name in names}
        if hasattr(self._owner, "close"):
            awaited(self._owner.close())
        return state


def _with_images(value: Any) -> Any:
    """A JSON value, if it may hold an image. The collector reads it."""
    return value if re.search(r'"data:image/|"mimeType": "image/', json.dumps(value)) else None


def _call_with_task(function: Callable[..., Any], task: dict[str, Any]) -> Any:
    """Passes the row as `task`, and its columns by name, as far as the function asks for them."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    offered = {**task, "task": task} if "task" in parameters else task
    return awaited(
        function(**{key: value for key, value in offered.items() if takes_any or key in parameters})
    )


def _arguments_model(name: str, tool: Callable[..., Any]) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(inspect.signature(tool, eval_str=True).parameters.values()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            # Aliased, because a parameter may bear a name that pydantic reserves, such as `schema`.
            fields[f"argument_{index}"] = (annotation, Field(default, alias=parameter.name))
    return create_model(name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)


def _schema(name: str, tool: Callable[..., Any], arguments: type[BaseModel]) -> dict[str, Any]:
    """The tool in OpenAI's form, described by its docstring and that docstring's `Args:` section."""
    summary, *sections = re.split(r"^(?:Args|Returns|Raises):\s*$", inspect.getdoc(tool) or "", flags=re.M)
    helps = dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", "".join(sections), flags=re.M))
    schema = arguments.model_json_schema()
    for parameter, details in schema["properties"].items():
        details.pop("title", None)
        if parameter in helps:
            details["description"] = helps[parameter]
    kept = {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}
    return {
        "type": "function",
        "function": {"name": name, "description": summary.strip(), "parameters": kept},
    }
