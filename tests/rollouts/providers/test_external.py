"""What a claim makes of replies that never arrive. `tests/e2e/test_external.py` has the real web server."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

import pytest

from rollouts.collection.group_runner import MAX_OFFERS, Round
from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.providers.external.claim import Request, Verdict
from rollouts.schema import parse
from tests.support.scripted import scripted_sampler
from tests.support.waiting import until


class Desk:
    def __init__(self, agents):
        self._agents = iter(agents)

    async def next_agent(self):
        pass

    @asynccontextmanager
    async def lend(self, claim, shown):
        self.shown = shown
        agent = asyncio.create_task(next(self._agents)(claim))
        try:
            yield
        finally:
            await agent


async def played(*agents, sampler=None, claim_seconds=60):
    spec = parse(EnvironmentSpec, {"provider": {"kind": "external"}, "retries": 0})
    spec = spec.model_copy(
        update={"provider": spec.provider.model_copy(update={"claim_seconds": claim_seconds})}
    )
    tasks, desk = Tasks("tasks", [{"prompt": "hello"}], spec), Desk(agents)
    async with open_mixture(
        [Source("test", spec, tasks, open_desk=lambda: nullcontext(desk))], None
    ) as mixture:
        round_ = Round(sampler or scripted_sampler(lambda _: "red"), 1, step=0)
        (rollout,) = (await mixture.members[0].runner.play(tasks, 0, round_, seed=0)).rollouts
    assert desk.shown["messages"] == [{"role": "user", "content": "hello"}]
    return rollout


def begin(claim, name, *, arrives=True, **body):
    parts = []

    async def deliver(part):
        parts.append(part)
        return arrives

    asked = json.dumps({"messages": [{"role": "user", "content": name}], **body}).encode()
    claim.begin_call(name, Request("POST", "v1/chat/completions", {}, asked), deliver)
    return parts


async def call(claim, name, **options):
    parts = begin(claim, name, **options)
    await until(lambda: parts and parts[-1].is_last)
    return parts


async def honest(claim):
    await call(claim, "first")
    claim.finish(Verdict(1.0))


def slow_sampler(release):
    sampler = scripted_sampler(lambda _: "red")
    generate = sampler.engine.generate

    async def held(request):
        if "slow" in sampler.chat.decode(request.prompt_ids):
            await release.wait()
        return await generate(request)

    sampler.engine.generate = held
    return sampler


async def test_a_reply_that_was_lost_and_asked_for_again_carries_no_loss():
    async def agent(claim):
        await call(claim, "lost", arrives=False)
        await call(claim, "again")
        claim.finish(Verdict(turn_rewards=[0.5]))

    rollout = await played(agent)
    assert [(each.trained, each.reward) for each in rollout.calls] == [(False, None), (True, 0.5)]


async def test_a_reply_that_crossed_the_agents_hanging_up_carries_no_loss():
    async def agent(claim):
        await call(claim, "crossed")
        claim.hang_up("crossed")
        await call(claim, "again")
        claim.finish(Verdict(1.0))

    assert [each.trained for each in (await played(agent)).calls] == [False, True]


@pytest.mark.parametrize("name", ["lost", "slow"])
async def test_a_reward_that_follows_a_lost_reply_is_not_believed(name):
    async def swallowing(claim):
        await call(claim, "first")
        parts = begin(claim, name, arrives=False)
        await until(lambda: parts or name == "slow")
        claim.finish(Verdict(0.0))

    rollout = await played(swallowing, honest, sampler=slow_sampler(asyncio.Event()))
    assert (rollout.reward, rollout.retries) == (1, 1)


async def test_an_agent_may_hang_up_or_leave_a_call_behind():
    async def agent(claim):
        await call(claim, "first")
        begin(claim, "slow", arrives=False)
        claim.hang_up("slow")
        left.append(begin(claim, "slow too"))
        claim.finish(Verdict(0.5))

    left = []
    rollout = await played(agent, sampler=slow_sampler(asyncio.Event()))
    assert (rollout.reward, rollout.retries, len(rollout.turns), left) == (0.5, 0, 1, [[None]])


async def test_a_claim_outlasts_a_slow_reply_whose_stream_is_kept_alive(monkeypatch):
    async def agent(claim):
        parts = begin(claim, "slow", stream=True)
        await until(lambda: len(parts) > 10)
        release.set()
        await until(lambda: parts[-1].is_last)
        assert parts[0].text.startswith(":") and parts[-1].text.endswith("data: [DONE]\n\n")
        claim.finish(Verdict(1.0))

    release = asyncio.Event()
    monkeypatch.setattr("rollouts.gateway.delivery.KEEP_ALIVE_SECONDS", 0.1)
    assert (await played(agent, sampler=slow_sampler(release), claim_seconds=1)).retries == 0


async def test_giving_a_claim_back_uses_no_retry():
    async def leaving(claim):
        claim.finish(Verdict(error="Interrupted.", given_back=True))

    assert (await played(leaving, honest)).reward == 1


async def test_a_task_that_every_agent_abandons_ends_unscored():
    async def silent(claim):
        pass

    rollout = await played(*[silent] * MAX_OFFERS, claim_seconds=0.01)
    assert rollout.reward is None and "lapsed" in rollout.error


@pytest.mark.parametrize(
    ("verdict", "cause"),
    [(Verdict(1.0), "before the model had answered"), (Verdict(error="No disk."), "No disk.")],
)
async def test_an_error_or_a_reward_for_no_call_is_a_fault(verdict, cause):
    async def agent(claim):
        claim.finish(verdict)

    rollout = await played(agent)
    assert rollout.reward is None and cause in rollout.error


def test_a_deadline_that_would_end_claims_before_they_lapse_gets_a_warning():
    specs = (
        parse(EnvironmentSpec, {"provider": {"kind": "external"}, "rollout_timeout": each})
        for each in (300, 301)
    )
    assert [len(spec.warnings()) for spec in specs] == [1, 0]
