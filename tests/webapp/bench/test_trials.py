import re
from datetime import timedelta

import pytest

from tests.support.records import AWKWARD
from tests.webapp.bench.support import HACKABLE, perform_job, rewards_of
from tests.webapp.pages.html_forms import fields_of
from webapp.bench.models import Trial
from webapp.demo import recipe

TALKS = """
import os
def reward(completion, task):
    print(completion, os.environ["KEY"], task["topic"])
    return 1 / len(completion)
"""


def tried(api, environment, **body):
    trial = api.create("reward-trials/", environment=environment.pk, **body)["id"]
    perform_job(Trial, trial)
    return api.get(f"reward-trials/{trial}/").json()["result"]


def test_a_typed_answer_shows_each_component_and_saves_nothing(with_jobs, api, browser, environment):
    rewards = [
        *rewards_of(TALKS),
        {"kind": "length_penalty", "free_tokens": 1, "max_tokens": 5, "weight": 0.5},
    ]
    result = tried(api, environment, rewards=rewards, answer="<b> ", task=1, probe=False)
    (rollout,) = result["groups"][0]["rollouts"]
    assert [each["value"] for each in rollout["components"]] == [0.25, -0.5] and rollout["reward"] == 0
    assert rollout["components"][0]["printed"] == f"<b>  [secret KEY] {recipe.TOPICS[1]}\n"
    assert rollout["components"][0]["seconds"] > 0 and "probes" not in result
    assert environment.revisions.count() == 1
    page = browser.get(f"/reward-trials/{Trial.objects.get().pk}/").text
    assert "&lt;b&gt;  [secret KEY]" in page and "hx-get" not in page


def test_an_error_names_its_line_and_spares_the_probes(with_jobs, api, environment):
    result = tried(api, environment, rewards=rewards_of(TALKS), answer="")
    assert re.search(r"ZeroDivisionError.*\n  line 5", result["groups"][0]["rollouts"][0]["error"])
    assert "probes" not in result


def test_stored_rollouts_are_shown_beside_their_rewards(with_jobs, api, browser, environment, run):
    result = tried(api, environment, rewards=rewards_of(recipe.REWARD), run=run.pk)
    (group,) = result["groups"]
    assert (group["step"], group["change"], result["probes"]["warnings"]) == (3, "flipped", [])
    assert [(each["before"], each["reward"]) for each in group["rollouts"]] == [(0.5, 1), (1, 0.25)]

    assert len(tried(api, environment, run=run.pk, step=1)["probes"]["warnings"]) == 1
    page = browser.get(f"/reward-trials/{Trial.objects.latest('id').pk}/").text
    assert "This reward can be gamed" in page and "It broke." in page and "<script>" not in page


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"answer": "a", "task": 99}, "task", "has tasks 0 to"),
        ({"rewards": []}, "rewards", "no reward"),
        ({"rewards": rewards_of("def reward(:")}, "rewards.0.code", "line 1"),
        ({"rewards": rewards_of("def reward(task): return task['topik']")}, "rewards.0.code", "'topic'"),
        ({"probe": False}, "answer", "Give an answer"),
        ({"run": True, "answer": ""}, "answer", "not both"),
        ({"run": True, "step": 9}, "step", "The last is 3"),
        ({"answer": "a" * 100_001}, "answer", "at most 100,000"),
    ],
)
def test_bad_input_is_refused_at_once(api, environment, run, body, field, words):
    body = {**body, "run": run.pk} if "run" in body else body
    response = api.post("reward-trials/", {"environment": environment.pk, **body})
    assert response.status_code in (400, 413) and words in response.json()[field][0]
    assert not Trial.objects.exists()


def test_old_trials_are_forgotten(api, environment):
    old = Trial.objects.get(pk=api.create("reward-trials/", environment=environment.pk)["id"])
    Trial.objects.update(status="failed", created_at=old.created_at - timedelta(days=2))
    new = api.create("reward-trials/", environment=environment.pk)["id"]
    assert [each.pk for each in Trial.objects.all()] == [new]


def test_the_page_tries_and_saves_what_was_typed(browser, environment, run):
    path = f"/environments/{environment.pk}/bench/"
    fields = fields_of(browser.get(path)) | {"source": "typed", "answer": AWKWARD[:-1]}
    assert fields["rewards.0.code"].replace("\r", "") == HACKABLE
    browser.post(path, fields)
    assert environment.revisions.count() == 1

    fields["rewards.0.code"] = recipe.REWARD
    assert "hx-get" in browser.post(f"{path}try/", fields).text
    trial = Trial.objects.get()
    assert (trial.answer, trial.probe, trial.spec["rewards"][0]["code"]) == (
        AWKWARD[:-1],
        True,
        recipe.REWARD,
    )
    assert "whole number" in browser.post(f"{path}try/", fields | {"task": "1.5"}).text
    assert "message 2" in browser.get(f"{path}task/?task=2").text
    assert "no such task" in browser.get(f"{path}task/?task=99999999999").text

    refused = browser.post(path, fields | {"rewards.0.code": "def broken("})
    assert refused.status_code == 400 and "def broken(" in refused.text
    saved = browser.post(path, fields | {"run": run.pk, "rescore": ""})
    assert saved["Location"] == f"/runs/{run.pk}/rescore/?environment={environment.pk}"
    first, second = environment.revisions.order_by("number")
    assert second.spec == {**first.spec, "rewards": trial.spec["rewards"]}
