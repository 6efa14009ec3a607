import json

import pytest

from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from rollouts.schema import parse
from tests.rollouts.providers.test_openenv import FIRST, KEY, STATE, WON, answering
from tests.rollouts.providers.test_openenv_harness import FACTORY
from tests.support.scripted import play, python_reward

HARNESS = {"kind": "openenv_harness", "code": FACTORY, "tasks": 2}


async def last_row(provider, **spec):
    """As another process would read it from the store."""
    source = Source("seeds", parse(EnvironmentSpec, {"provider": provider, **spec}), secrets={"KEY": KEY})
    async with open_mixture([source], None) as mixture:
        return json.loads(json.dumps(mixture.members[0].tasks.rows[-1]))


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"hidden_columns": ["sead"]}, "hidden_columns"),
        ({"rewards": [{"kind": "exact_match", "column": "sead"}]}, "rewards.0.column"),
        ({"rewards": [python_reward("def reward(task): return task['sead']")]}, "rewards.0.code"),
    ],
)
async def test_a_column_that_they_lack_is_refused_at_the_start(spec, field):
    with pytest.raises(InvalidInput, match=f"^{field}: .*no column 'sead'. Did you mean 'seed'"):
        await last_row(HARNESS, **spec)


async def test_a_session_factory_plays_a_stored_task():
    (rollout,) = await play(["done"], row=await last_row(HARNESS), provider=HARNESS, prompt=None)
    assert (rollout.reward, rollout.info["metrics"]["seed"]) == (0.5, 1)


async def test_an_openenv_server_plays_a_stored_task():
    async with answering([FIRST, WON, STATE]) as provider:
        (rollout,) = await play(["go"], row=await last_row(provider), provider=provider, secrets={"KEY": KEY})
    assert rollout.reward == 1
