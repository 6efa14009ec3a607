"""What an environment's `requirements.txt` and `pyproject.toml` ask to have installed."""

import hashlib
import json
import platform
import re
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from charset_normalizer import from_bytes
from packaging.specifiers import SpecifierSet

from rollouts.errors import CoppiceError
from rollouts.sandbox.archives import Contents, Entry, blocks_of
from rollouts.sandbox.codebase import Codebase, manifests_of

MAX_MANIFEST_BYTES = 4 * 2**20
OLDEST_PYTHON = ">=3.10"
"""What the hosts of rewards and tools can run on."""
# Another file, or a package on the disk.
_LOCAL = re.compile(
    r"^\s*(-[rcef]|--(req|con|edit|find)|[./~]|[\w.-]+/|[\w.+-]+\.(whl|zip|tar\.gz)\b)|file:|@\s*\.",
    re.MULTILINE,
)


@dataclass
class Requirements:
    files: dict[str, str | Entry] = field(default_factory=dict)
    """All that the build reads. The interpreter is made again only when these change."""
    manifests: list[PurePosixPath] = field(default_factory=list)
    packages: Sequence[str] = ()
    python_versions: SpecifierSet = field(default_factory=lambda: SpecifierSet(OLDEST_PYTHON))

    @property
    def python(self) -> str:
        """As uv's `--python`: the service's own where that will do."""
        fits = self.python_versions.contains(platform.python_version(), prereleases=True)
        return sys.executable if fits else str(self.python_versions)

    def key(self) -> str:
        # Several machines may share the cache. Each finds a Python other than the service's in its own place.
        base = [sys.base_prefix, sys.version] if self.python == sys.executable else platform.node()
        about = [base, platform.machine(), platform.libc_ver(), self.packages, self.manifests]
        whole = hashlib.sha256(json.dumps(about, default=str).encode())
        for name, content in sorted(self.files.items()):
            whole.update(f"\0{name}\0".encode())
            for block in blocks_of(content):
                whole.update(block)
        return whole.hexdigest()[:24]

    def add(self, files: Contents, folder: str, *, is_private: bool = False) -> None:
        for path in manifests_of(files):
            text, read = _text(files[str(path)], path), [str(path)]
            if path.suffix == ".toml":
                if (is_local := self._read_pyproject(text, path)) is None:
                    continue
                read += filter(files.__contains__, [str(path.with_name("uv.lock"))])
            else:
                is_local = bool(_LOCAL.search(re.sub(r"(^|\s)#.*", "", text)))
            if is_local and is_private:
                raise CoppiceError(
                    f"The verifier's {path} may only name packages of an index, and no other files: "
                    "the agent shares the interpreter, and would see them there."
                )
            self.files |= {f"{folder}/{name}": files[name] for name in (files if is_local else read)}
            self.manifests.append(folder / path)

    def _read_pyproject(self, text: str, path: PurePosixPath) -> bool | None:
        """Whether it depends on other files. None if it only holds tools' settings."""
        try:
            content = tomllib.loads(text)
            project, tool = content.get("project", {}), content.get("tool", {})
            self.python_versions &= SpecifierSet(project.get("requires-python", ""))
            if not project:
                return True if "poetry" in tool else None
            uv: Any = tool.get("uv", {})
            is_dynamic = "dependencies" in project.get("dynamic", [])
            names_paths = re.search(r'"(path|workspace|find-links)"|file:', json.dumps(uv, default=str))
            return bool(
                is_dynamic or names_paths or _LOCAL.search("\n".join(project.get("dependencies", [])))
            )
        except (ValueError, TypeError, AttributeError) as error:
            raise CoppiceError(f"{path} cannot be read: {error}.") from None


def requirements_of(codebase: Codebase, packages: Sequence[str] = ()) -> Requirements | None:
    """None if the files ask for nothing. `packages` are then not installed either."""
    requirements = Requirements(packages=packages)
    if codebase.is_project:
        requirements.add(codebase.public, "files")
        own = {
            name: each
            for name, each in codebase.private.items()
            if not _same(each, codebase.public.get(name))
        }
        requirements.add(own, "verifier", is_private=True)
    return requirements if requirements.manifests else None


def _same(one: str | Entry, other: str | Entry | None) -> bool:
    if isinstance(one, Entry) and isinstance(other, Entry):
        return one.info.CRC == other.info.CRC
    return one == other


def _text(content: str | Entry, path: PurePosixPath) -> str:
    if isinstance(content, str):
        return content.removeprefix("\ufeff")
    if content.info.file_size > MAX_MANIFEST_BYTES:
        raise CoppiceError(f"{path} is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB.")
    # PowerShell's `pip freeze > requirements.txt` writes UTF-16.
    found = from_bytes(
        b"".join(content.blocks()), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    return str(found or "").removeprefix("\ufeff")
