import re
from contextlib import asynccontextmanager

import pytest

from rollouts import CoppiceError, Resources
from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Source, open_mixture
from rollouts.gateway.server import Gateway
from rollouts.providers.reasoning_gym import ReasoningGymConfig
from rollouts.schema import parse
from tests.support.scripted import play, scripted_sampler
from tests.support.training import environment, series, train
from tests.upstream.environments import INSTALL_SECONDS, upstream_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(INSTALL_SECONDS)]


@pytest.fixture(scope="module")
def gym():
    python = upstream_python("reasoning-gym", "reasoning-gym==0.1.25")
    return {"kind": "reasoning_gym", "python": str(python), "size": 40, "held_out_size": 8}


async def ignore(notice):
    pass


@asynccontextmanager
async def opened(provider):
    spec = environment(provider=provider, prompt=None, rewards=[])
    async with open_mixture([Source("gym", spec)], ignore) as mixture:
        yield mixture.members[0]


async def answered(member, replies):
    round_ = Round(scripted_sampler(replies), len(replies), step=1)
    rollouts = (await member.runner.play(member.tasks, 0, round_, seed=0)).rollouts
    return sorted(rollouts, key=lambda rollout: replies.index(rollout.completion))


async def test_tasks_are_generated_apart_and_scored(gym):
    async with opened(
        {**gym, "generator": "chain_sum", "options": {"min_digits": 4, "max_digits": 4}}
    ) as sums:
        questions = [row["question"] for row in (*sums.tasks.rows, *sums.held_out.rows)]
        assert len(set(questions)) == 48 and re.search(r"\d{4} [-+] \d{4}", questions[0])
        answer = sums.tasks.rows[0]["answer"]
        rollouts = await answered(sums, [answer, f"Let me see. <answer>{answer}</answer>", "none"])
        assert [rollout.reward for rollout in rollouts] == [1, 1, 0]
        assert rollouts[0].messages[0] == {"role": "user", "content": questions[0]}
        assert questions[0] in await sums.runner.provider.check()


async def test_a_stored_task_is_scored_by_a_provider_that_did_not_generate_it(gym):
    provider = {**gym, "generator": "countdown"}
    async with opened(provider) as first:
        rows = [first.tasks.rows[33], first.held_out.rows[5]]
    for row in rows:
        (rollout,) = await play([row["answer"]], row=row, provider=provider, prompt=None)
        assert rollout.reward == 1


async def test_a_scorer_that_executes_the_answer_is_contained(gym, tmp_path):
    async with opened({**gym, "generator": "binary_matrix", "timeout": 2}) as matrices:
        escapes = f"open('{tmp_path}/written', 'w')"
        replies = [escapes, "9**9**9**9", "__import__('os')._exit(0)", matrices.tasks.rows[0]["answer"]]
        rollouts = await answered(matrices, replies)
    assert [rollout.reward for rollout in rollouts] == [0, 0, 0, 1]
    assert "deadline" in rollouts[1].info["scorer_error"] and "died" in rollouts[2].info["scorer_error"]
    assert not list(tmp_path.iterdir())


async def test_a_wrong_generator_is_refused_with_the_right_ones(gym):
    config = parse(ReasoningGymConfig, {**gym, "generator": "chain_sums"})
    with pytest.raises(CoppiceError, match=r"no generator 'chain_sums'.*chain_sum, "):
        async with Gateway() as gateway, config.open(Resources(gateway, {}, ignore)):
            pass


async def test_a_run_takes_training_steps(gym, tiny_model, tmp_path):
    # Random weights solve nothing, so the default reward for lower case keeps the groups from being flat.
    spec = environment(provider={**gym, "generator": "chain_sum"}, prompt=None)
    run = await train(tiny_model, tmp_path, [Source("gym", spec)], steps=2)
    assert len(series(run, "grad_norm")) == 2 and all(series(run, "grad_norm"))
    assert all(each["environment"] is not None for each in series(run, "components"))
