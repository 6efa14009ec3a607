import re

import pytest
from django.test import Client
from typer.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import coppice
from tests.support.records import make_run
from tests.webapp.projects.conftest import clients_of, person
from webapp.accounts.models import Project, User
from webapp.accounts.services import create_sign_in_path
from webapp.api import revocation
from webapp.cli import app
from webapp.projects.models import AuditEntry
from webapp.projects.services import default_project

ADMINISTRATOR = {"username": "owner", "is_active": "on", "is_staff": "on", "is_superuser": "on"}


@pytest.mark.parametrize("way", ["page", "api", "admin"])
def test_deactivating_stops_all_access_and_can_be_undone(administrator, way):
    team = Project.objects.create(name="team")
    ada, lead = person("ada", {team: "owner"}, writes_code=True), person("lead", {team: "owner"})
    hook, link = (
        ada.api.create("webhooks/", name="CI", url="https://ci.invalid/"),
        create_sign_in_path(ada.user),
    )
    ada.api.create(f"webhooks/{hook['id']}/test/")
    session = ada.page.cookies.output()

    def ask(action):
        if way == "admin":
            fields = {"username": "ada", **({"is_active": "on"} if action == "reactivate" else {})}
            answer = administrator.page.post(f"/admin/accounts/user/{ada.user.pk}/change/", fields)
        elif way == "page":
            answer = administrator.page.post(f"/users/{ada.user.pk}/{action}/")
        else:
            answer = administrator.api.post(f"users/{ada.user.pk}/{action}/")
        assert answer.status_code == (200 if way == "api" else 302)

    assert lead.api.post(f"users/{ada.user.pk}/deactivate/").status_code == 403
    assert lead.page.post(f"/users/{ada.user.pk}/deactivate/").status_code == 403
    ask("deactivate")
    ask("deactivate")
    assert "deactivated" in ada.api.get("runs/").json()["detail"]
    assert [each["username"] for each in administrator.api.results("users/", is_active=False)] == ["ada"]
    assert [each["status"] for each in lead.api.results("webhook-deliveries/")] == ["failed"]
    assert lead.page.get("/").status_code == 200

    ask("reactivate")
    assert ada.api.get(f"projects/{team.pk}/").json()["role"] == "owner"
    assert ada.page.cookies.output() == session and ada.page.get("/").status_code == 302
    assert Client().get(link).status_code == 403
    hook = lead.api.get(f"webhooks/{hook['id']}/").json()
    assert (hook["enabled"], hook["off_reason"]) == (False, "ada, who made it, was deactivated.")
    logged = lead.api.results(f"projects/{team.pk}/audit-log/", username="owner")[::-1]
    assert [(each["action"], each["record_name"], each["via"]) for each in logged] == [
        ("deactivate", "ada", way),
        ("change", "CI", way),
        ("reactivate", "ada", way),
    ]
    assert "<code>deactivate</code>" in administrator.page.get(f"/users/{ada.user.pk}/").text


def test_deactivating_closes_a_socket_and_leaves_the_run(server, administrator, monkeypatch):
    monkeypatch.setattr(revocation, "CHECK_SECONDS", 0.05)
    ada = person("ada", {default_project(): "owner"}, writes_code=True)
    run = make_run(ada.user)
    assert "Nobody else who is active owns" in administrator.page.get(f"/users/{ada.user.pk}/").text
    with connect(f"ws://{server}/ws/runs/{run.pk}/", additional_headers=ada.bearer, proxy=None) as socket:
        administrator.api.post(f"users/{ada.user.pk}/deactivate/")
        with pytest.raises(ConnectionClosed, match="4401"):
            while True:
                socket.recv(timeout=60)
    assert administrator.api.get(f"runs/{run.pk}/").json()["status"] == "running"


def test_an_administrator_always_remains(administrator):
    pk = administrator.user.pk
    path = f"/admin/accounts/user/{pk}/"
    for flag in ("is_active", "is_staff", "is_superuser"):
        unticked = {name: value for name, value in ADMINISTRATOR.items() if name != flag}
        assert "is the last administrator" in administrator.page.post(f"{path}change/", unticked).text
    assert administrator.page.post(f"{path}delete/", {"post": "yes"}).status_code == 403
    bulk = {"action": "delete_selected", "_selected_action": pk, "post": "yes"}
    assert administrator.page.post("/admin/accounts/user/", bulk).status_code == 403
    assert administrator.api.post(f"users/{pk}/deactivate/").status_code == 409
    assert User.objects.filter(is_active=True, is_staff=True, is_superuser=True).count() == 1

    hook = administrator.api.create("webhooks/", name="all", url="https://ci.invalid/")["id"]
    second = clients_of(User.objects.create(username="second", is_staff=True, is_superuser=True))
    assert "your own account" in administrator.api.post(f"users/{pk}/deactivate/").json()["detail"]
    assert administrator.page.post(f"{path}change/", unticked).status_code == 302
    assert AuditEntry.objects.get(record_type="user").detail == "Is superuser: from yes to no."
    assert "no longer an administrator" in second.api.get(f"webhooks/{hook}/").json()["off_reason"]


def test_the_default_project_keeps_its_name_in_the_admin(administrator):
    path, other = f"/admin/accounts/project/{default_project().pk}/", Project.objects.create(name="other")
    assert "keeps its name" in administrator.page.post(f"{path}change/", {"name": "main"}).text
    assert administrator.page.post(f"{path}delete/", {"post": "yes"}).status_code == 403
    administrator.page.post(f"/admin/accounts/project/{other.pk}/change/", {"name": "main"})
    assert sorted(Project.objects.values_list("name", flat=True)) == ["default", "main"]
    assert AuditEntry.objects.get().detail == "Name: from 'other' to 'main'."


def test_the_command_line_and_the_client_deactivate(server, administrator):
    ada, token = person("ada"), administrator.bearer["Authorization"].split()[1]

    def command(*arguments):
        variables = {"COPPICE_URL": f"http://{server}", "COPPICE_TOKEN": token}
        return CliRunner().invoke(app, ["users", *arguments], env=variables, catch_exceptions=False)

    assert command("deactivate", "ada").exit_code == 0 and ada.api.get("runs/").status_code == 401
    assert re.search(r"ada +deactivated", command("list").stdout)
    assert all("There is no user" in command("deactivate", name).stderr for name in ("", "eve"))
    with coppice.Client(f"http://{server}", token) as client:
        assert client.reactivate_user("ada")["is_active"] and ada.api.get("runs/").status_code == 200
