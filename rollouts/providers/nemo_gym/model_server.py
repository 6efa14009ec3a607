"""The gateway in the role of Gym's model server, for the servers that we start.

Gym sends its model server no key. So this listens on loopback alone and adds the collector's key itself,
which leaves the rollout's id, unguessable and short-lived, as what a caller must know.
"""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from rollouts.gateway.access import MODEL, Accesses
from rollouts.gateway.dialect import new_id
from rollouts.gateway.refusals import Overflow
from rollouts.gateway.routes import application


@contextlib.asynccontextmanager
async def model_server(accesses: Accesses) -> AsyncIterator[int]:
    """Gives its port."""

    @web.middleware
    async def as_gym_expects(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers.copy()
        headers["Authorization"] = f"Bearer {accesses.shared_key}"
        request = request.clone(headers=headers)
        try:
            return await handler(request)
        except Overflow:
            if not request.path.endswith("/responses") or (await request.json()).get("stream"):
                raise
            return web.json_response(_out_of_room())

    app = application(accesses)
    app.middlewares.append(as_gym_expects)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _out_of_room() -> dict[str, Any]:
    """An error would crash Gym's agents. At this they stop, and have their work so far verified."""
    empty = {"type": "output_text", "text": "", "annotations": []}
    message = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": [empty]}
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": MODEL,
        "status": "incomplete",
        "incomplete_details": {"reason": "max_output_tokens"},
        "output": [{**message, "status": "incomplete"}],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
