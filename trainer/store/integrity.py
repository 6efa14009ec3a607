"""Whether a checkpoint's files, and its base's, are still those that were trained."""

import errno
import functools
import hashlib
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollouts.errors import CoppiceError
from trainer.store.manifest import FILE, OPTIMIZER_FILE, NewerFormat, read_manifest

CHECKSUMS_FILE = "SHA256SUMS"
"""As `sha256sum` writes and checks it."""


def checksum(file: Path) -> str:
    status = file.stat()
    return _checksum(file, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=1024)
def _checksum(file: Path, *_version: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def write_checksums(folder: Path) -> None:
    files = sorted(each for each in folder.rglob("*") if each.is_file() and each.name != CHECKSUMS_FILE)
    lines = (f"{checksum(each)}  {each.relative_to(folder)}\n" for each in files)
    (folder / CHECKSUMS_FILE).write_text("".join(lines))


def damage_of(folder: Path, *, resuming: bool = False) -> str | None:
    """What is wrong with a checkpoint. Only a run that is `resuming` needs the optimizer's state."""
    if not folder.is_dir():
        return "its folder is gone"
    try:
        read_manifest(folder)
    except NewerFormat:
        raise
    except CoppiceError:
        return f"{FILE} is missing or cannot be read"
    if not (folder / CHECKSUMS_FILE).exists():
        return _visible_damage(folder, resuming)
    lines = (folder / CHECKSUMS_FILE).read_text(errors="replace").splitlines()
    expected = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
    if FILE not in expected:
        return f"{CHECKSUMS_FILE} cannot be read"
    for name, digest in expected.items():
        if name == OPTIMIZER_FILE and not resuming:
            continue
        if not (folder / name).is_file():
            return f"{name} is missing"
        try:
            if checksum(folder / name) != digest:
                return f"{name} does not match its checksum"
        except OSError as error:
            if error.errno != errno.EIO:  # Only a bad disk is the checkpoint's fault.
                raise
            return f"{name} cannot be read"
    return None


def _visible_damage(folder: Path, resuming: bool) -> str | None:
    """Of one that was saved without checksums. Both formats show whether a file was cut short."""
    if not (weights := list(folder.glob("*.safetensors"))):
        return "its weights are missing"
    for file in weights:
        try:
            safe_open(file, "numpy")
        except (SafetensorError, OSError):
            return f"{file.name} cannot be read"
    if resuming and not zipfile.is_zipfile(folder / OPTIMIZER_FILE):
        return f"{OPTIMIZER_FILE} is missing or cut short"
    return None


def check_whole(folder: Path) -> None:
    if damage := damage_of(folder):
        raise CoppiceError(f"The checkpoint in {folder} is damaged: {damage}.")
