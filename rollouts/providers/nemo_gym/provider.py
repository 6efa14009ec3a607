"""Hands each task to a Gym agent, and waits for its verdict while watching that Gym is alive."""

import asyncio
import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.gateway.access import Access
from rollouts.policy import Policy, exchanges_of
from rollouts.providers.base import Provider, Resources
from rollouts.providers.nemo_gym.config import NemoGymSettings
from rollouts.providers.nemo_gym.fleet import Fleet, answers
from rollouts.providers.nemo_gym.launcher import GymLauncher
from rollouts.providers.nemo_gym.model_server import model_server
from rollouts.providers.nemo_gym.plan import Plan, make_plan
from rollouts.providers.nemo_gym.rows import agent_name, run_request
from rollouts.providers.nemo_gym.verdict import outcome_of
from rollouts.types import Outcome, Row, Task


@asynccontextmanager
async def open_nemo_gym(config: NemoGymSettings, resources: Resources) -> AsyncIterator[Provider]:
    async with AsyncExitStack() as stack:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),  # Gym keeps a rollout's session in a cookie.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        )
        agents = Agents(await stack.enter_async_context(session), resources, config.idle_timeout)
        yield await (_launch(config, agents, stack) if config.configs else _connect(config, agents))


@dataclass(frozen=True)
class Agents:
    """How any agent is called."""

    http: aiohttp.ClientSession
    resources: Resources
    idle_timeout: float

    async def play(self, url: str, task: Task, policy: Policy, death: asyncio.Future[str] | None) -> Outcome:
        async with self.resources.gateway.access(policy) as access:
            request = run_request(task, access.id)
            running = asyncio.create_task(self._run(url, request))
            try:
                await self._watch(running, access, death)
            finally:
                running.cancel()  # Hanging up makes Gym abandon the episode.
                await asyncio.gather(running, return_exceptions=True)
        return outcome_of(*running.result(), request, access)

    async def _run(self, url: str, request: Row) -> tuple[int, str]:
        try:
            async with self.http.post(
                f"{url.rstrip('/')}/run", json=request, allow_redirects=False
            ) as answer:
                return answer.status, await answer.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise InfrastructureError(
                f"NeMo Gym's agent at {url} cannot be reached, or hung up.\n{error}"
            ) from None

    async def _watch(
        self, running: asyncio.Task[tuple[int, str]], access: Access, death: asyncio.Future[str] | None
    ) -> None:
        """Gym's servers wait for each other for ever, so a dead one shows only as silence."""
        calls, active = 0, time.monotonic()
        while not running.done():
            watched: list[asyncio.Future[Any]] = [running, death] if death else [running]
            await asyncio.wait(
                watched, timeout=min(1, self.idle_timeout), return_when=asyncio.FIRST_COMPLETED
            )
            if death and death.done():
                raise InfrastructureError(death.result())
            if access.in_flight or calls != len(exchanges_of(access.policy)):
                calls, active = len(exchanges_of(access.policy)), time.monotonic()
            elif time.monotonic() - active > self.idle_timeout and not running.done():
                raise InfrastructureError(
                    f"NeMo Gym's agent neither called the model nor answered for {self.idle_timeout:g} s. "
                    "One of its servers may be down, or unable to reach the gateway."
                )


@dataclass(frozen=True)
class Running(Provider):
    """Servers that the user has started."""

    config: NemoGymSettings
    agents: Agents

    async def play(self, task: Task, policy: Policy) -> Outcome:
        url, named = self.config.url, self.config.agent_urls
        return await self.agents.play(
            _route(task, named, url) if named or not url else url, task, policy, None
        )

    async def check(self) -> str:
        origin = await self.agents.resources.gateway.origin()
        return (
            f"The agents answer. Gym's policy_base_url must be {origin}/v1, "
            f"and its policy_api_key the secret {self.config.gateway_key_secret}."
        )


@dataclass(frozen=True)
class Launched(Provider):
    """Servers that we have started."""

    plan: Plan
    fleet: Fleet
    agents: Agents

    async def play(self, task: Task, policy: Policy) -> Outcome:
        named = self.plan.agent_urls()
        only, *others = set(named.values())
        url = _route(task, named, None if others else only)
        return await self.agents.play(url, task, policy, await self.fleet.ready())

    async def tasks(self, *, held_out: bool) -> list[Row]:
        type_, notify = "validation" if held_out else "train", self.agents.resources.notify
        for dataset in self.plan.datasets:
            if dataset.type == type_ and not dataset.file:
                await notify(
                    f"NeMo Gym's data file {dataset.declared} has not been downloaded, and is left out."
                )
        rows = await asyncio.to_thread(self.plan.rows, type_)
        if not rows and not held_out and (rows := await asyncio.to_thread(self.plan.rows, "example")):
            await notify(
                f"NeMo Gym's configs have no training data here, so their {len(rows)} examples are used."
            )
        return rows

    async def check(self) -> str:
        files = [f"{each.declared} ({each.type if each.file else 'missing'})" for each in self.plan.datasets]
        return (
            f"Its servers start: {', '.join(server.name for server in self.plan.servers)}. "
            f"Its data files are: {', '.join(files) or 'none'}."
        )


def _route(task: Task, named: Mapping[str, str], default: str | None) -> str:
    name = agent_name({**task.row, **task.hidden})
    if url := named.get(name) if name else default:
        return url
    problem = f"names '{name}'" if name else "names no agent"
    raise CoppiceError(f"Task {task.index} {problem}. Its agent_ref must name one of: {', '.join(named)}.")


async def _connect(config: NemoGymSettings, agents: Agents) -> Provider:
    resources = agents.resources
    if not (key := resources.secrets.get(config.gateway_key_secret or "", "").strip()):
        raise CoppiceError(
            f"The NeMo Gym provider needs the environment's secret {config.gateway_key_secret}."
        )
    if not re.search(r"[^:]:[1-9]\d*$", os.environ.get("COPPICE_GATEWAY_BIND", "")):
        raise CoppiceError(
            "A running NeMo Gym must know where the gateway is. Give the worker a fixed port, as in "
            "COPPICE_GATEWAY_BIND=127.0.0.1:8100, and give Gym policy_base_url=http://127.0.0.1:8100/v1."
        )
    for url in filter(None, [config.url, *config.agent_urls.values()]):
        if not await answers(agents.http, url):
            raise CoppiceError(f"NeMo Gym's agent at {url} cannot be reached.")
    resources.gateway.accesses.share(key)
    return Running(config, agents)


async def _launch(config: NemoGymSettings, agents: Agents, stack: AsyncExitStack) -> Provider:
    resources = agents.resources
    scratch = tempfile.TemporaryDirectory(prefix="coppice-gym-", ignore_cleanup_errors=True)
    launcher = _launcher(config, Path(stack.enter_context(scratch)), resources.secrets)
    model_port = await stack.enter_async_context(model_server(resources.gateway.accesses))
    plan = await make_plan(config, launcher, model_port)
    fleet = Fleet(plan, launcher, agents.http, config.start_timeout, resources.notify)
    await stack.enter_async_context(fleet.running())
    await resources.notify(
        "NeMo Gym's servers run outside the sandbox, with this worker's files and network."
    )
    return Launched(plan, fleet, agents)


def _launcher(config: NemoGymSettings, scratch: Path, secrets: Mapping[str, str]) -> GymLauncher:
    python = shutil.which(_expanded(config.python or ""))
    if python is None:
        raise CoppiceError(
            f"The worker has no interpreter {config.python}. Set `python` to one with nemo-gym."
        )
    directory = Path(_expanded(config.directory)).absolute() if config.directory else None
    if directory and not directory.is_dir():
        raise CoppiceError(f"The worker has no folder {directory}.")
    return GymLauncher(Path(python).absolute(), scratch, directory, secrets)


def _expanded(path: str) -> str:
    return str(Path.home() / path[2:]) if path.startswith("~/") else path
