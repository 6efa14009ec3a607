"""Sends tensors from this process to a server's workers: by NCCL between GPUs, and otherwise by gloo."""

import asyncio
import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from rollouts.engines.checksum import checksum_of
from rollouts.engines.vllm.client import UPDATE_SECONDS, Client, ServerLost
from rollouts.engines.vllm.guest.coppice_worker import (
    JOIN_TIMEOUT,
    address_towards,
    broadcast,
    join_group,
    nccl_version,
)
from rollouts.engines.vllm.inspection import Traits
from rollouts.errors import CoppiceError
from rollouts.modeling.device import on_device

POLL_SECONDS = 0.0005
ANSWER_GRACE_SECONDS = 5
T = TypeVar("T")


class Broadcaster:
    """A process group of this process and the workers of one life of one server."""

    def __init__(self, client: Client, traits: Traits, server_nccl: str | None) -> None:
        self._client, self._size = client, 1 + traits.workers
        self._backend = "nccl" if traits.is_on_gpu and torch.cuda.is_available() else "gloo"
        if self._backend == "nccl" and server_nccl not in (None, ours := nccl_version()):
            raise CoppiceError(
                f"{client.title} has NCCL {server_nccl} and the learner has {ours}, and different versions cannot "
                "broadcast to each other. Install the newer nvidia-nccl package in both environments, or set "
                "engine.vllm.weight_transfer: folder."
            )
        self._group: Any = None
        self._closed = threading.Event()

    async def send(self, tensors: Mapping[str, torch.Tensor]) -> tuple[int, list[Any]]:
        """The checksum of what was sent, and the workers' answers."""
        if self._group is None:
            await self._join()
        manifest = await on_device(_manifest, tensors)
        # On the device thread, so that no step of the optimizer falls between two tensors.
        return await self._with_workers(on_device(self._send, tensors), "coppice_receive", manifest=manifest)

    def close(self) -> None:
        self._closed.set()
        if self._group is not None:
            self._group.abort()

    async def _join(self) -> None:
        family, host = await asyncio.to_thread(address_towards, urlsplit(self._client.url).hostname or "")
        if ipaddress.ip_address(host).is_loopback and not dist.is_initialized():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        listener = socket.create_server((host, 0), family=family)  # The store's own would take every address.
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host, port, None, True, JOIN_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        ours = asyncio.to_thread(join_group, store, self._backend, 0, self._size, host)
        self._group, _ = await self._with_workers(
            ours, "coppice_join", host=host, port=port, backend=self._backend, size=self._size
        )

    async def _with_workers(
        self, ours: Awaitable[T], method: str, **arguments: object
    ) -> tuple[T, list[Any]]:
        """Each side waits for the other, so the first to fail ends both."""
        here = asyncio.ensure_future(ours)
        there = asyncio.create_task(self._client.call_workers(method, **arguments))
        try:
            await asyncio.wait([here, there], return_when=asyncio.FIRST_EXCEPTION)
            await asyncio.wait([there], timeout=ANSWER_GRACE_SECONDS)  # It knows the cause better.
            answers = there.result() if there.done() else []
            return await here, answers
        except RuntimeError as error:
            raise ServerLost(f"the transfer of weights by {self._backend} broke off ({error})") from None
        finally:
            for task in (here, there):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Or the one that lost the race would be logged as never seen.

    def _send(self, tensors: Mapping[str, torch.Tensor]) -> int:
        checksum, deadline = 0, time.monotonic() + UPDATE_SECONDS
        for name in tensors:
            tensor = tensors[name].detach().contiguous()
            tensor = tensor.cpu() if self._backend == "gloo" else tensor if tensor.is_cuda else tensor.cuda()
            work = broadcast(self._group, tensor)
            # NCCL does not notice a dead peer, and ends the whole process once its own deadline has passed.
            while not work.is_completed():
                if self._closed.wait(POLL_SECONDS) or time.monotonic() > deadline:
                    raise RuntimeError(f"{name} was not received")
            work.wait()
            checksum += checksum_of(tensor)
        return checksum


def _manifest(tensors: Mapping[str, torch.Tensor]) -> str:
    return json.dumps(
        [(name, str(each.dtype).removeprefix("torch."), list(each.shape)) for name, each in tensors.items()]
    )
