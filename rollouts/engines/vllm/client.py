"""Requests to one server, with its failures sorted into those that waiting may cure and the rest."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import aiohttp

from rollouts.errors import CoppiceError

ANSWER_SECONDS = 60.0
UPDATE_SECONDS = 600.0


class ServerLost(CoppiceError):
    """The server is dead, hung or out of reach. The message is a clause that says how."""


class Refused(CoppiceError):
    """The server is alive and says no."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str, title: str) -> None:
        self._session, self.url = session, url.rstrip("/").removesuffix("/v1")
        self.title = title
        """What messages call this server."""

    async def get(self, path: str) -> str:
        return await self._request("GET", path, None, ANSWER_SECONDS)

    async def get_json(self, path: str) -> Any:
        return self._parsed(path, await self.get(path))

    async def post(self, path: str, body: Any = None, seconds: float | None = UPDATE_SECONDS) -> str:
        return await self._request("POST", path, body, seconds)

    async def post_json(self, path: str, body: Any, seconds: float | None = UPDATE_SECONDS) -> Any:
        return self._parsed(path, await self.post(path, body, seconds))

    async def post_for_events(self, path: str, body: Any) -> AsyncGenerator[Any, None]:
        """The data of each server-sent event. Closing it early hangs up, which aborts the request."""
        async with self._response("POST", path, body, None) as response:
            unfinished = b""
            async for received in response.content.iter_any():  # A line may pass aiohttp's limit for one.
                *lines, unfinished = (unfinished + received).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        text = line.removeprefix(b"data: ").decode(errors="replace")
                        if "error" in (data := self._parsed(path, text)):
                            await self._fail(path, 500, text)
                        yield data

    async def call_workers(self, method: str, **arguments: object) -> list[Any]:
        """What each of the server's workers answers."""
        body = {"method": method, "kwargs": {name: str(value) for name, value in arguments.items()}}
        answers: list[Any] = (await self.post_json("/collective_rpc", body))["results"]
        if errors := [answer["error"] for answer in answers if answer and "error" in answer]:
            raise Refused(f"{self.title} could not take the weights: {errors[0]}", 500)
        return answers

    async def _request(self, method: str, path: str, body: Any, seconds: float | None) -> str:
        async with self._response(method, path, body, seconds) as response:
            return await response.text(errors="replace")

    @asynccontextmanager
    async def _response(
        self, method: str, path: str, body: Any, seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=ANSWER_SECONDS)
        try:
            async with self._session.request(
                method, self.url + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    await self._fail(path, response.status, await response.text(errors="replace"))
                yield response
        except TimeoutError:
            raise ServerLost(f"it did not answer {path} in {seconds or ANSWER_SECONDS:g} s") from None
        except aiohttp.ClientError as error:
            raise ServerLost(f"it could not be reached ({error})") from None

    async def _fail(self, path: str, status: int, text: str) -> NoReturn:
        answer = f"answered {path} with status {status}: {_message(text)}".removesuffix(": ")
        if status > 500 or (status == 500 and path == "/health"):
            raise ServerLost(f"it {answer}")
        if status == 500:
            await self.get("/health")  # Tells a dead engine from one failed request.
        raise Refused(f"{self.title} {answer}", status)

    def _parsed(self, path: str, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            raise Refused(f"{self.title} answered {path} with no JSON: {text[:200]}", 200) from None


def _message(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])[:1000]
    except (ValueError, KeyError, TypeError):
        return text[:1000]
