"""A private Postgres: loopback only, with one password-protected role and its database."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psycopg

from rollouts.errors import CoppiceError
from webapp.home import stored_secret
from webapp.local.account import Account
from webapp.local.postgres_folder import check_link, postgres_folder, reachable_folder
from webapp.local.programs import postgres_programs
from webapp.local.server import LOOPBACK, START_SECONDS, LocalServer, Log, Restartable, ServerCommand

# No Unix socket: its path may have only 107 bytes, and its usual folder belongs to the system's Postgres.
SETTINGS = (f"listen_addresses={LOOPBACK}", "unix_socket_directories=", "max_connections=200")
ACCESS_RULES = f"host all coppice {LOOPBACK}/32 scram-sha-256\n"
MAX_PATH_BYTES = 950  # Postgres cuts paths at 1024 bytes, and adds its own file names to this one.

# Django's test runner makes a database of its own. Single-user mode reads one statement a line.
SETUP = """\
CREATE ROLE coppice LOGIN CREATEDB PASSWORD '{password}'
CREATE DATABASE coppice OWNER coppice
"""


def postgres_server(home: Path) -> LocalServer:
    data = postgres_folder(home) / "data"
    return LocalServer(
        name="Postgres",
        folder=data,
        pid_file=data / "postmaster.pid",
        program_names=("postgres",),
        stop_signals=(signal.SIGINT, signal.SIGQUIT),  # SIGTERM would wait for every client to leave.
    )


@contextmanager
def running_postgres(
    home: Path, preferred_port: int | None, kept: list[Restartable] | None = None
) -> Iterator[str]:
    """Start the home's Postgres, creating its data on first use, and yield its URL."""
    check_link(home)
    previous = postgres_server(home)
    previous.stop_left_over()
    account = Account.unprivileged(previous.folder)
    data = reachable_folder(home, account) / "data"
    if len(os.fsencode(data)) > MAX_PATH_BYTES:
        raise CoppiceError(f"Postgres needs a path of at most {MAX_PATH_BYTES} bytes. Shorten COPPICE_HOME.")
    programs = postgres_programs(account, _major_version(data))
    password = stored_secret(home, "postgres")
    log_file = home / "logs" / "postgres.log"
    if not data.exists():
        _create_data(data, programs, account, password, Log(log_file))
    account.take_over(data)

    def url(port: int) -> str:
        return f"postgresql://coppice:{password}@{LOOPBACK}:{port}/coppice"

    def launch(port: int) -> ServerCommand:
        settings = [f"--{setting}" for setting in SETTINGS]
        return ServerCommand([programs / "postgres", "-D", data, "-p", str(port), *settings])

    def answers(port: int) -> bool:
        try:
            psycopg.connect(url(port), connect_timeout=2).close()
        except psycopg.OperationalError as error:
            if "password authentication failed" in str(error):
                raise CoppiceError(
                    f"The database in {data} refuses the password in {home / 'secrets' / 'postgres'}. "
                    "Restore that file from the home in which the database was made."
                ) from error
            return False
        return True

    with postgres_server(home).running(launch, answers, account, log_file, preferred_port, kept) as port:
        yield url(port)


def _major_version(data: Path) -> int | None:
    """The version that made the data, which no other can read. Postgres records it there."""
    if not data.exists():
        return None
    try:
        return int((data / "PG_VERSION").read_text())
    except (OSError, ValueError) as error:
        raise CoppiceError(f"Cannot read the database in {data}: {error}") from error


def _create_data(data: Path, programs: Path, account: Account, password: str, log: Log) -> None:
    """Work under another name, so that an interrupted first start leaves no half-made database."""
    for abandoned in data.parent.glob("new-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    draft = Path(tempfile.mkdtemp(prefix="new-", dir=data.parent))
    account.take_over(draft)
    options = ["--username=postgres", "--auth=reject", "--encoding=UTF8", f"--locale={_locale()}"]
    _set_up([programs / "initdb", "-D", draft, *options], "", account, log)
    single_user = ["--single", "-D", str(draft), "--exit_on_error=on", "postgres"]
    _set_up([programs / "postgres", *single_user], SETUP.format(password=password), account, log)
    (draft / "pg_hba.conf").write_text(ACCESS_RULES)
    draft.rename(data)


def _locale() -> str:
    """Both sort alike on every system, but only C.UTF-8 knows the case of letters beyond ASCII."""
    try:
        available = subprocess.run(["locale", "-a"], capture_output=True, timeout=10).stdout.lower().split()
    except (OSError, subprocess.TimeoutExpired):
        return "C"
    return "C.UTF-8" if {b"c.utf8", b"c.utf-8"} & set(available) else "C"


def _set_up(command: Sequence[str | Path], stdin: str, account: Account, log: Log) -> None:
    try:
        with log.open() as output:
            status = subprocess.run(
                command,
                input=stdin.encode(),
                stdout=output,
                stderr=output,
                cwd="/",
                timeout=START_SECONDS,
                **account.process_options(),
            ).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        raise log.failure(f"The database could not be created: {error}") from error
    if status != 0:
        raise log.failure(f"The database could not be created: {command[0]} ended with status {status}")
