"""The Gym servers that we start: waits for them, notices a death, and starts the dead one again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp

from rollouts.errors import CoppiceError
from rollouts.providers.nemo_gym.launcher import GymLauncher, GymProcess
from rollouts.providers.nemo_gym.plan import GymServer, Plan

MAX_DEATHS = 3
DEATH_WINDOW_SECONDS = 600


class Fleet:
    def __init__(
        self,
        plan: Plan,
        launcher: GymLauncher,
        http: aiohttp.ClientSession,
        start_timeout: float,
        notify: Callable[[str], Awaitable[None]],
    ) -> None:
        self._plan, self._launcher, self._http = plan, launcher, http
        self._start_timeout, self._notify = start_timeout, notify
        self._up: set[str] = set()
        self._changed = asyncio.Condition()
        self._given_up: Exception | None = None
        self._next_death: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        supervisors = [asyncio.create_task(self._supervise(server)) for server in self._plan.servers]
        try:
            await self.ready()
            yield
        finally:
            for supervisor in supervisors:
                supervisor.cancel()
            await asyncio.gather(*supervisors, return_exceptions=True)

    async def ready(self) -> asyncio.Future[str]:
        """Waits until every server is up, and gives the future story of the next death.

        A death voids every rollout in flight: a server that has lost a session may well score it 0.
        """
        async with self._changed:
            await self._changed.wait_for(lambda: self._given_up or len(self._up) == len(self._plan.servers))
        if self._given_up:
            raise self._given_up
        return self._next_death

    async def _supervise(self, server: GymServer) -> None:
        deaths: list[float] = []
        try:
            while True:
                story = await self._live(server)
                deaths = [at for at in deaths if at > time.monotonic() - DEATH_WINDOW_SECONDS]
                deaths.append(time.monotonic())
                if len(deaths) == MAX_DEATHS:
                    raise CoppiceError(f"{MAX_DEATHS} times in {DEATH_WINDOW_SECONDS // 60} minutes, {story}")
                await self._notify(f"NeMo Gym's server '{server.name}' died, and is being started again.")
        except Exception as error:
            self._given_up = self._given_up or error
            await self._announce()

    async def _live(self, server: GymServer) -> str:
        """Runs the server until it dies."""
        variables = {"NEMO_GYM_CONFIG_DICT": self._plan.config, "NEMO_GYM_CONFIG_PATH": server.name}
        async with self._launcher.run("serve", server.file, cwd=server.file.parent, **variables) as process:
            await self._wait_for_start(server, process)
            self._up.add(server.name)
            await self._announce()
            status = await process.ended()
            self._up.remove(server.name)
            story = f"NeMo Gym's server '{server.name}' died with status {status}.\n{process.tail()}"
            self._next_death.set_result(story)
            self._next_death = asyncio.get_running_loop().create_future()
            return story

    async def _wait_for_start(self, server: GymServer, process: GymProcess) -> None:
        deadline = time.monotonic() + self._start_timeout
        while process.status is None and time.monotonic() < deadline:
            if await answers(self._http, server.url):
                return
            await asyncio.sleep(0.2)
        how = f"within {self._start_timeout:g} s" if process.status is None else f"(status {process.status})"
        raise CoppiceError(f"NeMo Gym's server '{server.name}' did not start {how}.\n{process.tail()}")

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()


async def answers(http: aiohttp.ClientSession, url: str) -> bool:
    try:
        async with http.get(url, timeout=aiohttp.ClientTimeout(total=10), allow_redirects=False) as response:
            return response.status < 500
    except (aiohttp.ClientError, TimeoutError):
        return False
