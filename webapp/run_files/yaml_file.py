"""YAML as people expect it: `3e-5` is a number, `no` and dates are text, and a repeated key is an error."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from rollouts.errors import CoppiceError

MAX_VALUES = 1_000_000
"""With every use of an anchor counted, since a few lines of them can stand for billions."""
TAG = "tag:yaml.org,2002:"
# YAML 1.2's spellings. Under PyYAML's own, `010` is 8 and `1:30` is 90.
SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9_]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
Lines = dict[str, int]
"""Each value's line, by its dotted name."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {
        None: [(TAG + name, re.compile(rf"(?:{pattern})\Z")) for name, pattern in SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key must be plain text. Put quotes around a template that starts with {{"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if key.value in lines:
                problem = f"'{key.value}' was already set on line {lines[key.value]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[key.value] = key.start_mark.line + 1
        return node


class YamlError(CoppiceError):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(f"Line {line}: {problem}" if line else problem)
        self.problem, self.line = problem, line


class TooManyValues(YamlError):
    pass


def load_yaml(content: str | bytes, max_values: int = MAX_VALUES) -> tuple[Any, Lines]:
    try:
        loader = _Loader(content)
        if (root := loader.get_single_node()) is None:
            return None, {}
        lines: Lines = {}
        for count, (name, line) in enumerate(_places(root, "")):
            if count == max_values:
                raise TooManyValues(f"It has more than the limit of {max_values:,} values.")
            lines[name] = line
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        since = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise YamlError(
            f"{error.problem}{since}.", error.problem_mark.line + 1 if error.problem_mark else None
        ) from None
    except RecursionError:
        raise YamlError("It is nested too deeply, or an anchor holds itself.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last two: a misused tag.
        raise YamlError(f"It is not valid YAML: {str(error).splitlines()[0]}.") from None


def read_yaml(path: Path) -> Any:
    try:
        return load_yaml(path.read_bytes())[0]
    except OSError as error:
        raise CoppiceError(f"Cannot read {path}: {error.strerror}.") from None
    except YamlError as error:
        raise CoppiceError(f"{path}{f', line {error.line}' if error.line else ''}: {error.problem}") from None


def _places(node: yaml.Node, prefix: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.ScalarNode):
        return
    for index, entry in enumerate(node.value):
        key, value = entry if isinstance(node, yaml.MappingNode) else (None, entry)
        name = f"{prefix}{key.value[:100] if key else index}"
        yield name, (key or value).start_mark.line + 1
        yield from _places(value, f"{name}.")
