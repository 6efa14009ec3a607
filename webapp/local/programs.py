"""Finds the servers' programs, and bubblewrap: installed ones first, then conda-forge's."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from rollouts.errors import CoppiceError
from webapp.local.account import Account
from webapp.local.conda import conda_programs
from webapp.local.support import tell

OLDEST_POSTGRES = 14  # Django's requirement.
OLDEST_BROKER = 6  # The first to speak RESP3, as redis-py does.
CONDA_POSTGRES = 18
CONDA_VALKEY = 9

# Debian, Red Hat and Homebrew keep the server off the PATH.
VERSIONED_POSTGRES_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
)


def postgres_programs(account: Account, major: int | None) -> Path:
    """The folder with `postgres` and `initdb`: of version `major`, or of any that will do for new data."""
    versioned = [folder for pattern in VERSIONED_POSTGRES_FOLDERS for folder in Path("/").glob(pattern)]
    for server in _installed("postgres", [*_path_folders(), *sorted(versioned, reverse=True)]):
        found = _major_version(server, account)
        if (found == major if major else found >= OLDEST_POSTGRES) and (server.parent / "initdb").exists():
            return server.parent
    wanted = f"{major}, which made this instance's data," if major else f"{OLDEST_POSTGRES} or newer,"
    advice = f"install Postgres {wanted} or set DATABASE_URL"
    return conda_programs("postgresql", major or CONDA_POSTGRES, advice)


def broker_program() -> Path:
    for name in ("valkey-server", "redis-server"):
        for server in _installed(name, _path_folders(), resolve=False):
            if _major_version(server, Account.current()) >= OLDEST_BROKER:
                return server
    advice = "install Valkey or Redis, or set REDIS_URL"
    return conda_programs("valkey-server", CONDA_VALKEY, advice) / "valkey-server"


def provide_bubblewrap() -> None:
    """Puts it on our PATH, for the agents' sandbox. A failure is only reported: most environments need none."""
    if sys.platform != "linux" or shutil.which("bwrap"):
        return
    try:
        folder = conda_programs("bubblewrap", 0, "install bubblewrap if you want to train agents")
    except CoppiceError as error:
        tell(str(error))
    else:
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(folder)])


def _path_folders() -> list[Path]:
    return [Path(folder).absolute() for folder in os.get_exec_path() if folder]


def _installed(name: str, folders: list[Path], resolve: bool = True) -> list[Path]:
    """Links are followed to find a program's siblings, but not for Redis, which acts on its own name."""
    programs = [folder / name for folder in folders if os.access(folder / name, os.X_OK)]
    return list(dict.fromkeys(program.resolve() if resolve else program for program in programs))


def _major_version(program: Path, account: Account) -> int:
    """0 if `account` cannot run the program, as when it lies in root's home."""
    try:
        answer = subprocess.run(
            [program, "--version"], capture_output=True, cwd="/", timeout=30, **account.process_options()
        )
    except (OSError, subprocess.TimeoutExpired):
        return 0
    version = re.search(rb"(?:\(PostgreSQL\) |\bv=)(\d+)", answer.stdout)
    return int(version[1]) if version else 0
