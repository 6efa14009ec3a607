"""Where the learner's processes find each other, and leave word of how they fare: a store that the leader hosts."""

import json
import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

import psutil
from pydantic import TypeAdapter
from torch.distributed import PrefixStore, Store, TCPStore

from rollouts.errors import CoppiceError, OutOfMemory
from trainer.config import RunConfig

ADDRESS_VARIABLE = "COPPICE_WORKER_ADDRESS"
LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.1
HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 120
"""A process that has not been heard from for this long is taken for lost."""
JOIN_SECONDS = 600
LOAD_SECONDS = 3 * 3600
"""It may include a download."""


class LearnerEnded(CoppiceError):
    """In good order."""


class ProcessLost(CoppiceError):
    """One of the learner's processes was killed or fell silent, which a new attempt may well not meet."""


OUTCOMES = {each.__name__: each for each in (LearnerEnded, ProcessLost, OutOfMemory, CoppiceError)}


@dataclass(frozen=True)
class Brief:
    """What every process needs in order to load the same learner."""

    config: RunConfig
    device: str
    """`cpu` or `cuda`: every node follows the leader."""
    resume_from: Path | None


class Rendezvous:
    def __init__(self, address: str, listener: socket.socket | None = None) -> None:
        """Connects to the store at `address`, or hosts it on `listener`."""
        self.address = address
        self.host, self.port = split_address(address)
        self._store = TCPStore(
            self.host,
            self.port,
            is_master=listener is not None,
            timeout=timedelta(seconds=SILENCE_SECONDS),
            wait_for_workers=False,
            master_listen_fd=listener.detach() if listener else None,
        )

    @classmethod
    def hosting(cls, brief: Brief) -> Self:
        host = LOOPBACK
        if brief.config.learner.nodes > 1:
            host = os.environ.get(ADDRESS_VARIABLE) or socket.gethostname()
        try:
            # Left to itself, the store would listen on every interface.
            listener = socket.create_server((host, 0), family=_resolve(host)[0])
        except OSError as error:
            raise CoppiceError(
                f"The learner cannot listen on '{host}': {error}. Set {ADDRESS_VARIABLE} to an address of this "
                "worker that the others can reach."
            ) from None
        rendezvous = cls(f"{host}:{listener.getsockname()[1]}", listener)
        rendezvous.post("brief", TypeAdapter(Brief).dump_json(brief).decode())
        return rendezvous

    def brief(self) -> Brief:
        return TypeAdapter(Brief).validate_json(self._store.get("coppice/brief"))

    def post(self, key: str, text: str = "yes") -> None:
        self._store.set(f"coppice/{key}", text)

    def read(self, key: str) -> str | None:
        return self._store.get(f"coppice/{key}").decode() if self._store.check([f"coppice/{key}"]) else None

    def count(self, key: str, by: int = 0) -> int:
        return self._store.add(f"coppice/{key}", by)

    def conclude(self, error: BaseException, culprit: str = "") -> CoppiceError:
        """Says how the learner ends, and returns what stands: the first word, since later failures follow from it."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) if isinstance(error, CoppiceError) else f"{type(error).__name__}: {error}"
        record = json.dumps([type(error).__name__, f"{culprit} failed: {text}" if culprit else text])
        return _outcome(self._store.compare_set("coppice/outcome", "", record))

    def outcome(self) -> CoppiceError | None:
        return _outcome(record) if (record := self.read("outcome")) else None

    def group_store(self) -> Store:
        return PrefixStore("group", self._store)

    def interface(self) -> str | None:
        """The network interface by which this machine reaches the leader."""
        family, leader = _resolve(self.host)
        with socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((leader, self.port))  # It only looks the route up, and sends nothing.
            own = route.getsockname()[0]
        interfaces = psutil.net_if_addrs().items()
        return next((name for name, found in interfaces if any(each.address == own for each in found)), None)

    def close(self) -> None:
        del self._store  # It has no other way to close its socket.


def _outcome(record: str | bytes) -> CoppiceError:
    kind, text = json.loads(record)
    return OUTCOMES.get(kind, CoppiceError)(text)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise CoppiceError(f"'{address}' is not a learner's address, which has the form host:port.")
    return host, int(port)


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """IPv4, where the name has both kinds."""
    return min((family, str(address[0])) for family, *_, address in socket.getaddrinfo(host, None))
