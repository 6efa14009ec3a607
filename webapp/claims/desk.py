"""A collector's end of the claims: it hands tasks to waiting agents, and takes their requests from the broker."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError

from rollouts.errors import Abandoned, InvalidInput
from rollouts.providers.external.claim import Claim, Part, Request, Verdict
from rollouts.runtime.progress import moved
from webapp.claims import wire
from webapp.claims.wire import BEAT_SECONDS, ClaimId, Names
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.runs.models import Run
from webapp.runs.models.run import AWAITS_AGENT


@asynccontextmanager
async def open_desk(run: Lease[Run], environment: str) -> AsyncIterator["BrokerDesk"]:
    async with wire.connect() as broker:
        desk = BrokerDesk(broker, run, environment)
        try:
            async with asyncio.TaskGroup() as tasks:
                beside = [tasks.create_task(each) for each in (desk.serve(), desk.beat(), desk.report())]
                yield desk
                for task in beside:
                    task.cancel()
        finally:
            with suppress(RedisError):
                await broker.set(desk.alive_key, wire.CLOSED, ex=wire.REMEMBERED_SECONDS)


def _is_cancelled() -> bool:
    """Python 3.11's `wait_for`, which the broker's client uses, swallows a cancellation that meets its result."""
    return bool((task := asyncio.current_task()) and task.cancelling())


class BrokerDesk:
    def __init__(self, broker: Any, run: Lease[Run], environment: str) -> None:
        self._broker, self._run, self._environment = broker, run, environment
        self._names, self._name = Names(run.job_id), secrets.token_hex(6)
        self.alive_key = self._names.of("alive", self._name)
        self._claims: dict[str, Claim] = {}
        self._agents: deque[bytes] = deque()
        """The channels of those that have been taken off the broker's list."""
        self._in_order = asyncio.Lock()
        self._unclaimed, self._has_lent = 0, False
        self._is_waiting = False
        self._phase_before = "Training"

    async def next_agent(self) -> None:
        self._unclaimed += 1
        try:
            async with self._in_order:
                while not (channel := await self._pop("waiting")) or not await self._say(channel, {}):
                    if _is_cancelled():
                        raise asyncio.CancelledError
            self._agents.append(channel)
        finally:
            self._unclaimed -= 1

    @asynccontextmanager
    async def lend(self, claim: Claim, shown: dict[str, Any]) -> AsyncIterator[None]:
        id_ = ClaimId(self._run.job_id, self._name, claim.name)
        self._claims[claim.name], self._has_lent = claim, True
        try:
            fields = {"id": str(id_), "environment": self._environment, **shown}
            if not await self._say(self._agents.popleft(), fields):
                raise Abandoned("The agent that asked for it has gone.")
            yield
        finally:
            del self._claims[claim.name]

    async def serve(self) -> None:
        while not _is_cancelled():
            if message := await self._pop("requests", self._name):
                await self._answer(*wire.unpacked(message))

    async def _answer(self, request: dict[str, Any], body: bytes) -> None:
        claim, channel = self._claims.get(request["claim"]), request["channel"]
        finished = self._names.of("finished", request["claim"])

        async def deliver(part: Part | None) -> bool:
            if part is None:
                return await self._say(channel, wire.ENDED)
            return await self._say(channel, part._replace(text="")._asdict(), part.text.encode())

        match request:
            case _ if not (claim and claim.is_open):
                await deliver(None)
            case {"verb": "call", "method": method, "path": path, "headers": headers}:
                claim.begin_call(channel, Request(method, path, headers, body), deliver)
            case {"verb": "hang up"}:
                claim.hang_up(channel)
            case {"verb": "renew"}:
                claim.renew()
                await self._say(channel, {})
            case {"verb": "finish", "verdict": verdict}:
                try:
                    claim.finish(Verdict(**verdict))
                except InvalidInput as error:
                    await self._say(channel, {"problems": error.problems})
                    return
                with suppress(RedisError):
                    await self._broker.set(finished, 1, ex=wire.REMEMBERED_SECONDS)
                await self._say(channel, {})

    async def beat(self) -> None:
        """Shows that this desk is there. It never waits for the database, or its claims would seem to have ended."""
        attended = self._names.of("attended")
        while not _is_cancelled():
            if (self._unclaimed or self._claims) and not any(each.calls for each in self._claims.values()):
                moved()  # It is the agents' turn, so a restart would not help.
            with suppress(RedisError):
                await self._broker.set(self.alive_key, 1, ex=wire.ALIVE_SECONDS)
                if self._claims or self._has_lent:
                    self._has_lent = False
                    await self._broker.set(attended, 1, ex=2 * BEAT_SECONDS)
                self._is_waiting = bool(self._unclaimed) and not await self._broker.exists(attended)
            await asyncio.sleep(BEAT_SECONDS)

    async def report(self) -> None:
        """Says on the run's page when no agent is at any of the run's desks."""
        may_be_shown = True  # By a desk that was killed.
        while not _is_cancelled():
            if self._is_waiting or may_be_shown:
                await self._show(may_be_shown := self._is_waiting)
            await asyncio.sleep(BEAT_SECONDS)

    @patiently
    def _show(self, is_waiting: bool) -> None:
        with suppress(LeaseLost), self._run.writing() as run:
            if is_waiting and run.phase != AWAITS_AGENT:
                self._phase_before = run.phase
                run.change(phase=AWAITS_AGENT)
            elif not is_waiting and run.phase == AWAITS_AGENT:
                run.change(phase=self._phase_before)

    async def _pop(self, *name: str) -> bytes | None:
        try:
            found = await self._broker.blpop([self._names.of(*name)], BEAT_SECONDS)
        except RedisError:
            await asyncio.sleep(BEAT_SECONDS)
            return None
        return found[1] if found else None

    async def _say(self, channel: str | bytes, fields: dict[str, Any], body: bytes = b"") -> bool:
        """Whether anybody heard it."""
        message = wire.packed(fields, body)
        try:
            if len(message) > wire.MAX_PUBLISHED_BYTES:
                key = self._names.of("large", secrets.token_hex(12))
                await self._broker.set(key, message, ex=wire.ALIVE_SECONDS)
                message = key.encode()
            return bool(await self._broker.publish(channel, message))
        except RedisError:
            return False
