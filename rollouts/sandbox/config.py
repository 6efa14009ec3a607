"""Settings for users' code, and checks that need not run it."""

import ast
from types import UnionType
from typing import Annotated

from pydantic import AfterValidator, Field

from rollouts.schema import Settings


def _compiles(code: str) -> str:
    code = code.removeprefix("\ufeff")
    try:
        compile(code, "<code>", "exec", dont_inherit=True)
    except SyntaxError as error:
        where = f"line {error.lineno}: " if error.lineno else ""
        raise ValueError(f"The code does not compile: {where}{error.msg}.") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"The code does not compile: {error or 'it is nested too deeply'}.") from None
    return code


PythonCode = Annotated[str, Field(max_length=500_000), AfterValidator(_compiles)]
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


class Limits(Settings):
    timeout: float = Field(30, gt=0, le=86_400)
    """Seconds that one call may take before its process is killed."""
    memory_mb: int = Field(2048, ge=64)
    """Memory that one process may allocate, in MiB."""


def _absolute(path: str) -> str:
    if not path.startswith(("/", "~/")) or "\0" in path:
        raise ValueError("Give an absolute path on the worker, or one that begins with ~/.")
    return path


HostPath = Annotated[str, Field(max_length=4096), AfterValidator(_absolute)]


class Exposure(Settings):
    """What isolated code may reach, besides the system's programs and its interpreter."""

    mounts: list[HostPath] = Field([], max_length=64)
    """Files and folders of the worker that it may read, under the same paths."""
    network: bool = False
    """Let it use the worker's network, with every service that listens there."""


class SandboxSettings(Exposure):
    """What a sandboxed command may reach and use."""

    python: HostPath | None = None
    """What `python` runs, with its packages and programs. By default, the project's interpreter or the service's."""
    memory_mb: int = Field(2048, ge=16, le=2**24)
    """Memory that all of its processes may hold together, in MiB."""
    max_processes: int = Field(512, ge=1, le=100_000)
    """The most processes and threads at once."""
    max_file_mb: int = Field(1024, ge=1, le=2**24)
    """The largest file that it may write, in MiB."""


def top_level_names(code: str) -> dict[str, ast.stmt]:
    """What the code's own top level defines, assigns or imports, by name."""
    names: dict[str, ast.stmt] = {}
    for node in ast.parse(code).body:
        if isinstance(node, FunctionNode | ast.ClassDef):
            names[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names.update({target.id: node for target in targets if isinstance(target, ast.Name)})
        elif isinstance(node, ast.ImportFrom):
            names.update({alias.asname or alias.name: node for alias in node.names})
    return names


def public_definitions(code: str, kind: type | UnionType = FunctionNode) -> dict[str, ast.stmt]:
    names = top_level_names(code).items()
    return {name: node for name, node in names if isinstance(node, kind) and not name.startswith("_")}
