"""Plays an OpenReward task: the server's prompt, then its tools until one says `finished`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import aiohttp

from rollouts.errors import CoppiceError
from rollouts.images.content import text_of
from rollouts.policy import Policy
from rollouts.providers.base import Provider, Resources
from rollouts.providers.exception_watch import ExceptionWatch
from rollouts.providers.openreward.catalogue import Catalogue, discover
from rollouts.providers.openreward.client import Client
from rollouts.providers.openreward.config import OpenRewardSettings
from rollouts.providers.openreward.events import ToolRaised
from rollouts.providers.openreward.session import Session
from rollouts.providers.openreward.wire import content_of
from rollouts.providers.results import sees_images
from rollouts.providers.tool_loop import ToolResult, converse, in_openai_form
from rollouts.types import Outcome, Row, Task, ToolCall


@asynccontextmanager
async def open_openreward(config: OpenRewardSettings, resources: Resources) -> AsyncIterator[Provider]:
    secrets = resources.secrets
    for name in filter(None, [config.api_key_secret, *config.session_secrets]):
        if name not in secrets:
            raise CoppiceError(f"The OpenReward provider needs the environment's secret {name}.")
    headers = {"X-API-Key": secrets[config.api_key_secret].strip()} if config.api_key_secret else {}
    # Idle connections are dropped before uvicorn would drop them (5 s), which can cost a request.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, cookie_jar=aiohttp.DummyCookieJar()
    ) as http:
        catalogue = await discover(Client(http, config.url, config.timeout), config)
        yield OpenReward(config, catalogue, resources)


class OpenReward(Provider):
    def __init__(self, config: OpenRewardSettings, catalogue: Catalogue, resources: Resources) -> None:
        self._config, self._catalogue = config, catalogue
        self._secrets = {name: resources.secrets[name] for name in config.session_secrets}
        self._exceptions = ExceptionWatch(resources.notify)

    async def play(self, task: Task, policy: Policy) -> Outcome:
        config, session = self._config, Session(self._catalogue, policy)
        # The server is the verifier too, so it gets the hidden columns.
        async with session.running({**task.row, **task.hidden}, self._secrets):
            messages = task.messages
            if not any(message["role"] == "user" for message in messages):
                messages = [
                    *messages,
                    {"role": "user", "content": content_of(session.prompt, sees_images(policy))},
                ]
            tools = [in_openai_form(**tool.model_dump()) for tool in session.offered.tools]
            run_tool = partial(self._telling, session) if config.on_exception == "tell" else session.call
            outcome = await converse(policy, messages, tools, run_tool, config)
            if outcome.stop_reason in ("stop", "length") and not session.finished:
                await session.submit(text_of(outcome.messages[-1].get("content")))
        info = {"finished": session.finished, "rewards": session.rewards.values, "metadata": session.metadata}
        return session.rewards.scored(replace(outcome, info=info), config.reward, config.default_reward)

    async def _telling(self, session: Session, call: ToolCall) -> ToolResult:
        try:
            result = await session.call(call)
        except ToolRaised as error:
            await self._exceptions.step_raised(error.message)
            return ToolResult(f"Error: {error.message}")
        self._exceptions.step_worked()
        return result

    async def tasks(self, *, held_out: bool) -> list[Row]:
        catalogue = self._catalogue
        split = catalogue.held_out_split if held_out else catalogue.training_split
        if split is None and not held_out:
            raise CoppiceError(
                f"'{catalogue.name}' has no split of type train. Set `split` to one of: "
                f"{', '.join(catalogue.splits)}."
            )
        return await catalogue.tasks(split, self._config.max_tasks) if split else []

    async def check(self) -> str:
        catalogue = self._catalogue
        counts = {split: await catalogue.count(split) for split in catalogue.splits}
        offered = await catalogue.tools()
        split = catalogue.training_split or catalogue.held_out_split
        specs = await catalogue.tasks(split, 1) if split else []
        if specs:
            session = Session(catalogue)
            async with session.running(specs[0], self._secrets):
                offered = session.offered
        return (
            f"'{catalogue.name}' answers{' and starts a session' if specs else ''}. "
            f"Its splits are: {', '.join(f'{name} ({count} tasks)' for name, count in counts.items())}. "
            f"Its tools are: {', '.join(tool.name for tool in offered.tools) or 'none'}."
        )
