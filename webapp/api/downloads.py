"""Sends a large file in constant memory."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, AnyStr

from asgiref.sync import sync_to_async
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from rest_framework.negotiation import DefaultContentNegotiation

CHUNK_BYTES = 2**20


def download_response(path: Path, filename: str, content_type: str) -> StreamingHttpResponse:
    """Under ASGI, Django reads a `FileResponse` whole into memory before it sends the first byte."""
    headers = {
        "Content-Length": path.stat().st_size,
        "Content-Disposition": content_disposition_header(as_attachment=True, filename=filename),
    }
    return StreamingHttpResponse(_chunks(path), content_type=content_type, headers=headers)


async def _chunks(path: Path) -> AsyncIterator[bytes]:
    with await asyncio.to_thread(path.open, "rb") as file:
        while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield chunk


async def one_by_one(chunks: Iterator[AnyStr]) -> AsyncIterator[AnyStr]:
    """Under ASGI, Django reads a plain iterator to its end before it sends the first byte."""
    take = sync_to_async(lambda: next(chunks, None))
    while (chunk := await take()) is not None:
        yield chunk


class AnyAccept(DefaultContentNegotiation):
    """For a route whose result is a file and whose errors are JSON."""

    def get_accept_list(self, request: Any) -> list[str]:
        return ["*/*"]
