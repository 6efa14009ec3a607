"""Writes checkpoints. Each is a folder that `from_pretrained` loads, and appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from rollouts.errors import CoppiceError
from trainer.learner.models import Models
from trainer.learner.optimizer import OptimizerState
from trainer.store.integrity import write_checksums
from trainer.store.manifest import OPTIMIZER_FILE, Manifest, write_manifest


def write(
    models: Models, weights: Mapping[str, Tensor], optimizer: OptimizerState, manifest: Manifest, folder: Path
) -> None:
    """Writes beside `folder`, without waiting for the disk. Only this needs the weights to stay as they are.

    `weights` are the adapter's parameters or else the policy's `state_dict`: whole, which its own may not be.
    """
    with _partial(folder) as partial:
        if models.adapter:
            save_adapter(models, weights, partial)
        else:
            models.policy.module.save_pretrained(partial, state_dict=dict(weights))
        models.tokenizer.save_pretrained(partial)
        if models.policy.vision:
            models.policy.vision.processor.copy_files(partial)
        with (partial / OPTIMIZER_FILE).open(
            "wb"
        ) as file:  # Given a path, torch never says why a write failed.
            torch.save(optimizer, file)
        write_manifest(partial, manifest)


def commit_folder(folder: Path, busy: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
    """Adds its checksums, while `busy`. Then it waits until all is on the disk, and gives it its name."""
    with _partial(folder) as partial:
        with busy():
            write_checksums(partial)
        for path in (*partial.rglob("*"), partial):
            _sync(path)
        partial.rename(folder)
        _sync(folder.parent)
        _sync(folder.parent.parent)  # The first checkpoint has made the folder of them all.


@contextmanager
def _partial(folder: Path) -> Iterator[Path]:
    partial = folder.with_name(f"{folder.name}.partial")
    try:
        yield partial
    except Exception as error:
        shutil.rmtree(partial, ignore_errors=True)
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CoppiceError(f"The checkpoint could not be written to {folder}: {cause}") from error


def save_adapter(models: Models, trained: Mapping[str, Tensor], folder: Path) -> None:
    state = {f"base_model.model.{name}": each for name, each in trained.items()}
    # Left to decide for itself, peft would ask the hub whether the vocabulary has changed.
    models.adapter.save_pretrained(
        folder, state_dict=state, selected_adapters=["default"], save_embedding_layers=False
    )
    (folder / "README.md").unlink(missing_ok=True)


def read_optimizer(folder: Path) -> OptimizerState:
    """Mapped and not read, so that the processes of a node do not each hold all of it."""
    if not (folder / OPTIMIZER_FILE).exists():
        raise CoppiceError(f"The checkpoint in {folder} has no optimizer state, so it cannot be resumed.")
    state: OptimizerState = torch.load(folder / OPTIMIZER_FILE, "cpu", weights_only=True, mmap=True)
    return state


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
