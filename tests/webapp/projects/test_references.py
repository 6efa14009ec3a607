"""Ids in bodies and queries, which no URL pattern shows."""

import pytest

from tests.webapp.projects.conftest import SECRET, own_records, person
from tests.webapp.projects.walk import NO_RECORD, contents
from webapp.automation.models import Webhook
from webapp.environments.models import Dataset, Environment
from webapp.launching.models import Preflight
from webapp.runs.models import Checkpoint, Run

CONFIG = {"model": "someone/model"}


@pytest.fixture
def theirs(project):
    models = (Dataset, Environment, Run, Checkpoint, Preflight, Webhook)
    return {model._meta.model_name: model.objects.earliest("pk").pk for model in models} | {
        "project": project.pk
    }


def bodies(ids, dataset, environment):
    launch = {"name": "x", "environment": environment, "config": CONFIG}
    spec = {"name": "x", "prompt": {"user": "{{ text }}"}}
    mix = [{"environment": environment}, {"environment": ids["environment"]}]
    return [
        ("runs/", {**launch, "environment": ids["environment"]}),
        ("runs/", {"name": "x", "environments": mix[1:], "config": CONFIG}),
        ("runs/", {"name": "x", "environments": mix, "config": CONFIG}),
        ("runs/", {**launch, "kind": "evaluation", "config": {}, "checkpoint": ids["checkpoint"]}),
        ("runs/", {**launch, "project": ids["project"]}),
        ("preflights/", {**launch, "environment": ids["environment"]}),
        ("memory-plans/", {**launch, "environment": ids["environment"]}),
        ("run-files/write/", {**launch, "environment": ids["environment"]}),
        ("run-files/read/", {"yaml": f"environment: {ids['environment']}\nconfig: {{model: m}}"}),
        ("environments/", {**spec, "dataset": ids["dataset"]}),
        ("environments/", {**spec, "dataset": dataset, "eval_dataset": ids["dataset"]}),
        ("environments/", {**spec, "dataset": dataset, "project": ids["project"]}),
        ("connection-tests/", {"environment": ids["environment"]}),
        ("connection-tests/", {"environment": environment, "dataset": ids["dataset"]}),
        (f"datasets/{dataset}/deduplicate/", {"other": ids["dataset"]}),
        ("hub-imports/", {"repository": "a/b", "project": ids["project"]}),
        ("prompt-previews/", {"environment": ids["environment"], "model": "m"}),
        ("reward-trials/", {"environment": ids["environment"]}),
        ("reward-trials/", {"environment": environment, "run": ids["run"]}),
        ("rescores/", {"run": ids["run"]}),
        (
            "demonstration-jobs/",
            {"environment": ids["environment"], "url": "https://m.invalid", "model": "m"},
        ),
        ("endpoints/", {"checkpoint": ids["checkpoint"]}),
        ("webhooks/", {"name": "x", "url": "https://ci.invalid/", "project": ids["project"]}),
    ]


def forms(ids):
    return [
        ("/runs/new/", {"environment": ids["environment"], "config.model": "m"}),
        ("/environments/new/", {"name": "x", "dataset": ids["dataset"], "prompt.user": "{{ text }}"}),
        ("/datasets/new/", {"project": ids["project"]}),
        ("/datasets/import/", {"repository": "a/b", "project": ids["project"]}),
        (
            "/webhooks/",
            {"name": "x", "url": "https://ci.invalid/", "events": "run.failed", "project": ids["project"]},
        ),
    ]


def test_another_projects_id_is_answered_as_one_that_names_nothing(theirs, elsewhere):
    outsider = person("outsider", {elsewhere: "owner"}, writes_code=True)
    own, nothing = own_records(outsider.api), dict.fromkeys(theirs, NO_RECORD)
    before = contents("accounts_apitoken")
    for (route, body), (_, control) in zip(bodies(theirs, *own), bodies(nothing, *own), strict=True):
        answer, expected = outsider.api.post(route, body), outsider.api.post(route, control).text
        assert answer.status_code == 400, (route, body)
        assert answer.text in {expected.replace(str(NO_RECORD), str(each)) for each in theirs.values()}
    assert contents("accounts_apitoken") == before


def test_a_viewer_cannot_use_what_they_can_see(theirs, project, elsewhere):
    viewer = person("viewer", {project: "viewer", elsewhere: "owner"}, writes_code=True)
    own = own_records(viewer.api)
    before = contents("accounts_apitoken", "django_session")
    for route, body in bodies(theirs, *own):
        assert viewer.api.post(route, body).status_code == 403, (route, body)
    for page, typed in forms(theirs):
        assert viewer.page.post(page, typed).status_code in (400, 403), page
    assert contents("accounts_apitoken", "django_session") == before


def test_a_member_of_two_projects_cannot_join_their_records(theirs, project, elsewhere):
    member = person("both", {project: "member", elsewhere: "member"}, writes_code=True)
    own = own_records(member.api, project=elsewhere.pk)
    joining = [
        (route, body)
        for route, body in bodies(theirs, *own)
        if any(str(each) in f"{route}{body}" for each in own)
    ]
    assert len(joining) == 8
    for route, body in joining:
        assert member.api.post(route, body).status_code == 400, (route, body)


def test_no_query_leads_into_another_project(theirs, elsewhere):
    outsider = person("outsider", {elsewhere: "owner"})
    dataset, environment = own_records(outsider.api)
    own = outsider.api.create("runs/", name="mine", environment=environment, config=CONFIG)["id"]
    run, evaluation = theirs["run"], f"{theirs['run']}:0"
    for address in (
        f"/?project={theirs['project']}",
        f"/?environment={theirs['environment']}",
        f"/compare/?run={own}",
        f"/compare/?run={own}&run={run}",
        f"/runs/new/?clone={run}",
        f"/runs/new/?checkpoint={theirs['checkpoint']}",
        f"/runs/new/?preflight={theirs['preflight']}",
        f"/environments/new/?dataset={theirs['dataset']}",
        f"/environments/{environment}/edit/",
        f"/environments/{environment}/bench/?run={run}",
        f"/datasets/{dataset}/duplicates/?other={theirs['dataset']}",
        f"/api/v1/comparison/?run={own}&run={run}",
    ):
        assert SECRET not in outsider.page.get(address).text, address
    assert (
        outsider.api.get("comparison/tasks/", {"before": evaluation, "after": evaluation}).status_code == 400
    )
    for query in ({"run": run}, {"text": "script"}, {}):
        assert outsider.api.get("rollouts/", {**query, "page_size": 1}).json() == {
            "results": [],
            "next": None,
        }


def test_an_export_of_all_rollouts_has_only_ones_own(project, elsewhere):
    def exported(who):
        with pytest.warns(match="asynchronous"):
            return b"".join(who.api.get("rollouts/export/"))

    assert exported(person("viewer", {project: "viewer"})).count(b"\n") == 4
    assert exported(person("outsider", {elsewhere: "owner"})) == b""


def test_workers_show_only_that_a_device_is_taken(project, elsewhere):
    viewer, outsider = person("viewer", {project: "viewer"}), person("outsider", {elsewhere: "owner"})
    assert SECRET in viewer.page.get("/workers/").text
    holders = [each["held_by"] for each in outsider.api.results("workers/")[0]["devices"] if each["held_by"]]
    assert holders == [{"run": None, "role": "Another project's job"}]
    Run.objects.update(status="queued", worker="", devices=[])
    assert SECRET in viewer.page.get("/workers/").text and SECRET not in outsider.page.get("/workers/").text


def test_a_launch_key_gives_nothing_to_one_who_has_left(project, elsewhere):
    member = person("member", {project: "member", elsewhere: "member"})
    body = {"name": "x", "environment": Environment.objects.get().pk, "config": CONFIG}
    assert member.api.post("runs/", body, headers={"Idempotency-Key": "k"}).status_code == 201
    member.user.memberships.filter(project=project).delete()
    assert member.api.post("runs/", body, headers={"Idempotency-Key": "k"}).status_code == 403


def test_staff_list_and_rename_only_within_their_role(project):
    run = Run.objects.get()
    for role, status in (("viewer", 403), ("member", 302)):
        staff = person(role, {project: role}, is_staff=True)
        assert SECRET in staff.page.get("/admin/runs/run/").text
        assert staff.page.post(f"/admin/runs/run/{run.pk}/change/", {"name": SECRET}).status_code == status
