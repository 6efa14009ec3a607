"""A private Valkey or Redis. Nothing goes to disk: wake-ups, endpoints' requests and rate counters are short-lived."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from webapp.home import stored_secret
from webapp.local.account import Account
from webapp.local.programs import broker_program
from webapp.local.server import LOOPBACK, LocalServer, Restartable, ServerCommand

CONFIG = """\
bind {host}
port {port}
requirepass {password}
save ""
appendonly no
pidfile broker.pid
"""


def broker_server(home: Path) -> LocalServer:
    return LocalServer(
        name="The broker",
        folder=home / "broker",
        pid_file=home / "broker" / "broker.pid",
        program_names=("valkey", "redis"),
        stop_signals=(signal.SIGTERM,),
    )


@contextmanager
def running_broker(
    home: Path, preferred_port: int | None, kept: list[Restartable] | None = None
) -> Iterator[str]:
    """Start the home's broker and yield its URL."""
    server = broker_server(home)
    server.folder.mkdir(mode=0o700, exist_ok=True)
    server.stop_left_over()
    program = broker_program()
    password = stored_secret(home, "broker")

    def launch(port: int) -> ServerCommand:
        return ServerCommand([program, "-"], stdin=CONFIG.format(host=LOOPBACK, port=port, password=password))

    def answers(port: int) -> bool:
        try:
            with redis.Redis(
                LOOPBACK, port, password=password, socket_timeout=2, retry=Retry(NoBackoff(), 0)
            ) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False

    log_file = home / "logs" / "broker.log"
    with server.running(launch, answers, Account.current(), log_file, preferred_port, kept) as port:
        yield f"redis://:{password}@{LOOPBACK}:{port}/0"
