"""The database and the broker of one home: configured ones, or private ones started on demand.

Settings import this module, so whatever only a start needs is imported when it happens.
"""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from rollouts.errors import CoppiceError
from webapp.local.support import exclusively

if TYPE_CHECKING:
    from webapp.local.server import Restartable

RECORD = "services.json"
CHANGE_SECONDS = 1800  # A first start may include two downloads.


@dataclass(frozen=True)
class Services:
    database_url: str
    redis_url: str


def recorded_services(home: Path) -> Services | None:
    """The URLs that this home last used, unless the environment names others. Starts nothing.

    None if neither is known. If only one is, the other is the empty string.
    """
    configured, recorded = _configured(), _read_record(home)
    database_url = configured.database_url or recorded.database_url
    redis_url = configured.redis_url or recorded.redis_url
    return Services(database_url, redis_url) if database_url or redis_url else None


@contextmanager
def running_services(home: Path, kept: "list[Restartable] | None" = None) -> Iterator[Services]:
    """Start whichever of Postgres and the broker is not configured, and stop it on leaving.

    While another process holds this home's services, this yields their URLs and stops nothing.
    The servers that it starts are added to `kept`.
    """
    home = home.resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    owned = ExitStack()
    try:
        with _changing(home):
            is_owner = _claim(home, owned)
            services = _start(home, owned, kept) if is_owner else recorded_services(home)
    except BaseException:
        owned.close()
        raise
    try:
        if services is None:
            raise CoppiceError(f"Another process runs this instance, but {home / RECORD} is missing.")
        yield services
    finally:
        if is_owner:
            # The home may be gone by now, and its servers must stop all the same.
            with owned, ExitStack() as stopping:
                if home.exists():
                    stopping.enter_context(_changing(home))
                owned.close()


def discard_data(home: Path) -> None:
    """Delete the home's private database, wherever it lies, after stopping any left-over servers."""
    from webapp.local.postgres_folder import remove_folder

    home = home.resolve()
    if not home.exists():
        return
    with _changing(home), ExitStack() as owned:
        if not _claim(home, owned):
            raise CoppiceError(f"The instance in {home} is running. Stop it before discarding its data.")
        _stop_servers(home)
        remove_folder(home)
        (home / RECORD).unlink(missing_ok=True)


def stop_left_overs(home: Path) -> None:
    """Stop the servers of an owner that was killed, unless the home has a new owner."""
    with _changing(home), ExitStack() as owned:
        if _claim(home, owned):
            _stop_servers(home)


def _stop_servers(home: Path) -> None:
    from webapp.local.broker import broker_server
    from webapp.local.postgres import postgres_server
    from webapp.local.postgres_folder import belongs_elsewhere

    broker_server(home).stop_left_over()
    if not belongs_elsewhere(home):
        postgres_server(home).stop_left_over()


def _changing(home: Path) -> AbstractContextManager[None]:
    """Held while servers start or stop, so that no other process is given the URLs of either kind."""
    return exclusively(home / "services-change.lock", "starting or stopping the services", CHANGE_SECONDS)


def _claim(home: Path, owned: ExitStack) -> bool:
    """Become the owner unless there is one. The system frees the lock when an owner is killed."""
    try:
        owned.enter_context(FileLock(home / "services-owner.lock", timeout=0, thread_local=False))
    except Timeout:
        return False
    return True


def _start(home: Path, owned: ExitStack, kept: "list[Restartable] | None") -> Services:
    from webapp.local.broker import running_broker
    from webapp.local.postgres import running_postgres

    configured, last = _configured(), _read_record(home)
    try:
        services = Services(
            configured.database_url
            or owned.enter_context(running_postgres(home, _port(last.database_url), kept)),
            configured.redis_url or owned.enter_context(running_broker(home, _port(last.redis_url), kept)),
        )
        _write_record(home, services)
    except OSError as error:
        raise CoppiceError(f"The services of {home} could not be started: {error}") from error
    return services


def _port(url: str) -> int | None:
    """The port of a private server's URL. An outside server's usual port is never borrowed."""
    try:
        port = urlsplit(url).port
    except ValueError:
        return None
    return port if port and port >= 32768 else None


def _configured() -> Services:
    return Services(os.environ.get("DATABASE_URL", ""), os.environ.get("REDIS_URL", ""))


def _read_record(home: Path) -> Services:
    try:
        return Services(**json.loads((home / RECORD).read_text()))
    except (FileNotFoundError, ValueError, TypeError):
        return Services("", "")


def _write_record(home: Path, services: Services) -> None:
    draft = home / f"{RECORD}.new"
    draft.touch(mode=0o600)
    draft.write_text(json.dumps(asdict(services)))
    draft.replace(home / RECORD)
