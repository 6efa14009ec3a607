"""The ranks that one worker runs besides the leader. torch's elastic launcher starts and ends them."""

import asyncio
import logging
import os
import signal
import sys
import threading

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SubprocessContext

from rollouts.errors import CoppiceError
from rollouts.runtime.processes import describe_exit
from rollouts.sandbox.running import despite_cancellation
from trainer.config.learner import LearnerConfig
from trainer.learner.distributed.rendezvous import Brief, ProcessLost

# It warns of each process that it ends, and of being started off the main thread.
logging.getLogger("torch.distributed.elastic.multiprocessing").setLevel(logging.CRITICAL)


class Node(SubprocessContext):
    def __init__(self, address: str, index: int, brief: Brief) -> None:
        self._learner = learner = brief.config.learner
        if brief.device == "cuda" and (found := torch.cuda.device_count()) < learner.processes:
            raise CoppiceError(
                f"learner.processes: {learner.processes} processes need a GPU each, and node {index} has {found}."
            )
        self._ranks = range(max(index * learner.processes, 1), (index + 1) * learner.processes)
        command = ("-Pu", "-m", "trainer.learner.rank_main", os.getpid(), address)
        arguments = {place: (*command, rank) for place, rank in enumerate(self._ranks)}
        variables: dict[int, dict[str, str]] = {place: {} for place in arguments}
        super().__init__("learner", sys.executable, arguments, variables, DefaultLogsSpecs(os.devnull))
        self._turn = threading.Lock()

    async def launch(self) -> None:
        # On the main thread it would take SIGTERM over, which is how a job is asked to save and pause.
        await despite_cancellation(asyncio.to_thread(self.start))

    def loss(self) -> ProcessLost | None:
        """How a process has ended, if one has."""
        # Not `wait`, which first waits for the others' end. By then a broken connection has been given the blame.
        for place, handler in self.subprocess_handlers.items():
            if (code := handler.proc.poll()) is not None:
                name = process_name(self._ranks[place], self._learner)
                return ProcessLost(f"{name} {describe_exit(code)}.")
        return None

    def close(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        """Returns once their devices are free. They ignore gentler signals."""
        with self._turn:
            super().close(signal.SIGKILL, timeout)


def process_name(rank: int, learner: LearnerConfig) -> str:
    return f"Learner process {rank}" + (
        f" (on node {rank // learner.processes})" if learner.nodes > 1 else ""
    )
