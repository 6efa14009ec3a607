"""A reward from a Hugging Face model. The model has a process of its own, which lasts as long as the job."""

import asyncio
import atexit
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.images.content import text_messages, text_of
from rollouts.rewards.base import Assignment, Reward
from rollouts.rewards.builtin import final_answer
from rollouts.rewards.config import RewardModel
from rollouts.rewards.python_host import checked_score
from rollouts.runtime.processes import ManagedProcess, OutputTail, describe_exit
from rollouts.runtime.progress import awaiting
from rollouts.sandbox.program import Process
from rollouts.types import Rollout, Score

SERVER = "rollouts.rewards.reward_model_server"
LOAD_SECONDS = 1800
"""The download included."""
EXIT_SECONDS = 1
OF_THE_MODEL = {"model", "revision", "device", "memory_mb", "concurrency"}
OF_A_QUESTION = {"class_label", "input", "max_tokens", "overlong"}


class ProcessDied(InfrastructureError):
    """It may have been killed for no fault of what it was asked."""


class ModelProcess:
    """It belongs to no event loop, since a job may run several in turn."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._turns: WeakKeyDictionary[object, asyncio.Lock] = WeakKeyDictionary()
        self.process: ManagedProcess | None = None
        self.commit: str | None = settings["revision"]
        atexit.register(self.stop)

    async def ask(self, question: dict[str, Any], seconds: float) -> Any:
        """The wait for its turn and for the model to load is not counted in `seconds`."""
        async with self._turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            with suppress(ProcessDied):
                return await self._ask(question, seconds)
            return await self._ask(question, seconds)

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            self._socket.close()
            process.stop(0)

    async def _ask(self, question: dict[str, Any], seconds: float) -> Any:
        if not self.process:
            await self._start()
        return await self._exchange(question, seconds)

    async def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", SERVER, str(theirs.fileno())]
            self.process = ManagedProcess(command, OutputTail(echo=True), pass_fds=[theirs.fileno()])
        try:
            # A restart loads the same commit, wherever the branch has gone since.
            self.commit = await self._exchange({**self._settings, "revision": self.commit}, LOAD_SECONDS)
        except BaseException:
            self.stop()
            raise

    async def _exchange(self, message: dict[str, Any], seconds: float) -> Any:
        process = self.process
        assert process
        channel = await Process.connect(self._socket.dup(), seconds)
        try:
            return await channel.exchange(message, seconds)
        except InfrastructureError:
            if not channel.alive:
                with suppress(TimeoutError):
                    status = await asyncio.wait_for(process.ended(), EXIT_SECONDS)
                    raise ProcessDied(f"Its process {describe_exit(status)}.") from None
            raise
        finally:
            if not channel.alive:  # Its late answer would be taken for the next question's.
                self.stop()
            channel.kill()


@cache
def model_process(**settings: Any) -> ModelProcess:
    """One for all of a job's environments, components and probes that name the same model."""
    return ModelProcess(settings)


@asynccontextmanager
async def open_reward_model(config: RewardModel) -> AsyncIterator[Reward]:
    reward = ModelReward(config, model_process(**config.model_dump(include=OF_THE_MODEL)))
    try:
        with awaiting(f"the model of reward '{config.label}'"):
            await reward.ask([])  # Also has its settings checked against the model.
    except InfrastructureError as error:
        raise CoppiceError(f"Reward '{config.label}' could not be loaded. {error}") from None
    yield reward


class ModelReward:
    def __init__(self, config: RewardModel, model: ModelProcess) -> None:
        self._config, self._model = config, model

    @property
    def notice(self) -> str | None:
        config, commit = self._config, self._model.commit
        if config.revision or not commit:
            return None
        return (
            f"Reward '{config.label}' uses commit {commit} of {config.model}. A run keeps to it. Set it as its "
            "`revision` if other runs and rescores should too."
        )

    async def ask(self, texts: list[dict[str, Any]]) -> Any:
        question = {"texts": texts, **self._config.model_dump(include=OF_A_QUESTION)}
        return await self._model.ask(question, self._config.timeout)

    async def score(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        """A batch never spans groups: padding moves a score's last bits, so timing would have a say in them."""
        try:
            answers = await self.ask([_texts(assignment, rollout) for rollout in rollouts])
        except InfrastructureError as error:
            return [Score(error=str(error))] * len(rollouts)
        return [self._score(answer) for answer in answers]

    def _score(self, answer: dict[str, Any]) -> Score:
        score = Score(error=answer["error"]) if "error" in answer else checked_score(answer["value"])
        if commit := self._model.commit:
            score.notes["revision"] = commit
        if self._config.overlong != "unscored" and "dropped" in answer:
            score.metrics[f"{self._config.label}_truncated"] = float(answer["dropped"] > 0)
            if answer["dropped"]:
                score.notes["truncated"] = f"The model did not read {answer['dropped']:,} of its tokens."
        return score


def _texts(assignment: Assignment, rollout: Rollout) -> dict[str, Any]:
    asked = [each for each in assignment.opening or rollout.messages if each.get("role") == "user"]
    reply = final_answer(rollout.completion, rollout.messages, rollout)
    return {
        "messages": text_messages(rollout.messages),
        "prompt": text_of(asked[-1].get("content")) if asked else "",
        "reply": reply or "",
    }
