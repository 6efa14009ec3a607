"""Refuses oversized requests before Django spools them, which it does ahead of any view or login."""

import json
from typing import Any

from django.conf import settings

from webapp.tables import MAX_BYTES

FORM_OVERHEAD_BYTES = 2**16


class BodyLimit:
    def __init__(self, application: Any) -> None:
        self._application = application

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = dict(scope["headers"])
        if headers.get(b"content-type", b"").lower().startswith(b"multipart/form-data"):
            field, limit, room = "file", MAX_BYTES, MAX_BYTES + FORM_OVERHEAD_BYTES
        else:
            field, limit = "body", settings.DATA_UPLOAD_MAX_MEMORY_SIZE
            room = limit
        if int(headers.get(b"content-length", 0)) > room:
            return await _refuse(send, field, limit)

        async def receive_within_limit() -> Any:
            """A chunked request states no length."""
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room >= 0:
                return message
            await _refuse(send, field, limit)
            return {"type": "http.disconnect"}

        await self._application(scope, receive_within_limit, send)


def too_large(field: str, limit: int) -> str:
    return f"The {field} is larger than the limit of {limit // 2**20} MiB."


async def _refuse(send: Any, field: str, limit: int) -> None:
    body = json.dumps({field: [too_large(field, limit)]}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": 413, "headers": headers})
    await send({"type": "http.response.body", "body": body})
