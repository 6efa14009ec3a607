"""Functions and classes as a module that a worker can run: their source, with all that they refer to."""

import __future__

import ast
import builtins
import inspect
import linecache
import re
import symtable
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from coppice.errors import CoppiceError
from coppice.references import (
    CannotTravel,
    Places,
    import_of,
    is_own,
    literal_of,
    module_imports,
    project_import_of,
)

Node = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class Written:
    """A function or a class of the user's own."""

    text: str
    node: Node
    namespace: dict[str, Any]


def source_of(wanted: Sequence[Any], place: str, files: Places | None = None) -> str:
    """`files` is None if the environment has none. Otherwise the user's own modules are taken to be among them."""
    module = _Module(files, wanted)
    for each in wanted:
        name = getattr(each, "__name__", type(each).__name__)
        try:
            module.define(name, each)
        except CannotTravel as problem:
            raise CoppiceError(f"{place}: {name} cannot be sent to a worker. {problem}") from None
    return module.text({each.__name__ for each in wanted})


class _Module:
    def __init__(self, files: Places | None, wanted: Sequence[Any]) -> None:
        self._has_files, self._places = files is not None, files or {}
        self._homes = {"__main__", *(getattr(each, "__module__", None) for each in wanted)}
        """These are never imported, since a script would launch its run again."""
        self._bound: dict[str, Any] = {}
        self._imports: set[str] = set()
        self._values: list[str] = []
        self._definitions: dict[str, tuple[str, list[str]]] = {}
        """Each one's text, and the names that must come before it."""
        self._postpones = False

    def define(self, name: str, value: Any) -> None:
        if not self._is_new(name, value):
            return
        written = _written(value)
        if name != written.node.name:
            self.define(written.node.name, value)
            self._definitions[name] = f"{name} = {written.node.name}", [written.node.name]
            return
        self._postpones |= written.namespace.get("annotations") is __future__.annotations
        for used, is_needed in _global_names(written).items():
            if used in written.namespace and used != name and not used.startswith("__"):
                self._refer(used, written)
            elif used == "__file__":
                folder = Path(written.namespace.get(used, "")).resolve().parent
                if self._places.get(folder) != PurePosixPath():  # There a worker's `__file__` lies.
                    raise CannotTravel(f"{name} uses `__file__`. Give its folder as `files`.")
            elif is_needed and used != name and not hasattr(builtins, used):
                raise CannotTravel(f"{name} uses `{used}`, which is not defined at the top of its module.")
        self._definitions[name] = written.text, list(_evaluated_at_once(written.node))

    def _refer(self, name: str, user: Written) -> None:
        value = user.namespace[name]
        try:
            if inspect.ismodule(value):
                self._is_new(name, value)
                self._imports.update(module_imports(name, value, user.node, self._has_files))
            elif is_own(value):
                may_import = value.__module__ not in self._homes
                if not (may_import and (statement := project_import_of(name, value, self._places))):
                    self.define(name, value)
                elif self._is_new(name, value):
                    self._imports.add(statement)
            elif self._is_new(name, value):
                if statement := import_of(name, value):
                    self._imports.add(statement)
                else:
                    self._values.append(f"{name} = {literal_of(value, self._places)}")
        except CannotTravel as problem:
            raise CannotTravel(f"{user.node.name} uses `{name}`. {problem}") from None

    def _is_new(self, name: str, value: Any) -> bool:
        if name in self._bound and self._bound[name] is not value:
            raise CannotTravel(f"Two different things are named `{name}`. Rename one.")
        is_new = name not in self._bound
        self._bound[name] = value
        return is_new

    def text(self, wanted: set[str]) -> str:
        ordered: list[str] = []
        left = dict(self._definitions)

        def place(name: str) -> None:
            if name in left:
                text, before = left.pop(name)
                for each in before:
                    place(each)
                # The server takes for a tool every public name that a definition was the last to bind.
                is_hidden = name in wanted or name.startswith("_") or text.startswith(f"{name} = ")
                ordered.append(text if is_hidden else f"{text}\n\n\n{name} = {name}  # Only a helper.")

        for name in self._definitions:
            place(name)
        imports = ["from __future__ import annotations"] * self._postpones + sorted(self._imports)
        return "\n\n\n".join(filter(None, ["\n".join(imports), "\n".join(self._values), *ordered])) + "\n"


def _written(value: Any) -> Written:
    inner = value if inspect.isclass(value) or inspect.ismethod(value) else inspect.unwrap(value)
    if not (inspect.isfunction(inner) or inspect.isclass(inner)):
        raise CannotTravel(f"It is a {type(inner).__name__}. Write a plain function that calls it.")
    if inner.__name__ == "<lambda>":
        raise CannotTravel("It is a lambda. Write it with `def`.")
    functions = [inner] if inspect.isfunction(inner) else list(_methods(inner))
    for function in functions:
        if closed := [
            name for name in function.__code__.co_freevars if name not in ("__class__", inner.__name__)
        ]:
            raise CannotTravel(
                f"It is a closure over `{closed[0]}`. Define both at the top of a module or a notebook's cell."
            )
    text, node = _located(inner, functions)
    if inner is not value and not node.decorator_list:
        raise CannotTravel("It was wrapped after it was defined. Apply the wrapper with @ instead.")
    namespace = functions[0].__globals__ if functions else vars(sys.modules[inner.__module__])
    if inspect.isfunction(inner) and not isinstance(node, ast.ClassDef):
        _check_defaults(inner, node.args, namespace)
    return Written(text, node, namespace)


def _methods(owner: type) -> Iterator[Any]:
    """Those that were written in its body, and not made by `dataclass` or the like."""
    for member in vars(owner).values():
        member = getattr(member, "fget", None) or getattr(member, "__func__", member)
        member = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.isfunction(member) and member.__code__.co_qualname.startswith(f"{owner.__qualname__}."):
            yield member


def _located(value: Any, functions: list[Any]) -> tuple[str, Node]:
    """A method says where its class is. `inspect` cannot in a notebook, which has no file."""
    kinds = ast.ClassDef if inspect.isclass(value) else ast.FunctionDef | ast.AsyncFunctionDef
    line = functions[0].__code__.co_firstlineno if functions else getattr(value, "__firstlineno__", None)
    module = sys.modules.get(value.__module__)
    if functions:
        sources = ["".join(linecache.getlines(functions[0].__code__.co_filename, functions[0].__globals__))]
    elif file := getattr(module, "__file__", None):
        sources = ["".join(linecache.getlines(file))]
    else:
        sources = getattr(module, "In", [])[::-1]  # IPython's cells.
    for source in sources:
        try:
            nodes = [each for each in ast.walk(ast.parse(source)) if isinstance(each, kinds)]
        except SyntaxError:
            continue
        found: list[Any] = [each for each in nodes if getattr(each, "name", "") == value.__name__]
        found = [each for each in found if not line or _first_line(each) <= line <= each.end_lineno]
        if len(found) > 1:
            raise CannotTravel(f"Its module defines `{value.__name__}` more than once. Rename one.")
        if found:
            node = found[0]
            lines = source.split("\n")[_first_line(node) - 1 : node.end_lineno]
            # Taking the indentation off would change a string of several lines.
            return ast.unparse(node) if node.col_offset else "\n".join(lines), node
    raise CannotTravel("Its source cannot be found. Define it in a file or a notebook, and load that again.")


def _first_line(node: Node) -> int:
    return min(each.lineno for each in (node, *node.decorator_list))


def _check_defaults(function: Any, arguments: ast.arguments, namespace: dict[str, Any]) -> None:
    """A default is evaluated again on the worker, so a variable in it must not have moved on, as a loop's does."""
    nodes = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for node, value in zip(nodes, values, strict=False):
        if isinstance(node, ast.Name) and repr(namespace.get(node.id, value)) != repr(value):
            raise CannotTravel(f"`{node.id}` has changed since it became a default. Write the value there.")


def _global_names(written: Written) -> dict[str, bool]:
    """Each with whether it is needed. One that only an annotation has may be there for type checkers alone."""
    names = dict.fromkeys(_annotated_names(written.node), False)
    tables = [
        top := symtable.symtable(f"from __future__ import annotations\n{written.text}", "<source>", "exec")
    ]
    for table in tables:
        tables.extend(table.get_children())
        for symbol in table.get_symbols():
            name, is_outer = symbol.get_name(), table is top or symbol.is_global()
            if symbol.is_referenced() and is_outer:
                names[name] = names.get(name, True)
            elif symbol.is_referenced() and table.get_type() == "class":
                names.setdefault(name, False)  # As in `limit = limit`.
    return names


def _annotated_names(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        for annotation in filter(None, (getattr(each, "annotation", None), getattr(each, "returns", None))):
            if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
                yield from re.findall(r"(?<![\w.])\w+", annotation.value)
            yield from (part.id for part in ast.walk(annotation) if isinstance(part, ast.Name))


def _evaluated_at_once(node: ast.AST) -> Iterator[str]:
    """The names in decorators, bases, signatures and a class's body."""
    if isinstance(node, ast.Name):
        yield node.id
    later = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if child not in later:
            yield from _evaluated_at_once(child)
