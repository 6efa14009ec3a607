from importlib import import_module

import pytest
from django.db.migrations.loader import MigrationLoader

from tests.webapp.projects.conftest import person
from webapp.accounts.models import Project, User
from webapp.automation.models import Delivery, Webhook
from webapp.projects.audit import changed_settings, changes

URL = "https://ci.invalid/private-path"


@pytest.fixture
def team(db):
    return Project.objects.create(name="team")


def details(who, project):
    entries = who.api.results(f"projects/{project.pk}/audit-log/", record_type="webhook", action="change")
    return [each["detail"] for each in entries[::-1]]


def test_a_moved_webhook_keeps_its_log_for_those_who_could_read_it(team):
    other = Project.objects.create(name="other")
    mover = person("mover", {team: "owner", other: "owner"}, writes_code=True)
    stranger = person("stranger", {other: "owner"}, writes_code=True)
    hook = f"webhooks/{mover.api.create('webhooks/', name='CI', url=URL, project=team.pk)['id']}/"
    mover.api.create(f"{hook}test/")
    for project in (other, team, other):
        assert mover.api.patch(hook, {"project": project.pk}).json()["project"] == project.pk
    delivery = Delivery.objects.get(status="pending")
    assert delivery.message_id in mover.page.get(f"/{hook}").text
    assert delivery.message_id not in stranger.page.get(f"/{hook}").text
    assert stranger.api.results("webhook-deliveries/") == []
    assert stranger.page.post(f"/webhooks/deliveries/{delivery.pk}/resend/").status_code == 404
    assert details(mover, team)[:2] == ["Moved to another project.", "Moved from another project."]
    stranger.api.patch(hook, {"url": "https://ci.invalid/mine"})
    assert Delivery.objects.get().status == "failed"


def test_a_webhook_stops_when_whoever_chose_its_url_goes(team):
    other = Project.objects.create(name="other")
    lead, maker, editor = (
        person(name, {team: "owner", other: "owner"}, writes_code=True)
        for name in ("lead", "maker", "editor")
    )
    hook, kept = (
        f"webhooks/{maker.api.create('webhooks/', name='CI', url=URL, project=each.pk)['id']}/"
        for each in (team, other)
    )
    lead.api.delete(f"projects/{team.pk}/members/{team.memberships.get(user=maker.user).pk}/")
    assert [lead.api.get(each).json()["enabled"] for each in (hook, kept)] == [False, True]
    assert "Made by maker" in lead.page.get("/webhooks/").text
    assert "maker, who made it, is no longer in the project." in lead.page.get(f"/{hook}").text
    editor.api.patch(hook, {"url": f"{URL}/2", "name": "Builds", "events": ["run.failed"]})
    editor.page.post(f"/{hook}switch/", {"to": "on"})
    assert lead.api.get(hook).json()["off_reason"] == ""
    editor.api.post(f"projects/{team.pk}/leave/")
    assert details(lead, team) == [
        "Turned off: maker, who made it, is no longer in the project.",
        "Name: from 'CI' to 'Builds'. URL: changed. "
        "Events: from 'run.succeeded, run.failed, run.stopped, run.finding' to 'run.failed'.",
        "Turned on.",
        "Turned off: editor, who set its URL, is no longer in the project.",
    ]


def test_an_upgrade_stops_only_the_webhooks_of_those_who_had_lost_access(team):
    projects = {"stays": team.pk, "left": team.pk, "locked": team.pk, "admin": None, "demoted": None}
    for name, project in projects.items():
        maker = person(name, {team: "owner"}, writes_code=True)
        User.objects.filter(username=name).update(is_superuser=project is None)
        hook = maker.api.create("webhooks/", name=name, url=URL, project=project)["id"]
        maker.api.create(f"webhooks/{hook}/test/")
    team.memberships.filter(user__username__in=["left", "admin"]).delete()
    User.objects.filter(username="locked").update(is_active=False)
    User.objects.filter(username="demoted").update(is_superuser=False)
    secrets = dict(Webhook.objects.values_list("name", "sealed_secret"))

    name = "0003_stop_former_members_webhooks"
    then = MigrationLoader(None).project_state(("automation", name), at_end=False).apps
    import_module(f"webapp.automation.migrations.{name}").stop_webhooks(then, None)
    on = {each.name for each in Webhook.objects.all() if each.enabled and not each.off_reason}
    pending = {each.webhook.name for each in Delivery.objects.filter(status="pending")}
    assert on == pending == {"stays", "admin"}
    assert dict(Webhook.objects.values_list("name", "sealed_secret")) == secrets


def test_a_change_is_described_without_code_or_addresses():
    after = {"a": URL, "b": "x = 1\ny = 2", "c": {"key": "hush"}, "d": "hush", "e": 0, "f": None}
    assert (
        changes({"e": 2}, after, hidden=["d"])
        == "A: changed. B: changed. C: changed. D: changed. E: from 2 to 0."
    )
    before = {"provider": {"kind": "a", "x": 1}, "rewards": [{"code": "1", "weight": 1}], "hidden": []}
    after = {
        "provider": {"kind": "b"},
        "rewards": [{"code": "2", "weight": 1}, {"code": ""}],
        "hidden": ["a"],
    }
    assert changed_settings(before, after) == ["provider", "rewards.0.code", "rewards.1", "hidden"]
