import pytest
from django.apps import apps
from django.db import connection, transaction

from tests.webapp.projects.conftest import own_records, person
from tests.webapp.projects.walk import contents, routes
from webapp.accounts.models import Project
from webapp.projects.models import AuditEntry
from webapp.projects.ownership import project_path
from webapp.runs.models import Checkpoint, Run


@pytest.fixture
def team(db):
    return Project.objects.create(name="team")


@pytest.fixture
def lead(team):
    return person("lead", {team: "owner"}, writes_code=True)


def log(lead, team, **filters):
    entries = lead.api.results(f"projects/{team.pk}/audit-log/", **filters)[::-1]
    return [" ".join(each[key] for key in ("username", "action", "record_type", "via")) for each in entries]


def test_pages_the_api_and_the_admin_are_all_logged(administrator, lead, team):
    member = person("member", {team: "member"})
    _, environment = own_records(member.api)
    run = member.api.create("runs/", name="<b>x", environment=environment, config={"model": "a/b"})["id"]
    member.page.post(f"/runs/{run}/pause/")
    lead.api.post(f"runs/{run}/priority/", {"priority": 3})
    lead.api.post(f"runs/{run}/stop/")
    administrator.page.post(f"/admin/runs/run/{run}/change/", {"name": "y"})
    lead.api.delete(f"projects/{team.pk}/members/{member.user.memberships.get().pk}/")
    assert log(lead, team) == [
        "member create dataset api",
        "member create environment api",
        "member create revision api",
        "member launch run api",
        "member pause run page",
        "lead priority run api",
        "lead stop run api",
        "owner change run admin",
        "lead delete membership api",
    ]
    assert AuditEntry.objects.get(action="priority").detail == "From 0 to 3."
    member.user.delete()
    assert log(lead, team, action="launch", record_id=run) == ["member launch run api"]
    page = lead.page.get(f"/projects/{team.pk}/audit-log/", {"action": "launch"}).text
    assert "&lt;b&gt;x" in page and "<code>stop</code>" not in page


def test_what_was_refused_or_changed_nothing_is_not_logged(lead, team):
    dataset, environment = own_records(lead.api)
    run = lead.api.create("runs/", name="x", environment=environment, config={"model": "a/b"})["id"]
    before = log(lead, team)
    assert lead.page.post(f"/runs/{run}/resume/").status_code == 302
    assert lead.api.post(f"runs/{run}/resume/").status_code == 409
    assert lead.api.post("environments/", {"name": "x", "dataset": dataset}).status_code == 400
    assert lead.page.post(f"/environments/{environment}/bench/try/").status_code == 200
    assert lead.page.post(f"/runs/{run}/").status_code == 200
    assert log(lead, team) == before


def test_no_table_holds_a_secret_and_the_log_only_its_name(lead, team):
    _, environment = own_records(lead.api)
    lead.api.patch(f"environments/{environment}/", {"secrets": {"SHOP_KEY": "open sesame"}})
    lead.api.create("connection-tests/", environment=environment)
    hook = lead.api.create("webhooks/", name="CI", url="https://ci.invalid/private-path")
    replaced = lead.api.post(f"webhooks/{hook['id']}/secret/").json()["secret"]
    secrets = ["open sesame", hook["secret"], replaced, lead.bearer["Authorization"].split()[1]]
    with connection.cursor() as cursor:
        stored = ""
        for table in connection.introspection.table_names():
            cursor.execute(f"SELECT t::text FROM {table} t")
            stored += str(cursor.fetchall())
    assert "private-path" in stored and not any(secret in stored for secret in secrets)

    lead.page.post(f"/webhooks/{hook['id']}/delete/")
    assert log(lead, team, record_type="webhook") == [
        "lead create webhook api",
        "lead secret webhook api",
        "lead delete webhook page",
    ]
    logged = str(list(AuditEntry.objects.values()))
    assert "SHOP_KEY" in logged and "private-path" not in logged


def test_pinning_by_page_and_api_is_logged(project):
    lead, checkpoint = person("lead", {project: "owner"}), Checkpoint.objects.get().pk
    assert lead.api.post(f"checkpoints/{checkpoint}/pin/").json()["pinned"]
    assert (
        f'formaction="/checkpoints/{checkpoint}/unpin/"'
        in lead.page.get(f"/runs/{Run.objects.get().pk}/").text
    )
    lead.page.post(f"/checkpoints/{checkpoint}/unpin/")
    assert not Checkpoint.objects.get().pinned
    assert log(lead, project, username="lead") == ["lead pin checkpoint api", "lead unpin checkpoint page"]


def test_changing_an_endpoint_is_logged(project):
    lead, checkpoint = person("lead", {project: "owner"}), Checkpoint.objects.get().pk
    for minutes in (5, None):
        assert (
            lead.api.post("endpoints/", {"checkpoint": checkpoint, "idle_minutes": minutes}).status_code < 300
        )
    assert log(lead, project, username="lead")[1:] == ["lead change endpoint api"]
    assert AuditEntry.objects.latest("id").detail == "Idle minutes: no limit."


def test_every_request_that_changes_a_project_is_logged(project):
    """Nothing else notices a service that forgets its entry."""
    lead, log_table, changed = (
        person("lead", {project: "owner"}, writes_code=True),
        AuditEntry._meta.db_table,
        0,
    )
    Run.objects.update(status="running")
    unowned = [model._meta.db_table for model in apps.get_models() if not project_path(model)]
    before = contents(*unowned, "environments_fingerprints")
    for route in (each for each in routes() if not each.is_admin and "sign-out" not in each.pattern):
        for method in ("POST", "PATCH", "DELETE") if route.is_api else ("POST",):
            with transaction.atomic():
                (lead.api if route.is_api else lead.page).generic(method, route.path)
                if (after := contents(*unowned, "environments_fingerprints")) != before:
                    assert after[log_table] != before[log_table], (method, route.path)
                    changed += 1
                transaction.set_rollback(True)
    assert changed > 20
