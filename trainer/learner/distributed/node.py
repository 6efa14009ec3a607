"""The peer processes that one worker starts."""

import asyncio
import contextlib
import signal
import subprocess
import sys

import torch

from rollouts.errors import CoppiceError
from trainer.config.learner import LearnerConfig
from trainer.learner.distributed.rendezvous import Brief

EXIT_SECONDS = 30


class Node:
    def __init__(self, address: str, index: int, brief: Brief) -> None:
        self._learner = learner = brief.config.learner
        if brief.device == "cuda" and (found := torch.cuda.device_count()) < learner.processes:
            raise CoppiceError(
                f"learner.processes: {learner.processes} processes need a GPU each, and node {index} has {found}."
            )
        first = index * learner.processes
        # Each watches its standard input, which closes however this process dies.
        self._peers = {
            rank: subprocess.Popen(
                [sys.executable, "-u", "-m", "trainer.learner.rank_main", address, str(rank)],
                stdin=subprocess.PIPE,
            )
            for rank in range(max(first, 1), first + learner.processes)
        }

    def loss(self) -> str | None:
        """How a process has ended, if one has."""
        for rank, peer in self._peers.items():
            if (code := peer.poll()) is not None:
                return f"{process_name(rank, self._learner)} {_describe_exit(code)}."
        return None

    def kill(self) -> None:
        for peer in self._peers.values():
            peer.kill()

    async def close(self) -> None:
        """Returns once their devices are free."""
        self.kill()
        for peer in self._peers.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(peer.communicate, timeout=EXIT_SECONDS)


def process_name(rank: int, learner: LearnerConfig) -> str:
    return f"Learner process {rank}" + (
        f" (on node {rank // learner.processes})" if learner.nodes > 1 else ""
    )


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), most often because its machine ran out of memory"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
