"""Plays tasks in sessions of the user's factory, and applies the user's hooks."""

import json
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rollouts.chat.history import Exchange
from rollouts.crashes import note_crash
from rollouts.errors import ContextFull, CoppiceError, InfrastructureError
from rollouts.images.content import joined, openai_messages, text_of
from rollouts.policy import Policy, answering_exchange, exchanges_of
from rollouts.providers.agent_ending import raise_if_refused, stop_reason_of
from rollouts.providers.base import Provider, Resources
from rollouts.providers.openenv.harness.config import HarnessSettings
from rollouts.providers.openenv.harness.fork_server import ForkServer
from rollouts.providers.openenv.harness.guest.host import OVERRUN_SECONDS
from rollouts.providers.openenv.observations import with_images
from rollouts.providers.openenv.seeds import seed_in, seed_rows
from rollouts.providers.results import as_content
from rollouts.providers.tool_loop import ToolResult, converse
from rollouts.sandbox.program import Process
from rollouts.types import Outcome, Row, Task, ToolCall


@asynccontextmanager
async def open_harness(config: HarnessSettings, resources: Resources) -> AsyncIterator[Provider]:
    async with ForkServer(config, resources) as fork_server:
        yield Harness(config, fork_server, resources)


class Harness(Provider):
    def __init__(self, config: HarnessSettings, fork_server: ForkServer, resources: Resources) -> None:
        self._config, self._fork_server, self._gateway = config, fork_server, resources.gateway

    async def play(self, task: Task, policy: Policy) -> Outcome:
        async with self._fork_server.process() as process:
            if self._config.mode == "loop_owning":
                outcome = await self._wait_for_agent(process, task, policy)
            else:
                await self._create(process, task, {})
                drive = self._follow_adapter if self._config.adapter else self._offer_tools
                outcome = await drive(process, policy)
                answer = await self._choose_calls(process, policy)
                if answer and not outcome.messages:
                    outcome = replace(outcome, messages=answer.conversation)
            return await self._judged(process, task, outcome, exchanges_of(policy))

    async def tasks(self, *, held_out: bool) -> list[Row]:
        return seed_rows(self._config.held_out_tasks if held_out else self._config.tasks, held_out=held_out)

    async def check(self) -> str:
        """Makes no session: that takes a task, and may start an agent or rent a machine."""
        hooks = ", ".join(self._fork_server.hooks) or "none"
        return f"The factory loads, {self._fork_server.sandbox.describe()}. Its hooks are: {hooks}."

    async def _create(self, process: Process, task: Task, gateway: dict[str, str]) -> None:
        prompt = openai_messages(task.messages)
        given: Any = {**task.row, "messages": prompt} if prompt else task.row
        if column := self._config.task_column:
            if column not in given:
                raise CoppiceError(f"Task {task.index} has no column '{column}', which task_column names.")
            given = given[column]
        seed = seed_in(task.row, task.seed)
        await process.ask(
            "create",
            task=given,
            seed=seed,
            episode_id=uuid.uuid4().hex,
            gateway=gateway,
            prompt=prompt,
        )

    async def _offer_tools(self, process: Process, policy: Policy) -> Outcome:
        opening = await process.ask("opening")
        if not (messages := opening["messages"]):
            raise CoppiceError("The session has no initial messages, and the environment has no prompt.")
        return await converse(policy, messages, opening["tools"], partial(_run_tool, process), self._config)

    async def _follow_adapter(self, process: Process, policy: Policy) -> Outcome:
        request = await process.ask("adapt", max_turns=self._config.max_turns)
        while "ended" not in request:
            try:
                message = (await policy.chat(request["messages"], request["tools"])).message
            except ContextFull:
                message = None
            request = await process.exchange({"answer": message}, self._config.timeout)
        answer, stop_reason = _main_exchange(exchanges_of(policy)), request["ended"]
        if stop_reason == "stop" and answer:
            stop_reason = answer.reply.finish_reason
        return Outcome(request["transcript"], stop_reason)

    async def _wait_for_agent(self, process: Process, task: Task, policy: Policy) -> Outcome:
        seconds = self._config.agent_timeout
        # Access ends before verifying, so an agent that is still at work can get no further.
        async with self._gateway.access(policy) as access:
            url = f"{self._fork_server.origin or access.origin}{access.path}/v1"
            await self._create(process, task, {"base_url": url, "api_key": access.key, "model": access.model})
            request = {"method": "wait", "arguments": {"seconds": seconds}}
            try:
                exit_code = await process.exchange(request, seconds + OVERRUN_SECONDS + self._config.timeout)
            except InfrastructureError:
                raise_if_refused(access)  # It names the cause, which the session's own error may not.
                raise
        answer = await self._choose_calls(process, policy)
        ending = "ran out of time" if exit_code is None else f"exited with {exit_code}"
        stop_reason = stop_reason_of(access, answer, timed_out=exit_code is None, ending=ending)
        if exit_code and stop_reason != "context_full":
            note_crash("agent", f"exit code {exit_code}", "")
        return Outcome(answer.conversation if answer else [], stop_reason, {"exit_code": exit_code})

    async def _choose_calls(self, process: Process, policy: Policy) -> Exchange | None:
        """Applies the hook `train_call`, and gives the exchange that then holds the answer."""
        exchanges = exchanges_of(policy)
        if "train_call" in self._fork_server.hooks:
            for index, exchange in enumerate(exchanges):
                exchange.call.trained &= await process.ask("train_call", call=_call_view(index, exchange))
        return _main_exchange(exchanges)

    async def _judged(
        self, process: Process, task: Task, outcome: Outcome, exchanges: list[Exchange]
    ) -> Outcome:
        calls = [call for exchange in exchanges for call in exchange.reply.tool_calls]
        counts = {"turns": len(exchanges), "tool_calls": sum(not call.error for call in calls)}
        final_state = {"done": outcome.stop_reason == "stop", "metrics": counts, "events": []}
        transcript = openai_messages(outcome.messages)
        verdict = await process.ask("verify", transcript=transcript, final_state=final_state)
        facts = {
            **verdict,
            **counts,
            "tool_counts": dict(Counter(call.name for call in calls if not call.error)),
            "malformed_calls": len(calls) - counts["tool_calls"],
            "timed_out": outcome.stop_reason == "agent_timeout",
            "exit_code": outcome.info.get("exit_code"),
        }
        reward = verdict["env_reward"]
        if "reward" in self._fork_server.hooks:
            context = {"task": task.row | task.hidden, "messages": transcript}
            reward = await process.ask(
                "reward", outcome={**facts, **context, "stop_reason": outcome.stop_reason}
            )
        info = json.loads(json.dumps(facts), parse_constant=lambda _: None)  # NaN cannot be stored.
        return replace(outcome, info=info, reward=reward)


async def _run_tool(process: Process, call: ToolCall) -> ToolResult:
    result = await process.ask("call_tool", name=call.name, arguments=call.arguments)
    content = as_content(with_images(result["data"]))
    if result["error"] and result["error"] not in text_of(content):
        content = joined([f"Error: {result['error']}", content])
        content = content.strip() if isinstance(content, str) else content
    return ToolResult(content, bool(result["done"]))


def _main_exchange(exchanges: list[Exchange]) -> Exchange | None:
    """Prefers those that offered tools. An agent's side calls, such as naming its session, offer none."""
    trained = [exchange for exchange in exchanges if exchange.call.trained] or exchanges
    return answering_exchange([each for each in trained if each.tools and not each.side_call] or trained)


def _call_view(index: int, exchange: Exchange) -> dict[str, Any]:
    calls = (call for call in exchange.reply.tool_calls if not call.error)
    return {
        "index": index,
        "messages": openai_messages(exchange.asked),
        "tools": exchange.tools,
        "reply": exchange.reply.text,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in calls],
    }
