"""How a worker gets what a function refers to: by an import, or as a literal."""

import ast
import functools
import inspect
import logging
import math
import os
import re
import site
import sys
import sysconfig
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath, PurePosixPath
from types import ModuleType
from typing import Any

SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
MIN_SECRET_LENGTH = 8
Places = Mapping[Path, PurePosixPath]
"""Where on a worker each file and folder will be that is uploaded with the environment."""


class CannotTravel(Exception):
    """Says why, and what to do."""


@functools.cache
def _library_folders() -> list[Path]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(each).resolve() for each in folders]


def _is_installed(module_name: str | None) -> bool:
    module = sys.modules.get((module_name or "__main__").partition(".")[0])
    if module is None or module.__name__ == "__main__":
        return False
    if not (where := getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), None)):
        return module.__name__ in sys.stdlib_module_names
    path = Path(where).resolve()
    return "site-packages" in path.parts or any(map(path.is_relative_to, _library_folders()))


def is_own(value: Any) -> bool:
    """A function or a class that the user wrote, and that a worker therefore cannot import."""
    is_definition = inspect.isclass(value) or (callable(value) and inspect.isfunction(inspect.unwrap(value)))
    return is_definition and not _is_installed(value.__module__)


def module_imports(name: str, module: ModuleType, user: ast.AST, has_files: bool) -> Iterator[str]:
    """With the submodules that `user` reaches through it, which importing a package need not load."""
    if not (has_files or _is_installed(module.__name__)):
        raise CannotTravel(
            "It is a module of your own. Send it in `files`, or import its functions with `from ... import`."
        )
    yield f"import {name}" if name == module.__name__ else f"import {module.__name__} as {name}"
    for node in ast.walk(user):
        if isinstance(node, ast.Attribute) and (dotted := ast.unparse(node)).startswith(f"{name}."):
            full = module.__name__ + dotted.removeprefix(name)
            if getattr(sys.modules.get(full), "__name__", None) == full:
                yield f"import {full}" if name == module.__name__ else f"__import__({full!r})"


def import_of(name: str, value: Any) -> str | None:
    """From the shortest path that has it, since a library's inner modules change between versions."""
    # A function such as `random.random` is a method of a hidden object.
    home = getattr(value, "__module__", None) or type(getattr(value, "__self__", value)).__module__
    if not isinstance(home, str) or not _is_installed(home):
        return None
    parts = home.split(".")
    packages = [parts[0].lstrip("_"), *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    for package in packages:
        for original in (getattr(value, "__name__", name), name):
            if vars(sys.modules.get(package, object)).get(original, CannotTravel) is value:
                return f"from {package} import {original}" + ("" if original == name else f" as {name}")
    return None


def project_import_of(name: str, value: Any, places: Places) -> str | None:
    """For a function or a class of an uploaded module, which may need its own file's place and its objects."""
    module, original = sys.modules.get(value.__module__), getattr(value, "__name__", name)
    if not (file := getattr(module, "__file__", None)) or getattr(module, original, None) is not value:
        return None
    place = places.get(Path(file).resolve(), "")
    if not re.fullmatch(rf"(src/)?{value.__module__.replace('.', '/')}(/__init__)?\.py", str(place)):
        return None  # A worker would not find it under this name.
    return f"from {value.__module__} import {original}" + ("" if original == name else f" as {name}")


def literal_of(value: Any, places: Places, within: tuple[int, ...] = ()) -> str:
    """An expression for the value as it is now."""
    kind = type(value)
    if kind is str:
        _refuse_secret(value)
    if place := _place_of(value, places):  # This machine's path is missing on a worker, or is not pinned.
        path = f"__import__('pathlib').Path(__file__).parent.joinpath({str(place)!r})"
        return f"str({path})" if kind is str else path
    if value is None or kind in (bool, int, str, bytes, range):
        return repr(value)
    if kind is float:
        return repr(value) if math.isfinite(value) else f"float('{value}')"
    if kind is re.Pattern:
        return f"__import__('re').compile({value.pattern!r}, {int(value.flags)})"
    if isinstance(value, PurePath):
        return f"__import__('pathlib').Path({str(value)!r})"
    if inspect.isclass(value) and value.__module__ == "builtins":
        return value.__name__
    if isinstance(value, logging.Logger):
        return f"__import__('logging').getLogger({value.name!r})"
    if typing.get_origin(value):  # An alias, such as `Mode = Literal["fast", "exact"]`.
        with suppress(Exception):
            text = re.sub(r"(?<![\w.])typing\.", "__import__('typing').", repr(value))
            if eval(text, {}) == value:
                return text
    if kind not in (list, tuple, set, frozenset, dict) or id(value) in within:
        raise CannotTravel(
            f"It holds a {kind.__name__}, and only plain data can be sent. Make it inside the function."
        )
    part = functools.partial(literal_of, places=places, within=(*within, id(value)))
    if kind is dict:
        return "{" + ", ".join(f"{part(key)}: {part(each)}" for key, each in value.items()) + "}"
    parts = [part(each) for each in value]
    if kind is list:
        return f"[{', '.join(parts)}]"
    # A set is sorted, so that the same code has the same fingerprint in every process.
    return f"{kind.__name__}([{', '.join(parts if kind is tuple else sorted(parts))}])"


def _place_of(value: Any, places: Places) -> PurePosixPath | None:
    """Text counts as a path only if it is absolute."""
    if places and isinstance(value, PurePath | str):
        with suppress(OSError, ValueError):
            if isinstance(value, PurePath) or Path(value).is_absolute():
                return places.get(Path(value).resolve())
    return None


def _refuse_secret(text: str) -> None:
    """The code is shown to everyone in the project."""
    if len(text) < MIN_SECRET_LENGTH:
        return
    for variable, secret in _secrets():
        if secret in text:
            raise CannotTravel(
                f"It holds the value of {variable}. Give that in `secrets`, and read os.environ in the function."
            )


def _secrets() -> Iterator[tuple[str, str]]:
    for variable in filter(SECRET_NAME.search, os.environ):
        if len(os.environ[variable]) >= MIN_SECRET_LENGTH:
            yield variable, os.environ[variable]
