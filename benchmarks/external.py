"""Plays hundreds of external episodes on a real instance: how long pages take, and what the relay adds to a call.

The engine is a tiny model, so that the figures are the service's own.
"""

import asyncio
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
import httpx
import typer

from rollouts.gateway.server import Gateway
from rollouts.policy import Policy
from tests.support.instance import Instance
from tests.support.models import save_tiny_model
from tests.support.scripted import scripted_sampler

GROUP_SIZE = 8
TURNS = 3
PROBE = {"messages": [{"role": "user", "content": "name a colour " * 70}]}
"""Counting its tokens takes the whole way to the gateway and back, and none of the engine's time."""


async def timed(session: aiohttp.ClientSession, url: str, key: str, body: dict[str, Any]) -> float:
    began = time.perf_counter()
    async with session.post(url, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
        await response.read()
        response.raise_for_status()
    return (time.perf_counter() - began) * 1000


class Agents:
    def __init__(self, instance: Any, run: int, session: aiohttp.ClientSession, think: float) -> None:
        self._api, self._headers = f"{instance.url}/api/v1", instance.headers
        self._run, self._session, self._think = run, session, think
        self.held: dict[str, dict[str, Any]] = {}
        self.most = self.finished = 0

    async def claim(self) -> dict[str, Any] | None:
        while True:
            async with self._session.post(
                f"{self._api}/runs/{self._run}/claims/", headers=self._headers
            ) as got:
                if got.status == 410:
                    return None
                got.raise_for_status()
                if got.status == 201:
                    return dict(await got.json())

    async def play(self) -> None:
        while claim := await self.claim():
            self.held[claim["id"]] = claim
            self.most = max(self.most, len(self.held))
            for turn in range(TURNS):
                body = {"messages": [{"role": "user", "content": f"{claim['task']['text']} {turn}"}]}
                await timed(self._session, f"{claim['base_url']}/chat/completions", claim["api_key"], body)
                await asyncio.sleep(self._think * random.uniform(0.5, 1.5))
            del self.held[claim["id"]]
            finish = f"{self._api}/claims/{claim['id']}/finish/"
            await timed(
                self._session, finish, self._headers["Authorization"][7:], {"reward": random.random()}
            )
            self.finished += 1


async def measure(instance: Any, run: int, episodes: int, think: float) -> None:
    times: dict[str, list[float]] = defaultdict(list)
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        httpx.AsyncClient(base_url=instance.url, follow_redirects=True, trust_env=False) as browser,
        Gateway() as gateway,
        gateway.access(Policy(scripted_sampler([]), 0)) as direct,
    ):
        await browser.get(instance.sign_in_url)
        pages = {"the list of runs": "/", "the run's page": f"/runs/{run}/"}
        for path in pages.values():  # The first view compiles templates.
            await browser.get(path)
        agents = Agents(instance, run, session, think)
        playing = asyncio.gather(*(agents.play() for _ in range(episodes)))
        while not playing.done():
            await asyncio.sleep(0.2)
            if not agents.most:
                continue
            for name, path in pages.items():
                times[name].append(
                    (await browser.get(path)).raise_for_status().elapsed.total_seconds() * 1000
                )
            if len(agents.held) >= 0.5 * episodes:
                claim = next(reversed(agents.held.values()))
                for name, url, key in (
                    ("a call through the relay", claim["base_url"], claim["api_key"]),
                    ("a call to a gateway itself", direct.url, direct.key),
                ):
                    times[name].append(await timed(session, f"{url}/messages/count_tokens", key, PROBE))
        await playing
    print(f"{agents.finished} episodes were finished, {agents.most} at once.")
    for name, each in times.items():
        tail = quantiles(each, n=20)[-1]
        print(f"{name}: median {median(each):.1f} ms, 95% {tail:.1f}, most {max(each):.1f}, of {len(each)}")


def main(episodes: int = 256, steps: int = 3, think: float = 4.0) -> None:
    """Each episode makes three calls, and works for about `think` seconds after each."""
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        Instance(Path(folder) / "home") as up,
    ):
        model = save_tiny_model(Path(folder) / "model")
        environment = up.create_environment(dataset=up.upload(), provider={"kind": "external"}, rewards=[])
        sizes = {"groups_per_step": episodes // GROUP_SIZE, "group_size": GROUP_SIZE}
        run = up.launch(environment, model, steps=steps, **sizes)
        asyncio.run(measure(up, run, episodes, think))
        print(f"The run {up.wait_for(run)['status']}.")


if __name__ == "__main__":
    typer.run(main)
