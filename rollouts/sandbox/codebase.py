"""An environment's files as a worker has them: who sees which, and the interpreter that was built for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr

from rollouts.sandbox.archives import Contents, Entry, blocks_of, check_names
from rollouts.schema import Settings

TASK_FILE = "task.json"
MAX_TEXTS = 1000
MAX_FILES_CHARS = 8 * 2**20
MANIFESTS = ("requirements.txt", "pyproject.toml")


def _texts_by_name(files: Any) -> Any:
    if isinstance(files, str | list):
        raise ValueError(
            "Give each file's text by its name. Paths are for a run file or the Python client, which upload them."
        )
    return {} if files is None else files


def _inside_the_folder(files: dict[str, str]) -> dict[str, str]:
    check_names(files)
    if any(name.partition("/")[0] == TASK_FILE for name in files):
        raise ValueError(f"'{TASK_FILE}' is written for each task. Choose another name.")
    if sum(map(len, files.values())) > MAX_FILES_CHARS:
        raise ValueError(f"The files are over {MAX_FILES_CHARS >> 20} MiB. Upload them as a files_archive.")
    return files


def is_unset(value: object) -> bool:
    """Such a setting is not stored, so that a revision without files equals those of earlier releases."""
    return not value


Files = Annotated[
    dict[str, str],
    Field(max_length=MAX_TEXTS),
    BeforeValidator(_texts_by_name),
    AfterValidator(_inside_the_folder),
]
ArchiveDigest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class Codebase:
    public: Contents = field(default_factory=dict)
    """What an agent or a tool sees."""
    private: Contents = field(default_factory=dict)
    """What only the verifier and rewards see."""
    is_project: bool = False
    """False where there are only a provider's texts. Those build nothing, and shadow no installed package."""
    python: Path | None = None
    """None for the service's own."""

    @property
    def everything(self) -> Contents:
        return {**self.public, **self.private}

    def import_paths(self) -> list[str]:
        """Relative to the files' folder. A folder that was uploaded under its own name may be the project."""
        tops = {name.partition("/")[0] for name in self.public}
        alone = [top for top in tops if len(tops) == 1 and not {top, f"{top}/__init__.py"} & set(self.public)]
        roots = dict.fromkeys([".", *alone, *(str(each.parent) for each in manifests_of(self.public))])
        folders = {str(parent) for name in self.public for parent in PurePosixPath(name).parents} | {"."}
        return [path for root in roots for path in (root, str(PurePosixPath(root, "src"))) if path in folders]


def manifests_of(files: Contents) -> list[PurePosixPath]:
    """Those at the top or, if there is none, those one folder down."""
    found = [path for name in sorted(files) if (path := PurePosixPath(name)).name in MANIFESTS]
    return [each for each in found if len(each.parts) == 1] or [
        each for each in found if len(each.parts) == 2
    ]


def without_copies(files: Mapping[str, Entry], texts: Mapping[str, str]) -> dict[str, Entry]:
    """Less the files that are among `texts` too, under the same name."""
    return {
        name: entry
        for name, entry in files.items()
        if name not in texts
        or entry.info.file_size != len(text := b"".join(blocks_of(texts[name])))
        or b"".join(entry.blocks()) != text
    }


class UsesCodebase(Settings):
    """Settings of code that sees its environment's files, once a job has fetched them."""

    _codebase: Codebase | None = PrivateAttr(None)

    def using(self, codebase: Codebase) -> Self:
        copy = self.model_copy()
        copy._codebase = codebase
        return copy
