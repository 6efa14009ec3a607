"""What each rank but the leader does: loads the same models as the leader, and then does as it is told."""

import asyncio
import contextlib
import os
import threading
import time
import traceback

import torch

from rollouts.errors import CoppiceError
from rollouts.modeling.device import divide_cores, on_device
from rollouts.modeling.files import Report
from trainer.learner.distributed.node import process_name
from trainer.learner.distributed.ranks import Ranks
from trainer.learner.distributed.rendezvous import (
    HEARTBEAT_SECONDS,
    LOAD_SECONDS,
    POLL_SECONDS,
    Brief,
    Rendezvous,
)
from trainer.learner.models import Models, fingerprint, load_models
from trainer.learner.rank_worker import RankWorker

PRECEDENCE_SECONDS = 1.0


async def follow(address: str, rank: int) -> None:
    rendezvous = Rendezvous(address)
    brief = rendezvous.brief()
    threading.Thread(target=_beat, args=[rendezvous, rank], daemon=True).start()
    try:
        await _obey(rendezvous, brief, rank)
    except Exception as error:
        if not isinstance(error, CoppiceError):
            # It may follow from another's end, which should be named.
            await asyncio.sleep(PRECEDENCE_SECONDS)
        with contextlib.suppress(torch.distributed.DistError):
            if not rendezvous.outcome():
                traceback.print_exc()
                rendezvous.conclude(error, process_name(rank, brief.config.learner))
    finally:
        os._exit(1)  # Python's own exit would wait for threads that wait for the other ranks.


def load_for_rank(brief: Brief, rank: int, report: Report | None = None) -> Models:
    """A node's process i computes on its visible GPU i."""
    device = torch.device("cpu")
    if brief.device == "cuda":
        device = torch.device("cuda", rank % brief.config.learner.processes)
        torch.cuda.set_device(device)
    return load_models(brief.config, device, brief.resume_from, report, rank)


async def _obey(rendezvous: Rendezvous, brief: Brief, rank: int) -> None:
    rendezvous.post(f"joined/{rank}")
    divide_cores(brief.config.learner.processes)
    models = await on_device(load_for_rank, brief, rank)
    rendezvous.post(f"loaded/{rank}", await on_device(fingerprint, models))
    async with asyncio.timeout(2 * LOAD_SECONDS):  # The leader gives up sooner, and says for whom it waited.
        while not rendezvous.read("connect"):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
    ranks = await on_device(Ranks, rendezvous, brief, rank)
    worker = await on_device(RankWorker, models, brief.config, brief.resume_from, ranks)
    rendezvous.post(f"prepared/{rank}")
    while True:
        command, arguments = await ranks.broadcast()
        await getattr(worker, command)(*arguments)


def _beat(rendezvous: Rendezvous, rank: int) -> None:
    try:
        while True:
            rendezvous.count(f"heartbeats/{rank}", 1)
            time.sleep(HEARTBEAT_SECONDS)
    finally:
        os._exit(1)  # The leader is gone.
