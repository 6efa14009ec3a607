from django.db import connection

from webapp.database import PROBE


def test_healthz_names_the_missing_worker(client, db):
    response = client.get("/healthz")
    assert (response.status_code, response.json()) == (
        503,
        {"database": "up", "broker": "up", "worker": "down"},
    )


def test_healthz_names_the_missing_broker(client, db, broker_down):
    response = client.get("/healthz")
    assert (response.status_code, response.json()["broker"]) == (503, "down")


def test_a_web_server_can_be_asked_apart_from_its_workers(client, db):
    response = client.get("/healthz?worker=optional")
    assert (response.status_code, response.json()) == (200, {"database": "up", "broker": "up"})


def refusing_writes(execute, sql, *arguments):
    """Postgres raises what it does when its disk is full."""
    if "generate_series" in sql or sql.startswith("INSERT"):
        return execute("DO $$ BEGIN RAISE disk_full; END $$", None, *arguments[1:])
    return execute(sql, *arguments)


def test_a_full_database_disk_is_named_in_health_metrics_and_errors(api, browser, transactional_db, settings):
    settings.METRICS_TOKEN = "prometheus"
    with connection.execute_wrapper(refusing_writes):
        health = browser.get("/healthz?worker=optional")
        metrics = browser.get("/metrics", headers={"Authorization": "Bearer prometheus"})
        answers = [api.post("projects/", {"name": "New"}), browser.post("/projects/", {"name": "New"})]
    assert (health.status_code, health.json()["database"]) == (503, "full")
    assert b"coppice_database_disk_full 1.0" in metrics.content
    assert [(each.status_code, b"disk is full" in each.content) for each in answers] == [(503, True)] * 2


def test_the_probe_needs_room_on_the_disk(db):
    with connection.cursor() as cursor:
        cursor.execute(PROBE.replace("SELECT", "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT"))
        cursor.nextset()
        assert cursor.fetchone()[0][0]["Plan"]["Temp Written Blocks"] > 0
