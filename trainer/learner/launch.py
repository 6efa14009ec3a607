"""Starts a learner. The job's own process leads it, as rank 0, and the jobs on other nodes run further ranks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from torch.distributed import DistError

from rollouts.errors import CoppiceError
from rollouts.modeling.device import device_kind, divide_cores, on_device
from rollouts.modeling.files import Report
from trainer.config import RunConfig
from trainer.learner.distributed.coordinator import Coordinator
from trainer.learner.distributed.node import Node, process_name
from trainer.learner.distributed.rendezvous import (
    ADDRESS_VARIABLE,
    JOIN_SECONDS,
    LOAD_SECONDS,
    POLL_SECONDS,
    Brief,
    LearnerEnded,
    ProcessLost,
    Rendezvous,
    split_address,
)
from trainer.learner.learner import Learner
from trainer.learner.models import fingerprint
from trainer.learner.rank_loop import load_for_rank
from trainer.learner.rank_worker import RankWorker

Invite = Callable[[str], Awaitable[None]]
CONNECT_SECONDS = 30
ADVICE = (
    f"Every node must reach the address in the leading worker's {ADDRESS_VARIABLE}, or else its host name."
)


@contextlib.asynccontextmanager
async def open_learner(
    config: RunConfig,
    resume_from: Path | None = None,
    report: Report | None = None,
    invite: Invite | None = None,
) -> AsyncIterator[Learner]:
    """With several nodes, `invite` is given the address that each of the others must pass to `serve_node`."""
    brief = Brief(config, device_kind(config.device), resume_from)
    if config.learner.ranks == 1:
        models = await on_device(load_for_rank, brief, 0, report)
        yield Learner(await on_device(RankWorker, models, config, resume_from), config)
        return
    if config.learner.nodes > 1 and not invite:
        raise CoppiceError(
            "learner.nodes: nothing here can start the other nodes. Launch the run on the service."
        )
    coordinator, failure = Coordinator(brief), None
    divide_cores(config.learner.processes)
    try:
        await coordinator.launch()
        if invite and config.learner.nodes > 1:
            await invite(coordinator.address)
        yield Learner(await _lead(coordinator, brief, report), config, coordinator)
    except Exception as error:
        failure = error
        raise
    finally:
        divide_cores(1)
        await coordinator.close(failure)


async def serve_node(address: str, node: int, config: RunConfig) -> None:
    """Runs the processes of node `node`, counted from the leader's 0, until the leader ends."""
    if not 0 < node < config.learner.nodes:
        raise CoppiceError(
            f"A learner with learner.nodes: {config.learner.nodes} has no further node {node}."
        )
    try:
        rendezvous = await _connect(address)
        brief = await asyncio.to_thread(rendezvous.brief)
        if (brief.config.model, brief.config.learner) != (config.model, config.learner):
            raise CoppiceError(f"The learner at {address} belongs to another run.")
        if await asyncio.to_thread(rendezvous.count, f"claims/{node}", 1) > 1:
            raise CoppiceError(f"The learner at {address} has a node {node} already.")
        await _run_ranks(rendezvous, node, brief)
    except DistError as error:
        raise ProcessLost(f"The learner's leader at {address} is gone.") from error


async def _lead(coordinator: Coordinator, brief: Brief, report: Report | None) -> RankWorker:
    config = brief.config
    models = await coordinator.guard(on_device(load_for_rank, brief, 0, report))
    own = await on_device(fingerprint, models)
    if report:
        report("Waiting for the learner's other processes")
    await coordinator.expect("joined", JOIN_SECONDS, ADVICE if config.learner.nodes > 1 else "")
    for rank, found in (await coordinator.expect("loaded", LOAD_SECONDS)).items():
        if found != own:
            raise CoppiceError(
                f"{process_name(rank, config.learner)} has loaded other weights than the leader. "
                f"Every node needs the same files for '{config.model}', and for any teacher or checkpoint."
            )
    worker = await coordinator.guard(
        on_device(RankWorker, models, config, brief.resume_from, await coordinator.connect())
    )
    await coordinator.expect("prepared", LOAD_SECONDS)
    return worker


async def _connect(address: str) -> Rendezvous:
    try:
        # The store's own client would try again for minutes, but the leader listens before it invites.
        async with asyncio.timeout(CONNECT_SECONDS):
            (await asyncio.open_connection(*split_address(address)))[1].close()
    except OSError as error:
        reason = str(error) or "it does not answer"
        raise CoppiceError(
            f"The learner's leader at {address} cannot be reached: {reason}. {ADVICE}"
        ) from None
    return await asyncio.to_thread(Rendezvous, address)


async def _run_ranks(rendezvous: Rendezvous, index: int, brief: Brief) -> None:
    """Returns or raises as the learner ends."""
    cause: Exception = CoppiceError(f"Node {index} of the learner was stopped.")
    await asyncio.to_thread(rendezvous.count, "nodes", 1)
    node = None
    try:
        node = Node(rendezvous.address, index, brief)
        await node.launch()
        while not (outcome := await asyncio.to_thread(rendezvous.outcome)):
            if loss := node.loss():
                await asyncio.to_thread(rendezvous.conclude, loss)
            await asyncio.sleep(POLL_SECONDS)
        if not isinstance(outcome, LearnerEnded):
            raise outcome
    except Exception as error:
        cause = error
        raise
    finally:
        # Side by side: a leader that is out of reach must not keep the ranks on their devices.
        closing = [asyncio.to_thread(node.close)] if node else []
        await asyncio.gather(asyncio.to_thread(_leave, rendezvous, cause), *closing)


def _leave(rendezvous: Rendezvous, cause: Exception) -> None:
    with contextlib.suppress(DistError):
        rendezvous.conclude(cause)
        rendezvous.count("nodes", -1)
