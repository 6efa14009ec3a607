"""Resuming with changes, against the real store."""

from dataclasses import replace
from importlib import import_module

import pytest
from django.apps import apps

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from tests.support.api import Api
from tests.webapp.automation.test_webhooks import deliver
from tests.webapp.execution.driver import fates
from tests.webapp.pages.html_forms import fields_of
from tests.webapp.projects.conftest import person
from trainer.config.changes import Effect
from trainer.store.manifest import OPTIMIZER_FILE
from webapp.accounts.services import create_token
from webapp.environments.models import Revision
from webapp.environments.services import draft_of, revise_environment
from webapp.errors import NeedsCodePermission
from webapp.execution.kinds.run import _training_job
from webapp.execution.postgres.remote import PostgresCollectorLink
from webapp.execution.sources import sources_of
from webapp.insights.history import first_and_latest_evaluation, window_of
from webapp.projects.models import AuditEntry
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.resuming import resume_with
from webapp.runs.services import launch_training
from webapp.trajectories.models import Call
from webapp.workers.release import release


@pytest.fixture
def api(tiny_run):
    return Api(headers={"Authorization": f"Bearer {create_token(tiny_run.created_by, 'tests')[1]}"})


@pytest.fixture
def pages(client, tiny_run):
    client.force_login(tiny_run.created_by)
    return client


def end(driver, status):
    with driver.lease.writing() as run:
        release(run, status)


def resume(api, driver, **body):
    return api.post(f"runs/{driver.id}/resume/", body)


def revise(driver, **fields):
    environment = driver.run.first.revision.environment
    fields = fields or {
        "spec": {"rewards": [{"kind": "think_format", "weight": 1 + environment.revision.number}]}
    }
    revise_environment(environment, replace(draft_of(environment), **fields), user=driver.run.created_by)


@pytest.mark.parametrize("status", ["succeeded", "stopped"])
def test_an_ended_run_goes_on_only_with_more_steps_and_the_change_is_recorded(drive, api, receiver, status):
    api.create("webhooks/", name="CI", url=receiver.url)
    driver = drive(steps=2)
    driver.do("step step save")
    end(driver, status)
    assert resume(api, driver).status_code == 409
    assert "more steps" in resume(api, driver, config={"optimizer": {"learning_rate": 0.1}}).text
    assert "config.steps" in resume(api, driver, config={"steps": 2}).text
    assert "config.steps" in resume(api, driver, config={"max_minutes": 9}).text
    assert "config.seed" in resume(api, driver, config={"steps": 5, "seed": 1}).text
    assert (driver.run.status, driver.run.config["steps"], driver.run.changes.count()) == (status, 2, 0)

    run = resume(api, driver, config={"steps": 5, "optimizer": {"learning_rate": 0.1}}).json()
    assert (run["status"], run["step"], run["total_steps"], run["ended_at"]) == ("queued", 2, 5, None)
    [change] = api.results(f"runs/{driver.id}/changes/")
    assert (change["step"], change["created_by"]) == (2, driver.run.created_by_id)
    assert change["settings"] == {
        "steps": {"old": 2, "new": 5},
        "optimizer.learning_rate": {"old": 3e-5, "new": 0.1},
    }
    assert api.results(f"runs/{driver.id}/events/", type="change")[0]["settings"] == change["settings"]
    assert AuditEntry.objects.get(action="resume").detail.startswith("After step 2: steps: 2 → 5; optimizer")
    assert driver.run.config_in(1)["steps"] == 2 and driver.run.config_in(2) == run["config"]

    driver.do("begin step save")
    end(driver, status)
    assert sorted(driver.run.groups.exclude(step=None).values_list("draw", flat=True)) == list(range(6))
    deliver()
    sent = api.results("webhook-deliveries/")
    assert [(each["type"], each["status"]) for each in sent] == 2 * [(f"run.{status}", "succeeded")]


def test_a_finished_run_without_its_optimizer_or_its_checkpoint_is_left_as_it_is(drive, api):
    driver = drive(steps=2)
    checkpoint = driver.do("step save step save")
    end(driver, "succeeded")
    (checkpoint.path / OPTIMIZER_FILE).unlink()
    refused = resume(api, driver, config={"steps": 4})
    assert refused.status_code == 409 and "optimizer's state of step 2 is gone" in refused.text
    checkpoint.delete()
    assert "no checkpoint of step 2" in resume(api, driver, config={"steps": 4}).text
    assert driver.run.status == "succeeded"


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ({"config": {"optimizer": {"learning_rate": 0.1}}}, 2),
        ({"config": {"sampling": {"temperature": 0.5}}}, 0),
        ({"config": {"max_staleness": 0}}, 0),
        ({"config": {"groups_per_step": 1}}, 0),
        ({"config": {"group_size": 5}}, 0),
        ({"config": {"advantage": {"aggregation": "normalize_then_sum", "scale": "batch"}}}, 0),
        ({"revisions": [None]}, 0),
    ],
)
def test_waiting_groups_are_kept_only_if_the_change_leaves_them_right(drive, api, body, kept):
    driver = drive()
    driver.do("step save finish finish")
    end(driver, "paused")
    revise(driver)
    assert resume(api, driver, **body).status_code == 200
    Run.objects.filter(pk=driver.id).update(attempt=2)  # One that died before it had sorted any group.
    config = driver.run.parsed_config()
    driver.plan = replace(
        driver.plan, groups_per_step=config.groups_per_step, max_staleness=config.max_staleness
    )
    driver.begin()
    job = _training_job(driver.run, driver.run.checkpoints.get(), [], PostgresCollectorLink(driver.lease))
    assert (job.changed == Effect.UPDATES) == bool(kept) and (job.changed == Effect.SCORING) == (
        "revisions" in body
    )
    run, room = driver.run, config.groups_per_step * (config.max_staleness + 1)
    assert run.groups.filter(status="finished").count() == kept
    waiting = run.groups.filter(status__in=["open", "finished"]).values_list("draw", flat=True)
    assert sorted(waiting) == list(range(2, 2 + room))
    assert (fates(run).get("superseded", 0), fates(run)["pending"]) == (
        2 * (2 - kept),
        room * config.group_size,
    )


def test_an_undone_steps_credit_for_turns_is_not_trained_on_again(drive, api):
    driver = drive(advantage={"credit": "turn"})
    driver.step()
    assert Call.objects.exclude(advantage=None).exists()
    end(driver, "failed")
    resume(api, driver, config={"advantage": {"credit": "rollout"}})
    driver.begin()
    assert not Call.objects.exclude(advantage=None).exists() and not fates(driver.run).get("trained")


def test_a_reward_model_keeps_its_commit_for_as_long_as_the_run_names_it(drive, api):
    def commits():
        return [each.revision for each in sources_of(driver.run, [{}])[0].spec.rewards]

    first = {"kind": "reward_model", "model": "org/first"}
    driver = drive()
    Revision.objects.update(spec=EnvironmentSpec(rewards=[first]).model_dump(mode="json"))
    assert commits() == [None]
    driver.step()
    driver.run.rollouts.update(scores={"reward_model": {"notes": {"revision": "a" * 40}}})
    assert commits() == ["a" * 40]
    end(driver, "paused")
    revise(driver, spec={"rewards": [{**first, "model": "org/second"}, {**first, "name": "renamed"}]})
    resume(api, driver, revisions=[None])
    assert commits() == [None, "a" * 40]


def test_a_change_moves_back_with_a_run_that_falls_back(drive, api):
    driver = drive()
    damaged = driver.do("step save step step save")
    end(driver, "paused")
    assert "config.steps" in resume(api, driver, config={"steps": 2}).text
    resume(api, driver, config={"steps": 9})
    (damaged.path / OPTIMIZER_FILE).write_bytes(b"rot")
    driver.begin()
    assert (driver.run.step, driver.run.changes.get().step, driver.run.config["steps"]) == (1, 1, 9)


def test_epochs_are_not_counted_across_two_sizes_of_step(drive, api):
    driver = drive(steps=None, epochs=50)
    driver.do("step save")
    end(driver, "paused")
    assert "config.groups_per_step" in resume(api, driver, config={"groups_per_step": 4}).text
    assert resume(api, driver, config={"groups_per_step": 4, "steps": 9}).json()["config"]["epochs"] is None
    api.post(f"runs/{driver.id}/pause/")
    assert "config.epochs" in resume(api, driver, config={"epochs": 60}).text


def test_scores_of_two_rewards_are_not_compared(drive, api, pages):
    driver = drive(checkpoints={"keep": 1})

    def scored(*rewards):
        for reward in rewards:
            driver.step()
            driver.evaluate(reward)
            driver.save()

    scored(0.9, 0.8)
    end(driver, "failed")
    revise(driver)
    assert "revision 2</button>" in pages.get(f"/runs/{driver.id}/").text
    pages.post(f"/runs/{driver.id}/resume/", {"revisions": "2"})
    assert driver.run.changes.get().lines == ["words: revision 1 → 2"]
    assert [driver.run.first.revision_in(attempt).number for attempt in (1, 2)] == [1, 2]
    driver.begin()
    scored(0.3, 0.1, 0.2)
    assert [each["step"] for each in api.results(f"runs/{driver.id}/checkpoints/", order="best")] == [3, 5, 1]
    assert [each["step"] for each in first_and_latest_evaluation(driver.run)] == [3, 5]
    assert [each["step"] for each in window_of(driver.run).steps] == [3, 4, 5]
    listed = pages.get(f"/runs/{driver.id}/checkpoints/").text
    assert listed.index("Step 3") < listed.index(">best<") < listed.index("Step 5")


def test_a_baseline_is_measured_again_by_a_repaired_reward(drive, api):
    driver = drive()
    driver.do("evaluate step")
    end(driver, "failed")
    revise(driver)
    resume(api, driver, revisions=[2])
    driver.begin()
    driver.evaluate(0.25)
    for path, filters in (("evals", {}), ("events", {"type": "eval"})):
        assert [each["reward_mean"] for each in api.results(f"runs/{driver.id}/{path}/", **filters)] == [0.25]


def test_a_revision_with_other_tasks_is_neither_offered_nor_taken(drive, api, pages, stored):
    driver = drive()
    end(driver, "failed")
    revise(driver, dataset=stored([{"prompt": "green"}]))
    assert 'name="revisions"' not in pages.get(f"/runs/{driver.id}/").text
    for revisions, problem in (([2], "another dataset"), ([3], "revisions 1 to 2"), ([1, 1], "one for each")):
        refused = resume(api, driver, revisions=revisions, config={"steps": 7})
        assert refused.status_code == 400 and problem in refused.text
    assert (driver.run.first.revision.number, driver.run.config["steps"]) == (1, 1000)


def test_only_what_changes_needs_the_permission_to_write_code(drive):
    driver, member = drive(mirror={"tensorboard": True}), person("member").user
    end(driver, "paused")
    for changes in ({"mirror": {"wandb": {}}}, {"engine": {"vllm": {"urls": ["http://vllm.invalid"]}}}):
        with pytest.raises(NeedsCodePermission):
            resume_with(driver.run, user=member, config=changes)
    assert resume_with(driver.run, user=member, config={"steps": 5}).status == "queued"


def test_an_evaluation_is_not_changed(tiny_run):
    Run.objects.update(kind="evaluation", config={"model": "m"}, status="failed")
    with pytest.raises(InvalidInput, match="Clone it"):
        resume_with(tiny_run, user=tiny_run.created_by, config={"seed": 1})


def test_the_form_changes_only_what_was_typed(drive, pages):
    fixed = {
        "lora": {"rank": 4},
        "seed": 7,
        "chat_template": "{{ messages }}\n",
        "eval": {"tasks": 5, "every": None},
    }
    driver = drive(steps=1, deterministic=True, loss={"name": "dr_grpo", "kl_beta": 0.5}, **fixed)
    driver.do("step save")
    end(driver, "succeeded")
    path = f"/runs/{driver.id}/further/"
    fields = fields_of(pages.get(path))
    assert not {"config.seed", "config.model", "config.lora.rank", "config.eval.tasks"} & fields.keys()
    refused = pages.post(path, fields)
    assert refused.status_code == 400 and "already trained for 1 step," in refused.text
    assert pages.post(path, fields | {"config.steps": "3", "config.loss.kl_beta": ""}).status_code == 302
    assert driver.run.changes.get().lines == ["steps: 1 → 3", "loss.kl_beta: 0.5 → 0.0"]
    assert "queued" in pages.post(path, fields).text and driver.run.changes.count() == 1


def test_only_stored_forks_of_adapters_are_kept_as_stacks(drive):
    def fork(**config):
        driver = drive(**config)
        config = {"model": str(driver.do("step save").path), "lora": {}}
        mix = [MixEntry(driver.run.first.revision.environment)]
        return launch_training(name="fork", mix=mix, config=config, user=driver.run.created_by).pk

    stacked, _ = fork(lora={}), fork()
    import_module("webapp.runs.migrations.0007_keep_stacked_adapters").keep_stacks(apps, None)
    assert [run.pk for run in Run.objects.all() if (run.config["lora"] or {}).get("stack")] == [stacked]
