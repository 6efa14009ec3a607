import random

import pytest

from tests.webapp.trajectories.conftest import said, store
from trainer.config.changes import Effect
from webapp.curation.pass_rates import PassRates, TaskRate
from webapp.environments.models import Dataset
from webapp.runs.mixing import MixEntry
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group


def play(run, task, *rewards, **place):
    return store(run, *(said("hi", reward) for reward in rewards), task=task, **place)


@pytest.fixture
def tried(run):
    """Task 0 never passes, 1 and 2 sometimes, 3 always. Task 4 is unscored, and no step has consumed 5."""
    for step, task, *rewards in (
        (1, 0, 0, 0.5),
        (1, 1, 0, 0),
        (2, 1, 1, 0),
        (2, 2, 1, 0, None, None),
        (2, 3, 1, None),
        (2, 4, None, None),
        (None, 5, 0, 0),
    ):
        play(run, task, *rewards, step=step)
    play(run, 0, 1, 1, eval_step=0)
    play(run, 1, 1, 0, eval_step=2)
    return f"runs/{run.pk}/pass-rates/"


def rates(api, path, **query):
    return [(each["task"], each["pass_rate"]) for each in api.results(path, **query)]


def answers(dataset):
    return [
        int(task.data["answer"]) - 2 for task in Dataset.objects.get(pk=dataset["id"]).tasks.order_by("index")
    ]


def test_unscored_rollouts_count_neither_way(api, tried):
    assert rates(api, tried) == [(0, 0), (1, 0.25), (2, 0.5), (3, 1), (4, None)]
    found = api.get(tried).json()
    assert found["counts"] == {"never": 1, "sometimes": 2, "always": 1, "untried": 2}
    assert [bar["tasks"] for bar in found["histogram"]] == [1, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 1]


def test_the_query_chooses_rollouts_and_order(api, tried):
    assert rates(api, tried, step_max=1, pass_threshold=0.5) == [(0, 0.5), (1, 0)]
    assert rates(api, tried, split="evaluation") == [(1, 0.5)] and rates(api, tried, eval_step=0) == [(0, 1)]
    first = api.get(tried, {"order": "-pass_rate", "page_size": 3}).json()
    pages = [first["results"], api.get(first["next"]).json()["results"]]
    assert [[each["task"] for each in page] for page in pages] == [[3, 2, 1], [0, 4]]
    for query in (
        {"eval_step": 1},
        {"position": 1},
        {"pass_threshold": "nan"},
        {"step_min": 1, "eval_step": 0},
    ):
        assert api.get(tried, query).status_code == 400


def test_steps_under_an_earlier_reward_count_only_if_asked_for(api, run, tried):
    run.changes.create(attempt=2, step=1, effect=Effect.SCORING)
    assert rates(api, tried)[0] == (1, 0.5) and rates(api, tried, step_max=1) == [(0, 0), (1, 0)]
    assert rates(api, tried, step_min=1)[:2] == [(0, 0), (1, 0.25)]


def test_environments_of_a_mix_are_kept_apart(api, browser, owner, sums, routing):
    run = launch_training(
        name="mix", mix=[MixEntry(sums), MixEntry(routing)], config={"model": "m"}, user=owner
    )
    play(run, 0, 1, 1, step=1)
    Group.objects.filter(rollouts__in=play(run, 0, 0, 0, step=1)).update(environment=run.environments.last())
    path = f"runs/{run.pk}/pass-rates/"
    assert (rates(api, path), rates(api, path, position=1)) == ([(0, 1)], [(0, 0)])
    assert 'id="untried">29<' in browser.get(f"/{path}?position=1").text


def test_each_task_is_in_the_bar_that_holds_its_rate():
    rng = random.Random(0)
    for scored in (rng.randint(1, 200) for _ in range(300)):
        task = TaskRate(0, scored, 0, rng.randint(0, scored), 0, 1)
        (bar,) = (bar for bar in PassRates(None, None, None, 1, [task]).histogram() if bar.tasks)
        assert bar.low == bar.high == task.pass_rate or (
            bar.low < task.pass_rate <= bar.high and task.pass_rate < 1
        )


def test_filtering_keeps_untried_tasks_unless_told_otherwise(api, tried, sums):
    kept = api.create(f"{tried}filter/")
    assert (answers(kept["dataset"]), kept["untried"], kept["revision"]) == ([1, 2, 4, 5], 2, None)
    revised = api.create(f"{tried}filter/", untried="drop", min_rate=0.5, max_rate=1, revise=True)
    assert (answers(revised["dataset"]), revised["untried"], revised["revision"]) == ([2, 3], 0, 2)
    before = sums.revision
    sums.refresh_from_db()
    after = sums.revision
    assert (after.dataset_id, after.eval_dataset, after.spec) == (
        revised["dataset"]["id"],
        before.eval_dataset,
        before.spec,
    )
    assert api.post(f"{tried}filter/", {"untried": "drop", "min_rate": 0.9}).status_code == 400


def test_held_out_tasks_never_become_the_training_set(api, tried, sums, stored):
    assert answers(api.create(f"{tried}filter/", split="evaluation", untried="drop")["dataset"]) == [7]
    later = {"dataset": stored([{"question": "9", "answer": "9"}]).pk}
    later["eval_dataset"] = stored([{"question": "1 + 2", "answer": "3"}]).pk
    count = Dataset.objects.count()
    assert "holds out" in api.post(f"{tried}filter/", {"split": "evaluation", "revise": True}).text
    assert api.patch(f"environments/{sums.pk}/", later).status_code == 200
    assert "holds out" in api.post(f"{tried}filter/", {"revise": True}).text
    assert Dataset.objects.count() == count


def test_the_page_filters_by_what_it_shows(browser, tried):
    assert "Topics: &quot;refund&quot;" in browser.get(f"/{tried}").text
    assert "lower the reward that passes" in browser.get(f"/{tried}?pass_threshold=2").text
    assert browser.post(f"/{tried}", {"min_rate": "2"}).status_code == 400
    made = browser.post(f"/{tried}?step_min=2&eval_step=", {"untried": "drop", "revise": "true"}, follow=True)
    assert "0 of its 2 tasks were never tried. sums, revision 2, trains on it." in made.text
