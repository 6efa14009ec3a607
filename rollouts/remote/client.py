"""Asks the server for chat completions, and tells its refusals apart."""

import asyncio
import re
from typing import Any

import httpx

from rollouts.errors import ContextFull, CoppiceError, InfrastructureError
from rollouts.remote.config import RemoteModel
from rollouts.runtime.chat_server import ChatServer

_OVERFLOW = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)


class ChatClient:
    def __init__(self, config: RemoteModel, server: ChatServer) -> None:
        self.config, self._server = config, server
        self._limit_name = "max_tokens"

    async def complete(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> httpx.Response:
        """An `InfrastructureError` costs one rollout. Any other `CoppiceError` would meet every request alike."""
        optional = {"tools": tools or None, "temperature": self.config.temperature}
        body: dict[str, Any] = {"model": self.config.model, "messages": messages}
        body |= {name: value for name, value in optional.items() if value is not None}
        return await self._server.ask(lambda _: self._attempt(body))

    async def _attempt(self, body: dict[str, Any]) -> httpx.Response:
        limit_name = self._limit_name
        try:
            async with asyncio.timeout(self.config.timeout):
                response = await self._server.post({**body, limit_name: self.config.max_tokens})
        except TimeoutError:
            raise InfrastructureError(f"The model gave no reply within {self.config.timeout:g} s.") from None
        if response.is_success:
            return response
        refusal = self._server.refusal(response)
        if response.status_code not in (400, 413, 422):
            raise CoppiceError(refusal)
        if _OVERFLOW.search(response.text):
            raise ContextFull(refusal)
        if limit_name == "max_tokens" and "max_completion_tokens" in response.text:
            self._limit_name = "max_completion_tokens"  # As OpenAI's newer models ask.
            return await self._attempt(body)
        raise InfrastructureError(refusal)
