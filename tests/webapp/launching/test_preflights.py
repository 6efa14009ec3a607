from dataclasses import replace

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.waiting import wait_until
from tests.webapp.pages.html_forms import fields_of
from webapp.environments.services import draft_of, revise_environment
from webapp.execution import supervisor
from webapp.jobs.lease import Lease
from webapp.jobs.needs import needs_of
from webapp.launching.models import Preflight
from webapp.runs.models import Run

CONFIG = {"model": "m", "placement": "separate", "learner": {"processes": 2}, "lora": {}}


@pytest.fixture
def start(api, routing):
    return lambda: api.create("preflights/", name="long", environment=routing.pk, config=CONFIG, priority=4)


def test_the_form_starts_one_and_its_report_launches_the_same_run_once(browser, routing):
    typed = fields_of(browser.get("/runs/new/")) | {"config.seed": "9", "config.lora": "on", "priority": "2"}
    report = browser.post("/runs/new/", typed | {"then": "preflight"}).url
    preflight = Preflight.objects.get()
    assert report == f"/runs/preflights/{preflight.pk}/" and not Run.objects.exists()
    assert "lora.rank" in browser.get(report).text
    assert fields_of(browser.get(f"/runs/new/?preflight={preflight.pk}"))["config.seed"] == "9"
    first, second = (browser.post(f"{report}launch/").url for _ in range(2))
    run = Run.objects.get()
    assert first == second == f"/runs/{run.pk}/"
    assert (run.name, run.config, run.priority) == ("routing 1", preflight.config, 2)
    assert Preflight.objects.get().status == "stopped"


def test_it_asks_for_the_devices_of_the_runs_own_process(api, start):
    started = start()
    run = api.create(f"preflights/{started['id']}/launch/")
    assert Preflight.objects.get().need() == needs_of(Run.objects.get(pk=run["id"]).parsed_config())[0]
    assert any("Separate collectors" in each for each in started["not_checked"])


def test_an_edited_environment_must_be_checked_again(api, start, routing, owner):
    path, draft = f"preflights/{start()['id']}/", draft_of(routing)
    revise_environment(routing, replace(draft, spec={**draft.spec, "retries": 1}), user=owner)
    assert api.post(f"{path}launch/").status_code == 409
    again = api.create(f"{path}repeat/")
    assert (
        api.create(f"preflights/{again['id']}/launch/")["revision"]
        == again["environments"][0]["revision"]
        == 2
    )


def test_one_that_is_stopped_has_no_verdict(api, start):
    path = f"preflights/{start()['id']}/stop/"
    stopped = api.post(path).json()
    assert (stopped["status"], stopped["verdict"]) == ("stopped", None)
    assert {check["verdict"] for check in stopped["checks"]} == {"skipped"}
    assert api.post(path).status_code == 409


def test_a_process_killed_for_memory_fails_that_check(browser, start):
    with Lease.take(Preflight, start()["id"]).writing() as job:
        supervisor._conclude(job, supervisor.Ending(-9, "Its process was killed.", is_out_of_memory=True))
    assert [check["name"] for check in Preflight.objects.get().checks if check["verdict"] == "failed"] == [
        "memory"
    ]
    assert "Launch anyway" in browser.get(f"/runs/preflights/{job.pk}/").text


@pytest.mark.parametrize(
    ("change", "field"),
    [({"kind": "evaluation"}, "kind"), ({"priority": 10**9}, "priority"), ({"config": {}}, "config.model")],
)
def test_bad_input_is_refused(api, routing, change, field):
    response = api.post("preflights/", {"name": "a", "environment": routing.pk, "config": CONFIG, **change})
    assert (response.status_code, list(response.json())) == (400, [field])


def test_lists_make_no_query_for_each_row(browser, api, start):
    def count():
        with CaptureQueriesContext(connection) as queries:
            assert browser.get("/runs/preflights/").status_code == api.get("preflights/").status_code == 200
        return len(queries)

    start()
    before = count()
    start(), start()
    assert count() == before


@pytest.mark.full
def test_a_worker_reports_every_check_without_secrets_and_leaves_only_its_log(instance, tiny_model):
    environment = instance.create_environment(
        prompt={"user": "say open sesame"}, secrets={"WORD": "open sesame"}
    )
    config = {
        "model": str(tiny_model),
        "group_size": 4,
        "sampling": {"max_tokens": 6},
        "placement": "separate",
    }
    path = (
        f"preflights/{instance.post('preflights/', name='a', environment=environment, config=config)['id']}/"
    )
    wait_until(lambda: instance.get(path)["ended_at"], 200, "the preflight has not ended")
    report = instance.get(path)
    assert (report["status"], report["verdict"]) == ("succeeded", "warning"), report["error"]
    assert [check["name"] for check in report["checks"] if check["verdict"] != "passed"] == [
        "tools",
        "rewards",
    ]
    assert "say [secret WORD]" in str(report) and "sesame" not in str(report)
    left = (instance.home / "preflights" / str(report["id"])).rglob("*")
    assert [each.name for each in left] == ["attempt-1.log"]


@pytest.mark.full
def test_a_running_one_stops_and_keeps_what_it_has_found(instance, tiny_model):
    slow = "import time\ndef reward(completion):\n    time.sleep(600)"
    environment = instance.create_environment(rewards=[{"kind": "python", "code": slow, "timeout": 600}])
    config = {"model": str(tiny_model), "group_size": 2, "sampling": {"max_tokens": 2}}
    path = (
        f"preflights/{instance.post('preflights/', name='a', environment=environment, config=config)['id']}/"
    )
    wait_until(lambda: instance.get(path)["phase"] == "Training", 200, "it has not begun to play")
    instance.post(f"{path}stop/")
    wait_until(lambda: instance.get(path)["status"] == "stopped", 60, "it has not stopped")
    verdicts = {check["name"]: check["verdict"] for check in instance.get(path)["checks"]}
    assert (verdicts["model"], verdicts["template"], verdicts["rewards"]) == ("passed", "passed", "skipped")
