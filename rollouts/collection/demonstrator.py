"""Takes a group runner's place for supervised training. A demonstration is a call that nobody sampled."""

import asyncio
import sys
from dataclasses import dataclass, field

from rollouts.chat.format import ChatFormat
from rollouts.chat.tool_calls import Tools
from rollouts.chat.written_reply import reply_ids
from rollouts.collection.group_runner import GroupRunner, Round
from rollouts.engines.base import Request, Sampling
from rollouts.errors import CoppiceError
from rollouts.policy import Policy, Sampler, recorded_rollout
from rollouts.prompts.demonstrations import conversation_of, is_learnt
from rollouts.prompts.tasks import Tasks
from rollouts.prompts.templates import offered_tools
from rollouts.providers import tools as python_tools
from rollouts.runtime.progress import moved
from rollouts.types import Call, Group, Outcome, Rollout


@dataclass
class _Reciter:
    """An engine that says what it was told to."""

    version: int
    ids: list[int] = field(default_factory=list)
    context_length: int = sys.maxsize

    async def generate(self, request: Request) -> Call:
        return Call(request.prompt_ids, self.ids, [0.0] * len(self.ids), [self.version] * len(self.ids))


class Demonstrator:
    def __init__(self, runner: GroupRunner, chat: ChatFormat) -> None:
        self._chat, provider = chat, runner.provider
        self._tools: Tools = provider.schemas if isinstance(provider, python_tools.Tools) else []

    async def play(self, tasks: Tasks, index: int, round_: Round, seed: int) -> Group:
        return Group(index, [await self._rollout(tasks, index, round_.step)])

    async def check(self, tasks: Tasks, context_length: int | None) -> None:
        """Renders every row, so that a bad one fails the run at its start."""
        for index in range(len(tasks)):
            tokens = max(len(call.ids) for call in (await self._rollout(tasks, index, 0)).calls)
            if context_length and tokens > context_length:
                raise CoppiceError(
                    f"Task {index} of dataset '{tasks.name}' has {tokens} tokens, and the context holds "
                    f"{context_length}. Set max_trace_tokens to leave such rows out."
                )
            moved()

    async def _rollout(self, tasks: Tasks, index: int, version: int) -> Rollout:
        task, row, engine = tasks[index], tasks.whole_row(index), _Reciter(version)
        policy = Policy(Sampler(engine, self._chat, Sampling()), seed=0)
        tools = offered_tools(row) or self._tools
        try:
            messages = conversation_of(tasks.spec.prompt, task, row)
            if not tools and any("tool_calls" in each for each in messages):
                raise CoppiceError("It calls tools, so it needs their schemas in a 'tools' column.")
            for place, message in enumerate(messages):
                if is_learnt(message):
                    engine.ids = reply_ids(self._chat, messages[:place], message, tools)
                    await policy.chat(messages[:place], tools)
                    await asyncio.sleep(0)  # Nothing here waits, and evaluations share the loop.
        except CoppiceError as error:
            raise CoppiceError(
                f"Task {index} of dataset '{tasks.name}' is no demonstration. {error}"
            ) from None
        return recorded_rollout(policy, Outcome(messages))
