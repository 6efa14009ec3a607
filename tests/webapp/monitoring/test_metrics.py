from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from webapp.accounts.models import User
from webapp.accounts.services import create_token
from webapp.execution.worker_report import announce
from webapp.runs.models import Run, Step

SCRAPER = "a token for the scraper"


def scrape(client, **options):
    response = client.get("/metrics", **options)
    assert response.status_code == 200
    families = text_string_to_metric_families(response.text)
    samples = [sample for family in families for sample in family.samples]
    return {(each.name.removeprefix("coppice_"), *each.labels.values()): each.value for each in samples}


def test_only_an_administrator_or_the_scraper_may_read(client, owner, bearer, settings):
    def status(token):
        return client.get("/metrics", headers={"Authorization": f"Bearer {token}"}).status_code

    client.force_login(owner)
    member = create_token(User.objects.create(username="member", is_staff=True), "theirs")[1]
    assert [status(each) for each in ("", SCRAPER, "é", member)] == [401, 401, 401, 403]
    settings.METRICS_TOKEN = SCRAPER
    assert [status(each) for each in ("", SCRAPER, "é", member)] == [401, 200, 401, 403]
    assert client.get("/metrics", headers=bearer).status_code == 200
    assert client.get("/api/v1/runs/", headers={"Authorization": f"Bearer {SCRAPER}"}).status_code == 401


def test_runs_and_workers_are_described_without_names(api, run):
    assert scrape(api)["queued_jobs", "run"] == 1
    announce("tower", ["train"])
    an_hour_ago, key = timezone.now() - timedelta(hours=1), str(run.pk)
    Run.objects.update(
        status="running", step=4, attempt=3, attempt_started_at=an_hour_ago, devices=["tower/cpu0"]
    )
    Step.objects.create(run=run, attempt=2, step=4, metrics={})
    found = scrape(api)
    assert found["run_step_age_seconds", key] == pytest.approx(3600, abs=300)
    expected = {
        ("runs", "running"): 1,
        ("runs", "queued"): 0,
        ("queued_jobs", "run"): 0,
        ("run_step", key): 4,
        ("run_restarts",): 2,
        ("worker_devices_busy", "cpu", "tower"): 1,
        ("worker_devices_busy", "control", "tower"): 0,
        ("database_up",): 1,
    }
    assert {name: found[name] for name in expected} == expected
    assert ("worker_up", "tower") in found
    assert run.name not in api.get("/metrics").text
    Step.objects.create(run=run, attempt=3, step=5, metrics={})
    assert scrape(api)["run_step_age_seconds", key] < 300


def test_requests_are_counted_by_route_and_never_by_what_a_client_chose(api):
    counted, timed = (
        ("http_requests_total", "GET", "/api/v1/runs/<int:pk>/", "404"),
        "http_request_seconds_count",
    )
    before = scrape(api)
    for path in ("runs/991/", "runs/992/", "/chosen/", "/sign-in/chosen/"):
        api.get(path)
    api.generic("CHOSEN", "/")
    after = scrape(api)
    for key in (counted, (timed, counted[2])):
        assert after[key] - before.get(key, 0) == 2
    assert "chosen" not in str(after).lower()


def test_the_scraper_hears_of_services_that_are_down(client, transactional_db, broker_down, settings):
    def refuse(*_):
        raise OperationalError

    settings.METRICS_TOKEN = SCRAPER
    with connection.execute_wrapper(refuse):
        found = scrape(client, headers={"Authorization": f"Bearer {SCRAPER}"})
    assert (found["database_up",], found["broker_up",]) == (0, 0)
