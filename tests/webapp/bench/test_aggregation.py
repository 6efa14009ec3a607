import pytest

from tests.webapp.bench.support import perform_job
from webapp.bench.models import Rescore, Trial
from webapp.bench.trials import save_rewards
from webapp.runs.models import Run

# The stored winner is "a" and the loser "bb". The first of these outweighs the others only in a plain sum.
REWARDS = [
    {"kind": "python", "name": "wide", "code": "def reward(completion): return 100 * (completion == 'a')"},
    {"kind": "regex", "pattern": "bb", "weight": 2},
]


@pytest.mark.parametrize(
    ("aggregation", "change"), [("sum_then_normalize", "same"), ("normalize_then_sum", "flipped")]
)
def test_rankings_follow_the_runs_aggregation(
    with_jobs, api, owner, environment, run, store, aggregation, change
):
    Run.objects.filter(pk=run.pk).update(
        step=4, config={**run.config, "advantage": {"aggregation": aggregation}}
    )
    store(run, [("a", 1.0), ("bb", 0.0)], step=4, draw=99)
    save_rewards(environment, REWARDS, user=owner)
    trial = api.create("reward-trials/", environment=environment.pk, run=run.pk, probe=False)["id"]
    rescore = api.create("rescores/", run=run.pk, first_step=4)["id"]
    perform_job(Trial, trial)
    perform_job(Rescore, rescore)
    assert [each["change"] for each in Trial.objects.get().result["groups"]] == [change]
    assert [each["change"] for each in api.results(f"rescores/{rescore}/groups/")] == [change]
