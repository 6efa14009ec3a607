"""Finds a model's files, in a folder or on the Hugging Face hub."""

import io
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_commits, snapshot_download
from huggingface_hub.errors import HFValidationError
from tqdm import tqdm

from rollouts.errors import CoppiceError
from rollouts.modeling.trust import main_commits, remember_main_commit, trusted_names

# Beside these, weights in safetensors only: the other formats can run code when they load.
WANTED = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]
IGNORED = ["*/*", "consolidated*"]
"""The second is the copy of the weights that Mistral ships for its own library."""
REPORT_SECONDS = 1.0
MOVED_VARIABLE = "_COPPICE_MOVED_FOLDERS"
"""Where folders have gone, as JSON. It is a variable so that a learner's other processes know it too."""
Report = Callable[[str], None]


def model_folder(
    name: str, revision: str | None = None, report: Report | None = None, *, weights: bool = True
) -> Path:
    """The folder with the model's files, downloaded first if need be. Its config and tokenizer need no `weights`."""
    if not (folder := local_folder(name)):
        if name.startswith(("/", ".", "~")):
            raise CoppiceError(f"Model '{name}' was not found: the worker has no such folder.")
        folder = _download(name, revision, report or (lambda _: None), weights)
    if not any((folder / file).exists() for file in ("config.json", "adapter_config.json")):
        raise CoppiceError(f"Model '{name}' is no transformers model: it has no config.json.")
    return folder


def local_folder(name: str) -> Path | None:
    """Where it has moved to comes first, since its old place may now hold something else."""
    moves = json.loads(os.environ.get(MOVED_VARIABLE, "{}"))
    moved = (new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old))
    return next(filter(Path.is_dir, (Path(each).expanduser() for each in (*moved, name))), None)


def hub_revision(folder: Path) -> str | None:
    """The commit that a downloaded folder holds."""
    return folder.name if folder.parent.name == "snapshots" else None


def _download(name: str, revision: str | None, report: Report, weights: bool) -> Path:
    class Progress(tqdm):
        reported = 0.0

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **{**kwargs, "file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> bool:
            if (
                self.unit == "B"
                and self.total
                and self.total > 1e6
                and self.n
                and time.monotonic() > Progress.reported + REPORT_SECONDS
            ):
                Progress.reported = time.monotonic()
                report(f"Downloading {name}: {self.n / 1e6:,.0f} of {self.total / 1e6:,.0f} MB")
            return True

    is_listed = name in trusted_names()
    wanted = WANTED + ["*.safetensors"] * weights + ["*.py"] * is_listed
    try:
        if is_listed and not _is_on_main(name, revision):
            raise CoppiceError(
                f"Model '{name}' is trusted to run code, so only commits of its main branch are loaded. "
                f"Revision '{revision}' is not one."
            )
        folder = Path(
            snapshot_download(
                name, revision=revision, allow_patterns=wanted, ignore_patterns=IGNORED, tqdm_class=Progress
            )
        )
    except HFValidationError:
        raise CoppiceError(
            f"Model '{name}' is neither a folder on the worker nor a valid hub name."
        ) from None
    except OSError as error:
        raise CoppiceError(
            f"Model '{name}' was not found: it is no folder on the worker, and the Hugging Face hub did not "
            f"provide it. Check the name, or set HF_TOKEN on the worker if it is private or gated.\n\n{error}"
        ) from None
    if is_listed:
        remember_main_commit(name, folder.name)
    return folder


def _is_on_main(name: str, revision: str | None) -> bool:
    if revision in (None, "main") or revision in main_commits(name):
        return True
    try:
        return any(commit.commit_id == revision for commit in list_repo_commits(name))
    except Exception as error:  # The hub's client passes on its transport's errors, which are no OSErrors.
        raise CoppiceError(
            f"The hub did not say whether revision '{revision}' of '{name}' is on its main branch.\n\n{error}"
        ) from None
