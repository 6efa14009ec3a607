"""One rollout in an agent's hands, until the agent finishes it or lets it lapse."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import aiohttp

from rollouts.errors import Abandoned, InfrastructureError, InvalidInput
from rollouts.gateway.access import RECEIPT_HEADER, Access
from rollouts.policy import answering_exchange, exchanges_of
from rollouts.providers.agent_ending import stop_reason_of
from rollouts.redaction import shortened
from rollouts.rewards.turns import miscount
from rollouts.types import Outcome

MAX_ERROR_CHARS = 4000
OUT_OF_TOKENS = (
    "The model had just run out of tokens. If that is the cause, catch the error and send a low reward."
)


class Request(NamedTuple):
    """An agent's request to the gateway."""

    method: str
    path: str
    """Below the claim's own."""
    headers: dict[str, str]
    body: bytes


class Part(NamedTuple):
    """Of the gateway's answer. All but the last only keep a stream alive."""

    status: int
    content_type: str
    text: str
    is_last: bool = True


Deliver: TypeAlias = Callable[[Part | None], Awaitable[bool]]
"""Says whether the agent is still there to get it. None tells it that the claim has ended."""


@dataclass(frozen=True)
class Verdict:
    reward: float | None = None
    turn_rewards: list[float | None] | None = None
    turn_states: list[str | None] | None = None
    info: dict[str, Any] | None = None
    error: str | None = None
    given_back: bool = False


class Claim:
    def __init__(self, access: Access, session: aiohttp.ClientSession, seconds: float) -> None:
        self._access, self._session, self._seconds = access, session, seconds
        self.name = access.id
        self.is_open = True
        self._verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self.calls: dict[str, tuple[asyncio.Task[None], Deliver]] = {}
        """Those whose answer the agent still waits for."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._received: set[str] = set()
        """The calls whose answer reached the agent."""
        self._lost_a_reply = False
        self.renew()

    def renew(self) -> None:
        self._lapses_at = time.monotonic() + self._seconds

    def begin_call(self, name: str, request: Request, deliver: Deliver) -> None:
        task = asyncio.create_task(self._call(name, request, deliver))
        self.calls[name] = task, deliver
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def hang_up(self, name: str) -> None:
        if call := self.calls.pop(name, None):
            call[0].cancel()
        self._received.discard(name)  # Its reply may have been on the way.
        self.renew()

    def finish(self, verdict: Verdict) -> None:
        turns = sum(map(self._is_turn, self._received))
        for name in ("turn_rewards", "turn_states"):
            if not verdict.error and (given := getattr(verdict, name)) and len(given) != turns:
                raise InvalidInput({name: f"There are {miscount(len(given), name, turns)}"})
        self.is_open = False
        self._verdict.set_result(verdict)

    async def hold(self) -> None:
        """Until it is finished. It cannot lapse while the agent waits for the model."""
        try:
            while not self._verdict.done():
                left = self._seconds if self.calls else self._lapses_at - time.monotonic()
                if left <= 0:
                    raise Abandoned(f"Its claim lapsed: the agent was silent for {self._seconds:g} s.")
                await asyncio.wait([self._verdict], timeout=left)
        finally:
            self.is_open, cut_short = False, list(self.calls.values())
            for task, _ in cut_short:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            self._lost_a_reply |= not all(await asyncio.gather(*(deliver(None) for _, deliver in cut_short)))

    def outcome(self) -> Outcome:
        verdict, access = self._verdict.result(), self._access
        for (
            name,
            exchange,
        ) in access.receipts.items():  # To the gateway, a reply is delivered once it is here.
            exchange.call.trained &= name in self._received
        if verdict.given_back:
            raise Abandoned(f"Its claim was given back. {shortened(verdict.error or '', MAX_ERROR_CHARS)}")
        answer = answering_exchange(exchanges_of(access.policy))
        if verdict.error:
            is_cut = access.context_full or (answer and answer.reply.finish_reason == "length")
            hint = f"\n{OUT_OF_TOKENS}" if is_cut else ""
            raise InfrastructureError(
                f"The agent reported: {shortened(verdict.error, MAX_ERROR_CHARS)}{hint}"
            )
        if self._lost_a_reply:  # An agent that swallows the error would blame it on the model.
            raise Abandoned("The model's last reply was lost on its way to the agent.")
        stop_reason = stop_reason_of(access, answer, timed_out=False, ending="finished its claim")
        turns = verdict.turn_rewards or (), verdict.turn_states or ()
        return Outcome([], stop_reason, verdict.info or {}, verdict.reward, *turns)

    async def _call(self, name: str, request: Request, deliver: Deliver) -> None:
        try:
            answer = await self._ask_gateway(name, request, deliver)
        except (aiohttp.ClientError, ValueError) as error:
            answer = Part(502, "text/plain", f"The request could not be passed to the gateway: {error}")
        if not self.is_open:
            return
        is_turn, lost_before = self._is_turn(name), self._lost_a_reply
        # Counted first: the agent may act on the reply, and finish, before `deliver` returns.
        self._received.add(name)
        self._lost_a_reply &= not is_turn
        self.calls.pop(name, None)
        self.renew()
        if not await deliver(answer):
            self._received.discard(name)
            self._lost_a_reply |= lost_before or is_turn

    def _is_turn(self, name: str) -> bool:
        exchange = self._access.receipts.get(name)
        return bool(exchange and not exchange.side_call)

    async def _ask_gateway(self, name: str, request: Request, deliver: Deliver) -> Part:
        headers = request.headers | {"Authorization": f"Bearer {self._access.key}", RECEIPT_HEADER: name}
        url = f"http://gateway{self._access.path}/{request.path}"
        async with self._session.request(request.method, url, headers=headers, data=request.body) as response:
            first = await response.content.readany()
            while first.startswith(b":") and not response.content.at_eof():
                await deliver(Part(response.status, response.content_type, ": keep-alive\n\n", is_last=False))
                first = first.partition(b"\n\n")[2] or await response.content.readany()
            return Part(response.status, response.content_type, (first + await response.read()).decode())
