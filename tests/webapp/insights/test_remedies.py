import pytest

from rollouts import types
from tests.webapp.pages.html_forms import fields_of
from tests.webapp.trajectories.conftest import said, store
from trainer.config.sections import LoraConfig
from webapp.insights.models import Finding
from webapp.runs.models import Run
from webapp.trajectories.models import Group

FOR_FAILED = ["warm_start", "stronger_model", "group_judge"]


def flat(run, *rewards, first_step=1):
    for step, reward in enumerate(rewards, first_step):
        store(run, said("a", reward), said("b", reward), step=step)
    Group.objects.filter(step__gte=first_step).update(status="flat")


def find(run, kind="flat_groups"):
    Finding.objects.create(run=run, kind=kind, question="learning", evidence={}, step=1, last_step=1)


def remedies(api, run):
    return {each["kind"]: each["path"] for each in api.results(f"runs/{run.pk}/remedies/")}


@pytest.mark.parametrize(
    ("rewards", "kinds"),
    [
        ((0, 0.5), FOR_FAILED),
        ((1, 1), ["filter", "revisit"]),
        ((0, 0, 1), ["filter", "revisit"]),
        ((None,), []),
    ],
    ids=["failed", "solved", "mixed", "unscored"],
)
def test_the_finding_links_to_the_remedies_that_fit(api, browser, run, rewards, kinds):
    flat(run, *rewards)
    assert not remedies(api, run)
    find(run)
    found, page = remedies(api, run), browser.get(f"/runs/{run.pk}/health/").text
    assert list(found) == kinds
    for kind, path in found.items():
        assert page.count(f'id="remedy-{kind}"') == 1 and browser.get(path).status_code == 200


def test_rare_successes_are_put_to_use_and_crashes_come_first(api, browser, run):
    store(run, said("right", 1), said("wrong"), step=1)
    flat(run, 0, 0, first_step=2)
    find(run)
    found = remedies(api, run)
    assert list(found) == ["own_successes", "sometimes_pass", *FOR_FAILED]
    assert "1 rollout<" in browser.get(found["own_successes"]).text
    find(run, "crashes")
    assert not remedies(api, run)


def test_a_run_that_ended_on_a_streak_has_remedies_without_a_finding(api, browser, run):
    store(run, said("better", 0.5), said("worse"), step=1)
    Run.objects.update(status="failed", config={**run.config, "max_flat_steps": 2, "groups_per_step": 1})
    flat(run, 0, first_step=2)
    assert not remedies(api, run)
    flat(run, 0, first_step=3)
    assert list(remedies(api, run)) == FOR_FAILED
    assert 'id="remedy-warm_start"' in browser.get(f"/runs/{run.pk}/").text


def test_a_warm_start_keeps_the_model_and_its_prompts(api, browser, run):
    same = {
        "chat_template_kwargs": {"enable_thinking": False},
        "lora": LoraConfig(rank=3).model_dump(mode="json"),
    }
    Run.objects.update(config={**run.config, **same, "flat_groups": "refill"}, status="succeeded")
    flat(run, 0)
    saved = api.create(f"environments/{run.first.revision.environment_id}/demonstrations/")["dataset"]["id"]
    fields = fields_of(browser.get(remedies(api, run)["warm_start"])) | {"config.loss.dataset": saved}
    assert browser.post("/runs/new/", fields).status_code == 302
    config = Run.objects.latest("id").config
    assert config | same == config and (config["loss"]["name"], config["loss"]["dataset"]) == ("sft", saved)
    assert (config["steps"], config["epochs"], config["optimizer"]["learning_rate"]) == (None, 4, 9e-5)


def test_a_link_launches_the_run_again_with_its_remedy(api, browser, run):
    Run.objects.update(config={**run.config, "group_size": 5, "seed": 7})
    turns = [types.Call([1], [2], [0.0], [0], reward=1), types.Call([1, 2, 3], [4], [0.0], [0], parent=0)]
    store(run, *[types.Rollout(turns, reward=1)] * 2, step=1)
    Group.objects.update(status="flat")
    find(run)
    found = remedies(api, run)
    for kind, change in (("revisit", (4, "rollout")), ("turn_credit", (1, "turn"))):
        assert browser.post("/runs/new/", fields_of(browser.get(found[kind]))).status_code == 302
        config = Run.objects.latest("id").config
        assert (config["revisit_flat_every"], config["advantage"]["credit"]) == change
        assert (config["model"], config["group_size"], config["seed"]) == ("m", 5, 7)
