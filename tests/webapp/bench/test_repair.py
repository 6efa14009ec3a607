import pytest
from django.db import connection
from django.template.loader import render_to_string
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from rollouts import types
from tests.webapp.bench.support import perform_job, rewards_of
from tests.webapp.pages.html_forms import fields_of
from webapp.bench.models import Rescore
from webapp.bench.rankings import change_of
from webapp.bench.stored import _unscored
from webapp.bench.trials import save_rewards
from webapp.demo import recipe
from webapp.execution.kinds import rescore as rescoring
from webapp.runs.models import Run
from webapp.trajectories.models import Rollout

REWARDS = st.lists(st.none() | st.integers(-3, 3).map(float), max_size=8)


@pytest.fixture
def repaired(owner, environment, run):
    return save_rewards(environment, rewards_of(recipe.REWARD), user=owner)


@given(REWARDS)
def test_only_the_order_of_rewards_counts(rewards):
    def mapped(function):
        return [None if each is None else function(each) for each in rewards]

    differ = len(set(rewards) - {None}) > 1
    assert change_of(rewards, mapped(lambda each: 3 * each + 1)) == "same"
    assert change_of(rewards, mapped(lambda each: -each)) == ("flipped" if differ else "same")
    assert change_of(rewards, mapped(lambda _: 1.0)) == ("tied" if differ else "same")
    assert change_of(mapped(lambda _: 1.0), rewards) == ("separated" if differ else "same")


def test_a_providers_score_is_kept_and_a_rewards_failure_is_not():
    scores = {"environment": types.Score(0.5), "topic": types.Score(error="No.")}
    rollout = _unscored(types.Rollout([], scores=scores, error="Reward 'topic' failed."), "environment")
    assert (rollout.own_score.value, rollout.error) == (0.5, None)


def test_a_rescore_compares_and_changes_nothing(with_jobs, api, browser, run, repaired):
    stored = list(Rollout.objects.order_by("id").values())
    rescore = api.create("rescores/", run=run.pk)["id"]
    perform_job(Rescore, rescore)
    record, summary = (api.get(f"rescores/{rescore}/{part}").json() for part in ("", "summary/"))
    assert (record["revision"], record["groups_done"], record["groups_total"]) == (2, 4, 4)
    assert [tuple(step.values()) for step in summary["steps"]] == [
        (1, False, 0.5, 0.5),
        (2, False, 1, 0.75),
        (3, False, 0.75, 0.625),
        (3, True, 1, 0.5),
    ]
    assert (summary["changes"], summary["failures"]) == (
        {"flipped": 1, "separated": 1, "tied": 0, "same": 1},
        0,
    )
    assert summary["unranked"] == len(api.results(f"rescores/{rescore}/groups/", change="same")) == 1
    (flipped,) = api.results(f"rescores/{rescore}/groups/", change="flipped")
    assert [(each["before"], each["after"]) for each in flipped["rollouts"]] == [(0.5, 1), (1, 0.25)]
    assert list(Rollout.objects.order_by("id").values()) == stored
    assert [each["id"] for each in api.results("rescores/", run=run.pk)] == [rescore]
    assert api.post(f"rescores/{rescore}/stop/").status_code == 409

    path, counts = f"/runs/{run.pk}/rescore/{rescore}/", []
    for change in ("flipped", "same"):
        with CaptureQueriesContext(connection) as queries:
            page = browser.get(path, {"change": change}).text
        counts.append(len(queries))
        assert (f'href="/groups/{flipped["group"]}/"' in page) == (change == "flipped")
    assert counts[0] == counts[1] and "&lt;script&gt;" in page and "/fork/?revisions.0=2" in page


def test_what_keep_rollouts_deleted_is_said(with_jobs, api, browser, environment, run, repaired):
    before = api.create("rescores/", run=run.pk)["id"]
    perform_job(Rescore, before)
    Rollout.objects.filter(group__step__lte=2).delete()
    page = browser.get(f"/runs/{run.pk}/rescore/{before}/", {"change": "separated"}).text
    assert page.count("(deleted)") == 2 and "has deleted this run's training rollouts" in page
    after = api.create("rescores/", run=run.pk)["id"]
    perform_job(Rescore, after)
    summary = api.get(f"rescores/{after}/summary/").json()
    assert (summary["deleted_until"], [each["step"] for each in summary["steps"]]) == (2, [3, 3])
    for refused in (
        api.post("rescores/", {"run": run.pk, "last_step": 2}),
        api.post("reward-trials/", {"environment": environment.pk, "run": run.pk, "step": 1}),
    ):
        assert refused.status_code == 400 and "keep_rollouts has deleted" in refused.text


def test_an_interrupted_rescore_goes_on_where_it_was(with_jobs, api, run, repaired, monkeypatch):
    rescore = api.create("rescores/", run=run.pk, first_step=2, last_step=99)["id"]
    result = rescoring._result
    monkeypatch.setattr(rescoring, "GROUPS_AT_ONCE", 1)
    monkeypatch.setattr(rescoring, "_result", lambda *given: 1 / 0 if given[1].held_out else result(*given))
    with pytest.raises(ZeroDivisionError):
        perform_job(Rescore, rescore)
    assert Rescore.objects.get().groups_done == 2
    monkeypatch.undo()
    Rescore.objects.update(status="queued")
    perform_job(Rescore, rescore)
    assert [each["step"] for each in api.results(f"rescores/{rescore}/groups/")] == [2, 3, 3]


def test_failures_of_the_new_rewards_are_counted(with_jobs, api, owner, environment, run):
    code = "import os\ndef reward(completion):\n    assert ' ' not in completion, os.environ['KEY']\n    return 1"
    save_rewards(environment, rewards_of(code), user=owner)
    rescore = api.create("rescores/", run=run.pk)["id"]
    perform_job(Rescore, rescore)
    summary = api.get(f"rescores/{rescore}/summary/").json()
    assert summary["failures"] == 4 and "AssertionError: [secret KEY]" in summary["first_failure"]
    assert summary["steps"][-1]["after"] is None


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"revision": 3}, "revision", "revisions 1 to 2"),
        ({"first_step": 4}, "first_step", "only step 3"),
        ({"first_step": 2, "last_step": 1}, "last_step", "before the first"),
        ({"last_step": 0}, "first_step", "no rollouts"),
    ],
)
def test_a_bad_rescore_is_refused(api, browser, run, repaired, body, field, words):
    assert words in api.post("rescores/", {"run": run.pk, **body}).json()[field][0]
    page = browser.post(f"/runs/{run.pk}/rescore/", body)
    assert page.status_code == 400 and words in page.text


def test_rewards_for_other_columns_are_refused(api, environment, run):
    dataset = api.upload(b"text,label\na,b\n").json()["id"]
    changes = {
        "dataset": dataset,
        "eval_dataset": None,
        "rewards": [{"kind": "exact_match", "column": "label"}],
    }
    assert api.patch(f"environments/{environment.pk}/", changes).status_code == 200
    assert "no column 'label'" in api.post("rescores/", {"run": run.pk}).json()["revision"][0]


def test_the_page_starts_and_stops_a_rescore(browser, run, repaired):
    path = f"/runs/{run.pk}/rescore/"
    location = browser.post(path, fields_of(browser.get(path)) | {"first_step": "", "last_step": ""})[
        "Location"
    ]
    assert "0 of 4 groups" in browser.get(location).text and location in browser.get(path).text
    browser.post(f"{location}stop/")
    assert (Rescore.objects.get().status, Rescore.objects.get().revision.number) == ("stopped", 2)


def test_the_fork_form_keeps_the_parents_settings(browser, run, repaired):
    checkpoint = run.checkpoints.get()
    path = f"/checkpoints/{checkpoint.pk}/fork/"
    fields = fields_of(browser.get(path))
    assert browser.post(path, fields | {"config.steps": "many"}).status_code == 400
    assert browser.post(path, fields).status_code == 302
    fork = Run.objects.latest("id")
    assert fork.config == {**run.config, "model": str(checkpoint.path)}
    assert (fork.name, fork.step, fork.first.revision.number) == ("hacked, forked at step 3", 0, 2)


def test_lineage_runs_both_ways(api, run, repaired):
    checkpoint = run.checkpoints.get()
    path = f"checkpoints/{checkpoint.pk}/forks/"
    for bad, field in [
        ({"config": {"model": "m"}}, "config"),
        ({"revisions": [7]}, "revisions.0"),
        ({"revisions": []}, "revisions"),
    ]:
        assert list(api.post(path, bad).json()) == [field]
    child = api.create(path, name="<child>", revisions=[1], config={"steps": 7})
    assert (child["revision"], child["total_steps"], child["config"]["lora"]["rank"]) == (1, 7, 4)
    repaired.refresh_from_db()
    assert repaired.revision.number == 2
    later = Run.objects.get(pk=child["id"]).checkpoints.create(
        attempt=1, step=5, relative_path="5", size_bytes=1
    )
    grandchild = api.create(f"checkpoints/{later.pk}/forks/")["id"]

    def relatives(pk):
        lineage = api.get(f"runs/{pk}/lineage/").json()
        return [[(each["run"], each["step"]) for each in lineage[side]] for side in ("ancestors", "forks")]

    assert relatives(run.pk) == [[], [(child["id"], 3)]]
    assert relatives(grandchild) == [[(child["id"], 5), (run.pk, 3)], []]
    part = render_to_string("bench/lineage.html", {"run": later.run})
    assert f'/runs/{run.pk}/"' in part and f'/runs/{grandchild}/"' in part and "<child>" not in part


def test_a_fork_takes_the_defaults_that_follow_from_its_changes(api, run):
    fork = api.create(f"checkpoints/{run.checkpoints.get().pk}/forks/", config={"loss": {"name": "dr_grpo"}})
    assert fork["config"]["advantage"]["scale"] == "none"


def test_a_fork_of_an_adapter_keeps_vllm(api, run):
    config = {**run.config, "lora": {"rank": 4}, "engine": {"kind": "vllm"}}
    Run.objects.update(config=config)
    assert api.create(f"checkpoints/{run.checkpoints.get().pk}/forks/")["config"]["engine"]["kind"] == "vllm"


def test_a_clone_of_a_fork_has_its_lineage(api, run):
    fork = api.create(f"checkpoints/{run.checkpoints.get().pk}/forks/")
    clone = api.create("runs/", **api.get(f"runs/{fork['id']}/clone/").json())
    assert [each["run"] for each in api.get(f"runs/{clone['id']}/lineage/").json()["ancestors"]] == [run.pk]
