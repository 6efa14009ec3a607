"""Writes to and removes a folder in which untrusted code has been at work."""

import asyncio
import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from rollouts.errors import InfrastructureError
from rollouts.sandbox.archives import Contents, blocks_of
from rollouts.sandbox.running import despite_cancellation


@contextlib.asynccontextmanager
async def private_folder() -> AsyncIterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix="coppice-sandbox-"))
    except OSError as error:
        raise InfrastructureError(f"The sandbox's folder cannot be made: {error.strerror}.") from None
    try:
        yield folder
    finally:
        await despite_cancellation(asyncio.to_thread(remove, folder))


def write_files(root: Path, files: Contents, owner: int | None, *, read_only: bool = False) -> None:
    """Whatever stands in a file's way is removed and never followed, so no link can redirect a write.

    Nothing may be running in the folder. A text that begins with `#!` is made executable.
    """
    for name, content in files.items():
        *parents, last = Path(name).parts
        folder = root
        for parent in parents:
            folder = make_folder(folder / parent, owner)
        remove(folder / last)
        with (folder / last).open("xb") as file:
            file.writelines(blocks_of(content))
        is_executable = content.startswith("#!") if isinstance(content, str) else content.is_executable
        _hand_over(folder / last, (0o555 if is_executable else 0o444) | (0 if read_only else 0o200), owner)


async def unpack_files(root: Path, files: Contents, owner: int | None, *, read_only: bool = False) -> None:
    """As `write_files`, but an archive's, which may be large, do not hold up the event loop."""
    if all(isinstance(each, str) for each in files.values()):
        return write_files(root, files, owner, read_only=read_only)
    writing = asyncio.ensure_future(asyncio.to_thread(write_files, root, files, owner, read_only=read_only))
    await despite_cancellation(writing)  # Or it would write on while the folder is removed.
    return writing.result()


def make_folder(path: Path, owner: int | None) -> Path:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        path.mkdir()
    _hand_over(path, 0o755, owner)
    return path


def remove(path: Path) -> None:
    try:
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()
    except (OSError, RecursionError):
        if os.path.lexists(path):  # These cope with folders that are locked, or nested very deeply.
            for command in (["chmod", "-R", "u+rwx"], ["rm", "-rf"]):
                subprocess.run([*command, path], stderr=subprocess.DEVNULL, check=False)


def _hand_over(path: Path, mode: int, owner: int | None) -> None:
    path.chmod(mode)
    if owner is not None:
        os.chown(path, owner, owner)
