from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.records import (
    SHOWN,
    add_evaluation,
    add_group,
    make_dataset,
    make_environment,
    make_run,
)
from trainer.metrics.names import STEP_METRICS
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Export, Run, Step
from webapp.runs.services import launch_evaluation
from webapp.trajectories.models import Rollout
from webapp.trajectories.reading import turns_of

LIVE = {"Accept": "application/json"}


def queries_of(client, path):
    with CaptureQueriesContext(connection) as queries:
        assert client.get(path).status_code == 200
    return len(queries)


def test_the_empty_list_leads_to_the_next_step(browser, owner):
    assert 'primary" href="/datasets/new/"' in browser.get("/").text
    make_dataset(owner)
    assert 'primary" href="/environments/new/"' in browser.get("/").text
    make_environment(owner)
    assert 'primary" href="/runs/new/"' in browser.get("/").text


def test_the_list_shows_progress_and_the_latest_rewards(browser, played_run):
    page = browser.get("/").text
    assert all(text in page for text in ("first try", "Step 2 of 4", 'value="50"', "0.375", "0.625"))


def test_queries_do_not_grow_with_a_page(browser, played_run, owner):
    paths = [
        "/",
        "/datasets/",
        "/environments/",
        f"/runs/{played_run.pk}/",
        f"/runs/{played_run.pk}/rollouts/",
    ]
    before = [queries_of(browser, path) for path in paths]
    for step in (3, 4, 5):
        make_run(owner)
        add_group(played_run, status="trained", step=2)
        played_run.checkpoints.create(attempt=1, step=step, relative_path="later", size_bytes=1)
    assert [queries_of(browser, path) for path in paths] == before


def test_the_run_page_has_every_metric_and_its_checkpoints(browser, played_run):
    page = browser.get(f"/runs/{played_run.pk}/").text
    assert all(f'data-metric="{name}"' in page for name in STEP_METRICS)
    assert SHOWN in page
    assert str(played_run.checkpoints.get().path) in page
    assert f"/api/v1/exports/{Export.objects.get().pk}/download/" in page


def test_a_step_that_was_done_again_counts_once(browser, played_run):
    played_run.steps.filter(step=2).update(superseded=True)
    Step.objects.create(run=played_run, attempt=2, step=2, metrics={"reward_mean": 0.5})
    snapshot = browser.get(f"/runs/{played_run.pk}/").context["snapshot"]
    assert [step["reward_mean"] for step in snapshot["steps"]] == [None, 0.5]


def test_a_failure_leads_with_its_cause(browser, played_run):
    Run.objects.update(status="failed", error="No such <model>.\n\nTraceback: here")
    page = browser.get(f"/runs/{played_run.pk}/").text
    assert '<h2 id="cause">No such &lt;model&gt;.</h2>' in page
    assert ">Traceback: here</pre>" in page


def test_controls_act_or_say_why_not(browser, played_run):
    assert browser.get(f"/runs/{played_run.pk}/pause/").status_code == 405
    assert browser.post(f"/runs/{played_run.pk}/pause/", headers=LIVE).status_code == 200
    assert Run.objects.get().requested == "paused"
    assert browser.post(f"/runs/{played_run.pk}/resume/", headers=LIVE).status_code == 409
    assert "A run whose status is" in browser.post(f"/runs/{played_run.pk}/resume/", follow=True).text


def test_only_a_lora_run_offers_an_adapter(browser, played_run, owner):
    assert "Export adapter" not in browser.get(f"/runs/{played_run.pk}/checkpoints/").text
    refused = browser.post(
        f"/checkpoints/{played_run.checkpoints.get().pk}/export/", {"format": "adapter"}, headers=LIVE
    )
    assert "no adapter" in refused.json()["problem"]
    lora = make_run(owner, lora={})
    browser.post(f"/checkpoints/{lora.checkpoints.get().pk}/export/", {"format": "adapter"})
    assert "Adapter export: Waiting for a worker" in browser.get(f"/runs/{lora.pk}/checkpoints/").text


def test_an_evaluation_run_shows_results_in_place_of_curves(browser, routing, owner):
    run = launch_evaluation(name="check", mix=[MixEntry(routing)], config={"model": "m"}, user=owner)
    assert "No results so far" in browser.get(f"/runs/{run.pk}/").text
    add_evaluation(run)
    page = browser.get(f"/runs/{run.pk}/").text
    assert all(text in page for text in ("0.625", "pass@2", "75.0%", "10.0% to 90.0%", "<dt>items</dt>"))
    assert "reward-chart" not in page
    assert SHOWN in browser.get(f"/runs/{run.pk}/rollouts/").text


def test_rollouts_are_listed_by_step_or_evaluation(browser, played_run):
    def listed(**query):
        page = browser.get(f"/runs/{played_run.pk}/rollouts/", query).text
        return {each.group.status for each in Rollout.objects.all() if f'"/rollouts/{each.pk}/"' in page}

    assert listed() == listed(step=2) == listed(step="junk") == {"trained"}
    assert listed(evaluation=played_run.evaluations.get().pk) == {"evaluated"}
    assert listed(step=1) == listed(step=10**15) == set()


def test_a_rollout_shows_its_conversation_scores_task_and_traces(browser, played_run):
    scored, failed = Rollout.objects.filter(group__step=2).order_by("index")
    page = browser.get(f"/rollouts/{scored.pk}/").text
    expected = [
        SHOWN,
        "I should add.",
        "Calls <code>add</code>",
        "forty-two",
        "It names the topic.",
        "+0.707",
    ]
    expected += ["<dt>items</dt>", "Trace 2 of 2", "a side call", "-0.750", "0, 1", f"/rollouts/{failed.pk}/"]
    assert [text for text in expected if text not in page] == []
    assert "<script>alert" not in page
    assert "It broke." in browser.get(f"/rollouts/{failed.pk}/").text


def test_thinking_is_told_from_the_answer():
    def parts(content, role="assistant"):
        turn = turns_of([{"role": role, "content": content}])[0]
        return turn.thinking, turn.text

    assert parts("<think>a</think>\nb") == parts("a</think>b") == ("a", "b")
    assert parts("<think>cut off") == ("cut off", "")
    assert parts("<think>a</think>b", role="user") == ("", "<think>a</think>b")
    assert parts(None) == ("", "")
