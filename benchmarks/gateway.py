"""Holds many rollouts open in one collector, and times their calls to its gateway. The engine answers at once."""

import asyncio
import json
import random
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median, quantiles

import aiohttp
import typer

from rollouts.chat.format import ChatFormat
from rollouts.collection.collector import Collector, Plan
from rollouts.collection.group_runner import GroupRunner
from rollouts.collection.mixture import Member, Mixture
from rollouts.engines.base import Request, Sampling
from rollouts.environment import EnvironmentSpec
from rollouts.gateway.access import Access
from rollouts.gateway.server import Gateway
from rollouts.modeling.files import model_folder
from rollouts.modeling.loading import load_tokenizer
from rollouts.policy import Policy, Sampler, exchanges_of
from rollouts.prompts.tasks import Tasks
from rollouts.providers.base import Provider
from rollouts.redaction import Redactor
from rollouts.rewards.scorer import Scorer
from rollouts.types import Call, Message, Outcome, Task
from trainer.store.memory import MemoryStore

WORDS = " ".join(topics.values()).split()
"""Python's own reference manual: prose with some code, as agents read."""
WORDS_PER_TURN = 100
GROUP_SIZE = 8
DEADLINE_SECONDS = 600


class ScriptedEngine:
    context_length = 1_000_000

    def __init__(self, reply: list[int], held_until: int) -> None:
        self._reply, self._still_expected = reply, held_until
        self._all_arrived = asyncio.Event()

    async def generate(self, request: Request) -> Call:
        self._still_expected -= 1
        if self._still_expected == 0:
            self._all_arrived.set()
        await self._all_arrived.wait()
        return Call(request.prompt_ids, self._reply, [-1.0] * len(self._reply), [0] * len(self._reply))


class Agent:
    def __init__(self, session: aiohttp.ClientSession, access: Access, history: list[Message]) -> None:
        self._session, self.access, self.history = session, access, history

    async def call(self, messages: list[Message]) -> float:
        """The round trip in milliseconds, the client's share included."""
        headers = {"Authorization": f"Bearer {self.access.key}"}
        began = time.perf_counter()
        async with self._session.post(
            f"{self.access.url}/chat/completions", data=json.dumps({"messages": messages}), headers=headers
        ) as response:
            answer = await response.json()
        milliseconds = (time.perf_counter() - began) * 1000
        self.history = [*messages, answer["choices"][0]["message"]]
        return milliseconds


class Holding(Provider):
    """Hands out each rollout's access, and keeps the rollout open until it is released."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.accesses: asyncio.Queue[Access] = asyncio.Queue()
        self.released = asyncio.Event()

    async def play(self, task: Task, policy: Policy) -> Outcome:
        async with self._gateway.access(policy) as access:
            self.accesses.put_nowait(access)
            await self.released.wait()
        return Outcome([])


def collector_of(provider: Provider, sampler: Sampler, rollouts: int, store: MemoryStore) -> Collector:
    spec = EnvironmentSpec(max_concurrency=rollouts)
    runner = GroupRunner("held", spec, provider, Scorer([]), Redactor({}))
    mixture = Mixture([Member("held", 1, runner, Tasks("held", [{"prompt": ""}], spec), None)])
    plan = Plan(rollouts // GROUP_SIZE, GROUP_SIZE, max_staleness=0, total_steps=1, seed=0, shuffle=False)
    return Collector(plan, mixture, sampler, store)


def turn(role: str, chance: random.Random) -> Message:
    start = chance.randrange(len(WORDS) - WORDS_PER_TURN)
    # The number keeps any two turns apart, so that no cache is hit by luck.
    return {
        "role": role,
        "content": f"{chance.random():.6f} {' '.join(WORDS[start : start + WORDS_PER_TURN])}",
    }


def conversation(chat: ChatFormat, tokens: int, chance: random.Random) -> list[Message]:
    messages = [turn("user", chance)]
    while len(chat.render(messages, [])) < tokens:
        messages += [turn("assistant", chance), turn("user", chance)]
    return messages


async def measure(model: str, rollouts: int, tokens: int) -> None:
    tokenizer, chance = load_tokenizer(model_folder(model), model), random.Random(0)
    reply = [*tokenizer.encode(" ".join(WORDS[:40])), tokenizer.eos_token_id]
    sampler = Sampler(ScriptedEngine(reply, held_until=rollouts), ChatFormat(tokenizer), Sampling())
    ruler = ChatFormat(tokenizer)  # Its own cache, so that measuring a history does not warm the gateway's.
    cases: dict[str, Callable[[Agent], list[Message]]] = {
        "continued": lambda agent: [*agent.history, turn("user", chance)],
        "rendered afresh, first turn rewritten": lambda agent: [turn("user", chance), *agent.history[1:-1]],
        "rendered afresh, all text new": lambda _: conversation(ruler, tokens, chance),
    }
    async with (
        Gateway() as gateway,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        provider, store = Holding(gateway), MemoryStore()
        collector = collector_of(provider, sampler, rollouts, store)
        collector.admit_for(0)
        collecting = asyncio.create_task(collector.run())
        agents = [
            Agent(session, await provider.accesses.get(), conversation(ruler, tokens, chance))
            for _ in range(rollouts)
        ]
        began = time.perf_counter()
        await asyncio.gather(*(agent.call(agent.history) for agent in agents))
        print(f"{rollouts} calls held at once, and all answered in {time.perf_counter() - began:.2f} s")
        for name, request in cases.items():
            requests = [request(agent) for agent in agents]
            began = time.process_time()
            times = [await agent.call(each) for agent, each in zip(agents, requests, strict=True)]
            cpu = (time.process_time() - began) * 1000 / rollouts
            length = median(len(exchanges_of(agent.access.policy)[-1].call.prompt_ids) for agent in agents)
            tail = quantiles(times, n=20)[-1]
            print(
                f"{name}: {length:.0f} tokens, median {median(times):.1f} ms, 95th percentile {tail:.1f} ms, "
                f"mean CPU time {cpu:.1f} ms"
            )
        provider.released.set()
        async for _ in collector.delivered:
            if all(group.finished for group in await store.pending()):
                break
        collecting.cancel()
    groups = await store.load([group.id for group in await store.pending()])
    print(f"The collector stored {sum(len(group.rollouts) for group in groups)} rollouts.")


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rollouts: int = 256, tokens: int = 4000) -> None:
    if rollouts % GROUP_SIZE:
        raise typer.BadParameter(f"--rollouts must be a multiple of {GROUP_SIZE}.")
    asyncio.run(asyncio.wait_for(measure(model, rollouts, tokens), DEADLINE_SECONDS))


if __name__ == "__main__":
    typer.run(main)
