"""One episode's instance of an environment on the server."""

import asyncio
import base64
import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Any

from rollouts.errors import InfrastructureError
from rollouts.policy import Policy
from rollouts.providers.openreward import wire
from rollouts.providers.openreward.catalogue import Catalogue
from rollouts.providers.openreward.client import Refused, parsed
from rollouts.providers.openreward.events import joined_result
from rollouts.providers.results import sees_images
from rollouts.providers.step_rewards import StepRewards
from rollouts.providers.tool_loop import ToolResult
from rollouts.types import Row, ToolCall

PING_SECONDS = 10.0
DELETE_SECONDS = 10.0


class Session:
    prompt: list[wire.Block]
    offered: wire.ToolList

    def __init__(self, catalogue: Catalogue, policy: Policy | None = None) -> None:
        self._catalogue, self._client, self._id = catalogue, catalogue.client, str(uuid.uuid4())
        self.rewards = StepRewards(policy)
        self._sees_images = sees_images(policy)
        self.finished = False
        self.metadata: dict[str, Any] | None = None

    @contextlib.asynccontextmanager
    async def running(self, task_spec: Row, secrets: Mapping[str, str]) -> AsyncIterator[None]:
        """Creates the session and keeps it alive. It is deleted however the block ends."""
        pinging = asyncio.create_task(self._keep_alive())
        try:
            await self._create(task_spec, secrets)
            path = self._catalogue.path("prompt")
            self.prompt = await self._client.read(wire.BLOCKS, "GET", path, session=self._id)
            self.offered = await self._task_tools()
            yield
        finally:
            pinging.cancel()
            with contextlib.suppress(InfrastructureError):  # The episode's result stands without it.
                await self._client.send("POST", "/delete", session=self._id, timeout=DELETE_SECONDS)

    async def call(self, call: ToolCall) -> ToolResult:
        names = [tool.name for tool in self.offered.tools]
        if call.name not in names:  # The server would also run a tool that this task does not offer.
            return ToolResult(
                f"Error: there is no tool named '{call.name}'. The tools are: {', '.join(names)}."
            )
        return await self._call(call.name, call.arguments)

    async def submit(self, answer: str) -> None:
        """Has a final answer graded, where the environment has a tool for that."""
        if tool := self.offered.terminal_tool:
            await self._call(tool.name, {tool.arg: answer} if tool.arg else {})

    async def _call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        path = self._catalogue.path("call")
        stream = await self._client.send("POST", path, {"name": name, "input": arguments}, session=self._id)
        result = parsed(wire.RESULT, joined_result(stream), path)
        if isinstance(result, wire.Rejection):
            if result.is_the_servers_fault:
                raise InfrastructureError(f"The OpenReward server cannot run a tool. {result.error}")
            return ToolResult(f"Error: {result.error}")
        output = result.output
        if output.reward is not None:
            self.rewards.add(output.reward)
        self.finished, self.metadata = output.finished, output.metadata or self.metadata
        return ToolResult(wire.content_of(output.blocks, self._sees_images), done=output.finished)

    async def _create(self, task_spec: Row, secrets: Mapping[str, str]) -> None:
        """`ors-sdk` takes secrets in the body. `openreward` refuses them there, and takes them in a header."""
        body: dict[str, Any] = {"env_name": self._catalogue.name, "task_spec": task_spec}
        headers = {}
        if secrets:
            encoded = json.dumps({name: {"value": value} for name, value in secrets.items()}).encode()
            headers["X-Secrets"] = base64.b64encode(encoded).decode()
            try:
                await self._client.send(
                    "POST", "/create", body | {"secrets": dict(secrets)}, session=self._id
                )
                return
            except Refused as refusal:
                if refusal.status != 422:
                    raise
        await self._client.send("POST", "/create", body, session=self._id, headers=headers)

    async def _task_tools(self) -> wire.ToolList:
        try:
            path = self._catalogue.path("task_tools")
            return await self._client.read(wire.TOOLS, "GET", path, session=self._id)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return await self._catalogue.tools()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            with contextlib.suppress(InfrastructureError):  # A session that is lost fails its next call.
                await self._client.send("POST", "/ping", session=self._id)
