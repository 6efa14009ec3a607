"""The folder that holds one instance's state."""

import os
import secrets
from pathlib import Path

from filelock import FileLock


def instance_home() -> Path:
    """`COPPICE_HOME`, by default `~/.coppice`. Created for its owner alone if it is missing."""
    home = Path(os.environ.get("COPPICE_HOME") or "~/.coppice").expanduser().resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return home


def stored_secret(home: Path, name: str) -> str:
    """A random secret that is made on first use and stays the same afterwards."""
    folder = home / "secrets"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / name
    with FileLock(folder / ".lock", timeout=10):
        if not path.exists() or not path.stat().st_size:
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32))
        return path.read_text().strip()
