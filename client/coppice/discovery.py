"""Finds the instance to talk to, and a token for it."""

import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from coppice.connection import Connection
from coppice.errors import ApiError, CoppiceError

KEPT_TOKEN_SECONDS = 30 * 86_400
TOKEN_COMMAND_SECONDS = 300


def connect(url: str | None, token: str | None, *, patience: float, option: str = "url=") -> Connection:
    """To the instance at `url`, or else to the home's. `option` is how the caller's user gives a URL."""
    token = (token or os.environ.get("COPPICE_TOKEN", "")).strip()
    if not (token.isascii() and token.isprintable()):
        raise CoppiceError("COPPICE_TOKEN holds characters that no token has.")
    if url := url or os.environ.get("COPPICE_URL"):
        if not (host := _host_of(url)):
            raise CoppiceError(f"{option} or COPPICE_URL should look like http://HOST:PORT, not '{url}'.")
        if not token:
            raise CoppiceError(
                f"With {option} or COPPICE_URL, set COPPICE_TOKEN. `coppice token` on the server prints one."
            )
        is_remote = host not in ("127.0.0.1", "localhost", "::1")
        return Connection(url.rstrip("/"), token, use_proxy=is_remote, patience=patience)
    home = Path(os.environ.get("COPPICE_HOME") or "~/.coppice").expanduser().resolve()
    if not (url := _served_at(home)):
        raise CoppiceError(f"No instance is up in {home}. Start one with `coppice up`, or give {option}.")
    return Connection(url, token or _kept_token(home, url), use_proxy=False, patience=patience)


def _host_of(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        return parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        return None


def _served_at(home: Path) -> str | None:
    """The file `url` outlasts a `kill -9`, so it counts only while `coppice up` holds its lock."""
    try:
        url = (home / "url").read_text()
        import fcntl  # Windows has none, and no instance either.

        with (home / "up.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return url
    except (FileNotFoundError, ImportError):
        pass
    return None


def _kept_token(home: Path, url: str) -> str:
    """One token serves every client of a home. It is replaced early, so that none expires during a run."""
    file = home / "secrets" / "run-token"
    is_recent = file.exists() and time.time() - file.stat().st_mtime < KEPT_TOKEN_SECONDS
    if is_recent and (token := file.read_text()):
        with closing(Connection(url, token, use_proxy=False, patience=0)) as connection:
            try:
                connection.request("GET", "projects/", params={"page_size": 1})
                return token
            except ApiError as error:
                if error.status != httpx.codes.UNAUTHORIZED:
                    raise
    token = _new_token(home)
    file.touch(mode=0o600)
    file.write_text(token)
    return token


def _new_token(home: Path) -> str:
    """By the interpreter that `coppice up` noted, since this one may have only the client."""
    noted = home / "python"
    python = noted.read_text() if noted.exists() and Path(noted.read_text()).is_file() else sys.executable
    command = [python, "-P", "-m", "webapp.cli", "token", "--name", "coppice run"]
    variables = {**os.environ, "COPPICE_HOME": str(home)}
    try:
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=TOKEN_COMMAND_SECONDS
        )
        if done.returncode == 0:
            return done.stdout.strip()
        problem = done.stderr.strip()[-1000:]
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    raise CoppiceError(f"{problem}\nNo token could be made. Set COPPICE_TOKEN: `coppice token` prints one.")
