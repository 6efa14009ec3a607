"""Starts a server or attaches to running ones, for as long as a run needs them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from rollouts.engines.vllm.client import Client
from rollouts.engines.vllm.engine import VllmEngine
from rollouts.engines.vllm.process import prepared_process
from rollouts.engines.vllm.serving import Serving

__all__ = ["Serving", "VllmEngine", "open_vllm"]


@asynccontextmanager
async def open_vllm(serving: Serving) -> AsyncIterator[VllmEngine]:
    """A `Replica` that samples the base model, as version 0, until it is given other weights."""
    async with AsyncExitStack() as stack:
        # A connection for each request: one that the server had closed as idle would look like its death.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        if urls := serving.config.vllm.urls:
            await serving.report("Attaching to vLLM")
            clients = [Client(session, url, f"The vLLM server at {url}") for url in dict.fromkeys(urls)]
            engine = VllmEngine(serving, clients, None)
        else:
            await serving.report("Starting vLLM")
            process = stack.enter_context(prepared_process(serving))
            engine = VllmEngine(serving, [Client(session, process.url, "The vLLM server")], process)
        stack.push_async_callback(engine.close)
        await engine.start()
        yield engine
