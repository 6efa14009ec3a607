"""No failure lacks a next step, and no way through the launch form loses what was typed."""

import json
import re
from collections import Counter

import pytest

from rollouts.collection.faults import FaultWatch, TooManyFaults
from rollouts.errors import CoppiceError
from rollouts.modeling.files import model_folder
from tests.support.records import REWARD, make_dataset, make_environment
from tests.webapp.admin.test_admin import add_one_of_everything
from tests.webapp.pages.html_forms import fields_of
from trainer.metrics.early_stopping import unscored_reason
from webapp.execution.child import describe_failure
from webapp.execution.supervisor import _describe_exit
from webapp.jobs.models import job_models
from webapp.launching.next_steps import UNKNOWN, cause_of, next_step
from webapp.launching.presets import PRESETS
from webapp.runs.models import Run

RAISED = "Reward 'topic' failed. KeyError: 'label'"


def too_many(error):
    watch = FaultWatch("routing", 0.1)
    with pytest.raises(TooManyFaults) as raised:
        for _ in range(64):
            watch.observe(error)
    return str(raised.value)


def test_a_failure_leads_to_where_it_is_mended():
    with pytest.raises(CoppiceError) as missing:
        model_folder("/no/such/model")
    places = {
        too_many(RAISED): "bench",
        too_many("Reward 'topic' failed. MemoryError"): "bench",
        unscored_reason(Counter([RAISED])): "bench",
        too_many("The server did not answer."): "environment",
        _describe_exit(-9): "settings",
        _describe_exit(-11): "workers",
        describe_failure(OSError(28, "No space left on device")): "storage",
        str(missing.value): "clone",
    }
    assert {error: cause_of(error).place for error in places} == places
    assert cause_of(describe_failure(ZeroDivisionError())) is UNKNOWN


def test_every_kind_of_job_says_what_to_do_whatever_its_error(browser, owner):
    add_one_of_everything(owner)
    for model in job_models():
        for error in ("", RAISED, _describe_exit(-9), _describe_exit(1), "No space left on device"):
            job = model._default_manager.earliest("pk")
            job.status, job.error = "failed", error
            step = next_step(job)
            assert step.advice and (step.links or model is not Run)
            assert all(browser.get(link.url).status_code == 200 for link in step.links if model is Run)


def test_a_raising_reward_is_fixed_from_the_run_and_resumed_with_the_fix(api, browser, played_run, owner):
    Run.objects.update(status="failed", error=too_many(RAISED))
    environment, path = played_run.first.revision.environment_id, f"/runs/{played_run.pk}/next-step/"
    (bench,) = re.findall(r'href="([^"]*)">Fix the reward', browser.get(path).text)
    typed = fields_of(browser.get(bench)) | {"rewards.0.code": f"{REWARD}# Fixed.\n"}
    tried_on = {"answer": "yes\r\nindeed", "task": "3"}
    saved = browser.post(bench, typed | tried_on, follow=True)
    assert tried_on.items() <= fields_of(saved).items() and f'href="/runs/{played_run.pk}/"' in saved.text
    assert "Resume with the fix (revision 2)" in browser.get(path).text
    Run.objects.update(total_steps=2)  # Its checkpoint is then of its last step.
    assert "a clone takes it" in browser.get(path).text and "Save and resume" not in browser.get(bench).text
    Run.objects.update(total_steps=4)

    stale = browser.post(bench, typed | {"rewards.0.code": f"{REWARD}# Mine.\n", "resume": ""})
    assert (
        stale.status_code == 409
        and "# Fixed." in stale.text
        and "# Mine." in fields_of(stale)["rewards.0.code"]
    )
    assert browser.post(bench, fields_of(stale) | {"resume": ""}).url == f"/runs/{played_run.pk}/"
    assert Run.objects.values_list("status", "environments__revision__number").get() == ("queued", 3)
    assert "What to do next" not in browser.get(path).text

    Run.objects.update(status="failed", error=too_many(RAISED))
    assert (
        api.patch(f"environments/{environment}/", {"dataset": make_dataset(owner, 9).pk}).status_code == 200
    )
    assert "cannot go on with the new revision" in browser.get(path).text


def test_train_further_does_not_undo_a_newer_change(api, browser, played_run):
    Run.objects.update(status="paused")
    path = f"/runs/{played_run.pk}/further/"
    typed = fields_of(browser.get(path)) | {"config.steps": "9"}
    api.post(f"runs/{played_run.pk}/resume/", {"config": {"optimizer": {"learning_rate": 0.5}}})
    api.post(f"runs/{played_run.pk}/pause/")
    stale = browser.post(path, typed)
    assert stale.status_code == 409 and browser.post(path, fields_of(stale)).status_code == 302
    config = Run.objects.get().config
    assert (config["steps"], config["optimizer"]["learning_rate"]) == (9, 0.5)


def test_presets_kinds_and_the_editor_keep_what_was_typed(browser, routing):
    def press(page, query, then="keep", **typed):
        return browser.post(f"/runs/new/{query}", fields_of(page) | typed | {"then": then})

    own = {"config.model": "mine", "config.group_size": "6", "config.eval.every": "2", "seeds": "1, 2"}
    page = press(browser.get("/runs/new/"), "?preset=lora", **own)
    assert fields_of(page)["config.steps"] == "200" and "config.lora" in fields_of(page)
    page = press(page, "?preset=trial")
    assert page.context["kept"] == ["model", "group_size"] and "config.lora" not in fields_of(page)
    assert (fields_of(page)["config.steps"], fields_of(page)["config.device"]) == ("3", "")
    before = fields_of(page)
    assert own.items() <= before.items()
    page = press(press(page, "?kind=evaluation"), "?kind=training")
    for then in ("yaml", "import"):
        editor = browser.post("/runs/new/yaml/", fields_of(press(page, "", then)) | {"yaml": "{"})
        page = press(editor, "")
    assert fields_of(page) == before and not Run.objects.exists()
    untouched = press(browser.get("/runs/new/"), "?preset=lora")
    assert fields_of(untouched)["config.model"] == PRESETS["lora"].config["model"]


def test_a_file_without_an_environment_chooses_none(browser, routing):
    page = browser.post("/runs/new/yaml/", {"yaml": "model: m"})
    assert "names no environment" in page.text and fields_of(page)["environment"] == ""
    refused = browser.post("/runs/new/", fields_of(page))
    assert "Choose an environment." in refused.text and fields_of(refused)["environment"] == ""


def test_the_api_references_examples_work_as_they_are(api, routing, owner):
    newest = make_environment(owner)
    paths = api.get("schema/", {"format": "json"}).json()["paths"]
    for route in ("runs/", "sweeps/", "preflights/"):
        example = paths[f"/api/v1/{route}"]["post"]["requestBody"]["content"]["application/json"]["example"]
        assert example["environment"] == newest.pk
        assert (
            api.post(route, example).status_code == 201
            and len(json.dumps(example, indent=2).split("\n")) < 30
        )
