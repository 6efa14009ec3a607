"""Plays and scores one group. Training and evaluation both come through here."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rollouts.collection.deterministic_batching import DeterministicBatcher, Room
from rollouts.collection.faults import FaultWatch
from rollouts.collection.seeds import derive_seed
from rollouts.crashes import noting_crashes
from rollouts.environment import EnvironmentSpec
from rollouts.errors import Abandoned, ContextFull, InfrastructureError
from rollouts.images.content import normalized_messages, text_of
from rollouts.images.image import BadImage
from rollouts.images.references import hashes_in, without_urls
from rollouts.policy import Policy, Sampler, exchanges_of, recorded_rollout
from rollouts.prompts.tasks import Tasks
from rollouts.providers.base import Provider
from rollouts.providers.results import LEFT_OUT
from rollouts.redaction import Redactor, shortened
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.scorer import Scorer
from rollouts.rewards.turns import note_turns
from rollouts.runtime.progress import awaiting
from rollouts.runtime.retries import raises, retried
from rollouts.types import Group, Message, Outcome, Rollout, StopReason, Task

MAX_PAUSE_SECONDS = 60
MAX_CRASH_CHARS = 500
MAX_OFFERS = 10
"""A task that so many agents have abandoned may well be what ends them."""


@dataclass(frozen=True)
class Round:
    """How a group is to be played."""

    sampler: Sampler
    size: int
    step: int
    total_steps: int | None = None
    batcher: DeterministicBatcher | None = None
    """Takes the place of the sampler's engine, in a deterministic run."""
    make_policy: Callable[..., Policy] = Policy
    held_out: bool = False


class GroupRunner:
    def __init__(
        self,
        name: str,
        spec: EnvironmentSpec,
        provider: Provider,
        scorer: Scorer,
        redact: Redactor,
        notify: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        self.spec, self.provider = spec, provider
        self._name, self._scorer, self._redact, self._notify = name, scorer, redact, notify
        self._slots = asyncio.Semaphore(spec.max_concurrency)
        self._room = Room(spec.max_concurrency)
        self._faults = FaultWatch(name, spec.max_error_rate)

    async def play(self, tasks: Tasks, index: int, round_: Round, seed: int) -> Group:
        task = replace(await tasks.load(index), seed=seed % 2**31, held_out=round_.held_out)
        async with asyncio.TaskGroup() as siblings:
            seeds = (derive_seed(seed, sibling) for sibling in range(round_.size))
            playing = [self._begin(siblings, task, round_, each) for each in seeds]
        rollouts = [each.result() for each in playing]
        await self._warn_of_unseen_images(task, rollouts)
        row = tasks.whole_row(index)
        assignment = assignment_of(
            self.spec, row, round_.step, round_.total_steps, task.messages, tasks.images
        )
        await self._scorer.score(assignment, rollouts)
        return Group(index, [self._redacted(rollout) for rollout in rollouts])

    async def opening(self, task: Task, sampler: Sampler) -> list[Message]:
        """What the provider first asks of the model. The episode is not scored."""
        policy = Policy(sampler, 0, self._redact)
        async with self._slots:
            await self.provider.play(task, policy)
        return exchanges_of(policy)[0].asked

    async def _warn_of_unseen_images(self, task: Task, rollouts: list[Rollout]) -> None:
        """Once in a job."""
        if not (notify := self._notify):
            return
        asked = [message for rollout in rollouts for call in rollout.calls for message in call.messages[:-1]]
        if asked and hashes_in(task.messages) and not hashes_in(asked):
            cause = "its agent sent none of the prompt's. It must pass the task's messages on with their image parts"
        elif any(LEFT_OUT in text_of(message.get("content")) for message in asked):
            cause = f"it reads only text, so it got '{LEFT_OUT}' in their place"
        else:
            return
        self._notify = None
        await notify(f"The model was not shown the images of task {task.index} of '{self._name}': {cause}.")

    def _begin(
        self, siblings: asyncio.TaskGroup, task: Task, round_: Round, seed: int
    ) -> asyncio.Task[Rollout]:
        if not (batcher := round_.batcher):
            return siblings.create_task(self._retrying(task, round_, seed))
        seat = batcher.seat(self._room)
        seated = replace(round_, sampler=replace(round_.sampler, engine=seat))
        playing = siblings.create_task(self._retrying(task, seated, seed))
        playing.add_done_callback(lambda _: batcher.leave(seat))
        return playing

    async def _retrying(self, task: Task, round_: Round, seed: int) -> Rollout:
        spec, retries = self.spec, itertools.count()

        @retried(
            _is_fault, attempts=spec.retries + 1, pause=spec.retry_seconds, longest_pause=MAX_PAUSE_SECONDS
        )
        @retried(raises(Abandoned), pause=0)
        async def play() -> Rollout:
            retry = next(retries)
            policy = round_.make_policy(
                round_.sampler, derive_seed(seed, retry) if retry else seed, self._redact, spec.train_calls
            )
            async with self._slots:
                await self.provider.ready()
                with noting_crashes() as crashes:
                    rollout = await self._attempt(task, policy, may_offer_again=retry + 1 < MAX_OFFERS)
            rollout.retries, rollout.crashes = retry, crashes
            return rollout

        rollout = await play()
        self._faults.observe(
            self._redact(rollout.error) if rollout.stop_reason in ("error", "timeout") else None
        )
        return rollout

    async def _attempt(self, task: Task, policy: Policy, *, may_offer_again: bool) -> Rollout:
        fault: tuple[StopReason, str] | None = None
        began = time.monotonic()
        try:
            async with asyncio.timeout(self.spec.rollout_timeout) as deadline:
                with awaiting(f"a rollout of task {task.index}", waits_for_others=True):
                    outcome = await self.provider.play(task, policy)
            outcome = replace(
                outcome, messages=normalized_messages(outcome.messages), info=_by_hash(outcome.info)
            )
        except TimeoutError:
            if not deadline.expired():
                raise
            fault = "timeout", f"It was given up at its deadline of {self.spec.rollout_timeout:g} s."
        except (InfrastructureError, BadImage) as error:
            if isinstance(error, Abandoned) and may_offer_again:
                raise
            fault = "error", f"The environment failed. {error}"
        except ContextFull:
            outcome = Outcome([], "context_full")
        outcome = Outcome([], fault[0]) if fault else outcome
        rollout = recorded_rollout(policy, outcome)
        note_turns(rollout, outcome)
        for exchange in exchanges_of(policy):  # Only now, so that it has no say in which reply is the answer.
            exchange.call.trained &= self.spec.train_calls.trains_on(exchange.reply)
        rollout.messages = rollout.messages or task.messages
        rollout.seconds = time.monotonic() - began
        if fault:
            rollout.error = fault[1]
        elif not rollout.calls and rollout.stop_reason == "context_full":
            rollout.error = "The task's prompt alone fills the model's context."
        return rollout

    def _redacted(self, rollout: Rollout) -> Rollout:
        """Calls need none of this: the policy redacts what it is asked before the model sees it."""
        redact = self._redact
        scores = {
            name: replace(score, error=redact(score.error), notes=redact(score.notes))
            for name, score in rollout.scores.items()
        }
        return replace(
            rollout,
            messages=redact(rollout.messages),
            info=redact(rollout.info),
            error=redact(rollout.error),
            scores=scores,
            crashes={
                redact(cause): shortened(redact(text), MAX_CRASH_CHARS)
                for cause, text in rollout.crashes.items()
            },
        )


def _is_fault(outcome: object) -> bool:
    """A timeout is none: a deadline that was missed once is not waited for again."""
    return isinstance(outcome, Rollout) and outcome.stop_reason == "error"


def _by_hash(info: dict[str, Any]) -> dict[str, Any]:
    """So that an image in a tool's state is stored once, and not with every rollout."""
    with suppress(BadImage):
        return dict(without_urls(info))
    return info
