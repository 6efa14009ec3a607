"""Takes a group runner's place for supervised training. A demonstration is a call that nobody sampled."""

import asyncio
import sys
from dataclasses import dataclass, field, replace

from rollouts.chat.format import ChatFormat
from rollouts.chat.tool_calls import Tools
from rollouts.chat.written_reply import reply_ids
from rollouts.collection.group_runner import GroupRunner, Round
from rollouts.engines.base import Request, Sampling
from rollouts.errors import CoppiceError
from rollouts.images.references import resolved
from rollouts.policy import Policy, Sampler, recorded_rollout
from rollouts.prompts.demonstrations import PLAIN_PROVIDERS, conversation_of, is_learnt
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


def prompt_doubt(name: str, runner: GroupRunner, tasks: Tasks) -> str | None:
    kind, prompt = runner.spec.provider.kind, tasks.spec.prompt
    if kind in PLAIN_PROVIDERS or not (prompt and prompt.assistant):
        return None
    return (
        f"The demonstrations of '{name}' answer the environment's prompt as it stands. Any instructions, observations "
        f"or tools that its {kind} provider adds in a rollout are missing from them. To train with those, name whole "
        "conversations as loss.dataset."
    )


class Demonstrator:
    def __init__(self, runner: GroupRunner, chat: ChatFormat) -> None:
        self._runner, self._chat, provider = runner, chat, runner.provider
        self._tools: Tools = provider.schemas if isinstance(provider, python_tools.Tools) else []
        settings = runner.spec.provider
        self._may_add_text = isinstance(settings, python_tools.ToolsConfig) and bool(settings.tool_class())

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
        tools, prompt = self._tools or offered_tools(row), tasks.spec.prompt
        try:
            if self._may_add_text and prompt and prompt.assistant:
                silent = Sampler(_Reciter(version, [min(self._chat.stop_ids)]), self._chat, Sampling())
                task = replace(task, messages=await self._runner.opening(await tasks.load(index), silent))
            messages = await resolved(conversation_of(prompt, task, row), tasks.images)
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
