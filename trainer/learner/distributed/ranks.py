"""This process's place among the learner's, and what it exchanges with the others.

Tensors go over the default process group, on the device thread. Commands and reports go as JSON over a gloo
group with a thread of its own, so that waiting for them keeps no device busy and may take hours.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed
from accelerate.utils import check_cuda_p2p_ib_support, patch_environment
from pydantic_core import from_json, to_json
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from trainer.learner.distributed.rendezvous import Brief, Rendezvous

COLLECTIVE_SECONDS = 3600
"""How long a rank waits for the slowest within a step."""
COMMAND_TIMEOUT = timedelta(days=14)
"""How long a rank waits for its next command, which comes only when a step's rollouts are done."""


class Ranks:
    """Every rank must make it, and then call its methods in the same order."""

    def __init__(self, rendezvous: Rendezvous, brief: Brief, rank: int) -> None:
        """Call it on the device thread, whose current GPU it sets."""
        self.rank, self.count = rank, brief.config.learner.ranks
        is_cuda = brief.device == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if is_cuda else torch.device("cpu")
        # Only for now: a vLLM server or an agent that the leader starts must not inherit them.
        with patch_environment(**_variables(rendezvous, brief)):
            distributed.init_process_group(
                "nccl" if is_cuda else "gloo",
                store=rendezvous.group_store(),
                rank=rank,
                world_size=self.count,
                timeout=timedelta(seconds=COLLECTIVE_SECONDS),
            )
            self._messages = distributed.new_group(backend="gloo", timeout=COMMAND_TIMEOUT)
            self.sum(torch.zeros(1, device=self.device))  # NCCL connects on first use.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ranks")

    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device.type, (self.count,))

    def sum(self, tensor: Tensor) -> Tensor:
        distributed.all_reduce(total := tensor.clone())
        return total

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """A parameter that no rank has a gradient for keeps none, so that AdamW leaves it alone."""
        present = torch.tensor([int(each.grad is not None) for each in parameters], device=self.device)
        sums = []
        for parameter, anywhere in zip(parameters, self.sum(present).tolist(), strict=True):
            if anywhere:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                sums.append(distributed.all_reduce(parameter.grad, async_op=True))
        for each in sums:
            each.wait()

    async def broadcast(self, message: Any = None) -> Any:
        """The leader's message."""
        return await self._exchange(self._broadcast, message)

    async def gather(self, message: Any) -> list[Any]:
        """Every rank's message."""
        messages: list[Any] = await self._exchange(self._gather, message)
        return messages

    def abort(self) -> None:
        """Frees a device that waits for a process that is gone. gloo notices that by itself, but NCCL does not."""
        if self.device.type == "cuda" and (group := distributed.group.WORLD):
            group.abort()

    def close(self) -> None:
        """After `abort`, since NCCL's orderly end would wait for the others."""
        self._thread.shutdown(wait=False)
        distributed.destroy_process_group()
        del self._messages  # Its sockets close with the last reference.

    async def _exchange(self, function: Callable[[Any], Any], message: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, message)

    def _broadcast(self, message: Any) -> Any:
        data = _encoded(message)
        size = torch.tensor([len(data)])
        distributed.broadcast(size, 0, self._messages)
        if self.rank:
            data = torch.empty(int(size), dtype=torch.uint8)
        distributed.broadcast(data, 0, self._messages)
        return _decoded(data) if self.rank else message

    def _gather(self, message: Any) -> list[Any]:
        data = _encoded(message)
        size = torch.tensor([len(data)])
        distributed.all_reduce(size, distributed.ReduceOp.MAX, self._messages)
        padded = nn.functional.pad(data, (0, int(size) - len(data)), value=ord(" "))
        parts = [torch.empty_like(padded) for _ in range(self.count)]
        distributed.all_gather(parts, padded, self._messages)
        return [_decoded(part) for part in parts]


def _encoded(message: Any) -> Tensor:
    # Not torch's object collectives, which would unpickle whatever came over the network.
    return torch.frombuffer(bytearray(to_json(message)), dtype=torch.uint8)


def _decoded(data: Tensor) -> Any:
    return from_json(data.numpy().tobytes())


def _variables(rendezvous: Rendezvous, brief: Brief) -> dict[str, Any]:
    # A failed collective is aborted and the process lives on, so that the leader can say why.
    variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": 2}
    defaults = {}
    if interface := rendezvous.interface():
        defaults["GLOO_SOCKET_IFNAME"] = interface
        # NCCL reads it once for the whole process, which may also have to reach a server elsewhere.
        if not (brief.config.engine.vllm.weight_transfer == "nccl" and brief.config.engine.vllm.urls):
            defaults["NCCL_SOCKET_IFNAME"] = f"={interface}"
    if brief.device == "cuda" and not check_cuda_p2p_ib_support():
        variables |= {"NCCL_P2P_DISABLE": 1, "NCCL_IB_DISABLE": 1}
    if brief.config.learner.nodes > 1:  # The operator may know of a faster network.
        defaults = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return variables | defaults
