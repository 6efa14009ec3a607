"""YAML as people expect it: `3e-5` is a number, `no` and dates are text, and a repeated key is an error."""

import functools
import re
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


def _values_in(root: yaml.Node) -> int:
    @functools.cache
    def count(node: yaml.Node | tuple[yaml.Node, yaml.Node]) -> int:
        if isinstance(node, tuple):
            return count(node[1])
        return 1 if isinstance(node, yaml.ScalarNode) else 1 + sum(map(count, node.value))

    return count(root)


def read_yaml(path: Path) -> Any:
    try:
        loader = _Loader(path.read_bytes())
        if (root := loader.get_single_node()) is None:
            return None
        if _values_in(root) > MAX_VALUES:
            raise CoppiceError(f"{path} has more than the limit of {MAX_VALUES:,} values.")
        return loader.construct_document(root)
    except OSError as error:
        raise CoppiceError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        since = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise CoppiceError(f"{path}{place}: {error.problem}{since}.") from None
    except RecursionError:
        raise CoppiceError(f"{path} is nested too deeply, or an anchor holds itself.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # The last two: a misused tag.
        raise CoppiceError(f"{path} is not valid YAML: {error}") from None
