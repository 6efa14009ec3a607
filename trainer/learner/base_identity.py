"""Makes sure that a checkpoint is used with the model that it was trained from.

A model from the hub is named by its commit. A folder can be overwritten, so a checkpoint holds its files' checksums.
"""

from pathlib import Path

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, base_of, is_adapter
from rollouts.modeling.files import hub_revision, local_folder
from trainer.store.integrity import CHECKSUMS_FILE, check_whole, checksum
from trainer.store.manifest import FILE, read_manifest

MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "adapter_config.json")
TEXT_FILES = (
    "tokenizer*",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
)
MOST_DEPTH = 100
"""Of adapters on adapters. More than that is a loop."""


def is_checkpoint(folder: Path) -> bool:
    """Anybody can publish a manifest, so one from the hub does not count."""
    return (folder / FILE).exists() and not hub_revision(folder)


def base_checksums(folder: Path) -> dict[str, str]:
    """By file. Those of an adapter's own base begin with `base/`."""
    found: dict[str, str] = {}
    for depth in range(MOST_DEPTH):
        if hub_revision(folder):
            break
        files = (
            file for pattern in MODEL_FILES + TEXT_FILES for file in folder.glob(pattern) if file.is_file()
        )
        found |= {"base/" * depth + file.name: checksum(file) for file in files}
        if not is_adapter(folder):
            break
        folder = adapter_base(folder, weights=False)
    return found


def check_base(checkpoint: Path) -> None:
    manifest = read_manifest(checkpoint)
    name, then = manifest.model, manifest.base_checksums
    if manifest.continues_adapter:  # It needs nothing of its parent.
        name = base_of(checkpoint)[0]
        then = {file.removeprefix("base/"): then[file] for file in then if file.startswith("base/")}
    check_unchanged(name, then, manifest.step)


def folder_checksums(name: str | None) -> dict[str, str]:
    return base_checksums(folder) if name and (folder := local_folder(name)) else {}


def check_unchanged(name: str | None, then: dict[str, str], step: int) -> None:
    """A model that is gone is left to whoever needs it."""
    if not then or not (now := folder_checksums(name)):
        return
    if changed := sorted(file for file in then.keys() | now.keys() if then.get(file) != now.get(file)):
        raise CoppiceError(
            f"The model in {name} has changed since step {step} was trained from it: "
            f"{', '.join(changed[:5])}. Put the original back, and try again."
        )


def check_checkpoint(folder: Path) -> None:
    """Before it is run. All of its weights are its own, unless it is an adapter."""
    check_whole(folder)
    if is_adapter(folder):
        check_base(folder)


def check_if_checkpoint(folder: Path) -> None:
    """For a `model`, which may be a checkpoint or anybody's folder."""
    if (folder / FILE).exists() and (folder / CHECKSUMS_FILE).exists():
        check_checkpoint(folder)
