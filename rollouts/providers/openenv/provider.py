"""Plays tasks against an OpenEnv server, with one session for each rollout."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import aiohttp

from rollouts.errors import ContextFull, CoppiceError, InfrastructureError
from rollouts.images.content import text_of
from rollouts.policy import Policy
from rollouts.providers.base import Provider, Resources
from rollouts.providers.exception_watch import ExceptionWatch
from rollouts.providers.openenv.actions import ActionFormat, takes_tool_calls
from rollouts.providers.openenv.client import OpenEnvClient, ServerFull
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.openenv.episode import Episode, Rejected
from rollouts.providers.openenv.observations import as_messages, following, opening
from rollouts.providers.openenv.seeds import seed_in, seed_rows
from rollouts.providers.openenv.session import Refusal
from rollouts.providers.tool_loop import converse
from rollouts.redaction import shortened
from rollouts.types import Message, Outcome, Row, Task

CHECK_PATIENCE_SECONDS = 2


@asynccontextmanager
async def open_openenv(config: OpenEnvSettings, resources: Resources) -> AsyncIterator[Provider]:
    key = resources.secrets.get(config.api_key_secret or "", "").strip()
    if config.api_key_secret and not key:
        raise CoppiceError(f"The OpenEnv server needs the environment's secret {config.api_key_secret}.")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # Each rollout holds a connection for as long as it lasts.
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(),
    ) as http:
        client = OpenEnvClient(config, http, resources.notify)
        yield OpenEnv(config, client, await client.request("schema"), ExceptionWatch(resources.notify))


class OpenEnv(Provider):
    def __init__(
        self, config: OpenEnvSettings, client: OpenEnvClient, schemas: Any, exceptions: ExceptionWatch
    ) -> None:
        if not isinstance(schemas, dict) or not isinstance(action := schemas.get("action"), dict):
            raise CoppiceError(f"{config.url}/schema describes no action. Is it an OpenEnv server?")
        self._config, self._client, self._exceptions = config, client, exceptions
        uses_tools = takes_tool_calls(action) if config.mode == "auto" else config.mode == "mcp"
        self._actions = None if uses_tools else ActionFormat(config, action)

    async def play(self, task: Task, policy: Policy) -> Outcome:
        config = self._config
        arguments = {**config.reset, **task.row}
        arguments["seed"] = seed_in(arguments, task.seed)
        async with self._client.episode(arguments, config.capacity_timeout) as (session, first):
            episode = Episode(config, session, first, self._exceptions, policy)
            if episode.done:
                raise InfrastructureError("The OpenEnv server's episode was over as soon as it was reset.")
            instructions = self._actions.instructions if self._actions else None
            messages = opening(config, task, episode.observation, instructions, policy)
            if self._actions:
                outcome = await self._act(episode, self._actions, messages, policy)
            else:
                outcome = await converse(policy, messages, await episode.tools(), episode.call_tool, config)
            outcome = replace(outcome, info=await episode.summary())
            return episode.rewards.scored(outcome, config.reward, config.default_reward)

    async def _act(
        self, episode: Episode, actions: ActionFormat, messages: list[Message], policy: Policy
    ) -> Outcome:
        for _ in range(self._config.max_turns):
            try:
                reply = await policy.chat(messages)
            except ContextFull:
                return Outcome(messages, "context_full")
            messages.append(reply.message)
            try:
                await episode.step(actions.read(reply.text))
                news = following(self._config, episode.observation, policy)
            except Rejected as rejection:
                text = shortened(f"Error: {rejection}", self._config.max_result_chars)
                news = [{"role": "user", "content": text}]
            if episode.done:
                return Outcome([*messages, *news], reply.finish_reason)
            messages += news or [{"role": "user", "content": "(no output)"}]
        return Outcome(messages, "max_turns")

    async def tasks(self, *, held_out: bool) -> list[Row]:
        config = self._config
        limit = config.held_out_tasks if held_out else config.tasks
        if not config.split:
            return seed_rows(limit, held_out=held_out)
        if not (split := config.eval_split if held_out else config.split):
            return []
        name = (await self._client.request("list_environments"))[0]
        count = (await self._client.request(f"{name}/num_tasks", {"split": split}))["num_tasks"]
        taken = min(count, limit)  # Spread out, since splits are often sorted.
        return [{"split": split, "index": place * count // taken} for place in range(taken)]

    async def check(self) -> str:
        rows = await self.tasks(held_out=False) if self._config.split else []
        arguments = {**self._config.reset, **(rows[0] if rows else {})}
        arguments["seed"] = seed_in(arguments, 0)
        try:
            async with self._client.episode(arguments, CHECK_PATIENCE_SECONDS) as (session, first):
                episode = Episode(self._config, session, first, self._exceptions)
                shown = as_messages(self._config, episode.observation)
                found = await self._describe(episode)
        except ServerFull:
            return "The server answers, but all its sessions are taken. Rollouts would wait for one."
        except Refusal as refusal:
            if refusal.code != "EXECUTION_ERROR":
                raise
            return f"The server answers, but could not be reset without a dataset's row: {refusal.message}"
        if not shown:
            return f"{found} Its first observation is empty, so the prompt must state the task."
        return f"{found} It begins with: {shortened(text_of(shown[-1]['content'], image='[image]'), 300)}"

    async def _describe(self, episode: Episode) -> str:
        if not self._actions:
            names = (tool["function"]["name"] for tool in await episode.tools())
            return f"It is an MCP environment. Its tools are: {', '.join(names)}."
        form = f"the action's '{self._actions.field}'" if self._actions.field else "an action in JSON"
        return f"It is a step environment, and each reply is {form}."
