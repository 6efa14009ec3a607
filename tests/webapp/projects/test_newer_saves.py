"""No form overwrites what was saved after it was opened, and none makes its record twice."""

import html
import re

from tests.webapp.pages.html_forms import fields_of
from webapp.accounts.models import Project
from webapp.automation.models import Webhook

NEWER = [{"kind": "python", "code": "def reward(completion):\n    return 0.25\n"}]


def hidden(response, name, at=0):
    return {name: re.findall(rf'name="{name}" value="([^"]*)"', response.text)[at]}


def test_the_environment_form_keeps_both_saves(browser, api, routing):
    record, path = f"environments/{routing.pk}/", f"/environments/{routing.pk}/edit/"
    typed = fields_of(browser.get(path)) | {"prompt.system": "Mine."}
    api.patch(record, {"rewards": NEWER, "name": "renamed"})
    mistaken = browser.post(path, typed | {"rewards.0.weight": "heavy"})
    assert mistaken.status_code == 400 and fields_of(mistaken)["version"] == typed["version"]
    conflict = browser.post(path, typed)
    assert conflict.status_code == 409 and "Save again to keep both" in conflict.text
    assert api.get(record).json()["revision"] == 2
    for _ in range(2):  # Sending it twice is no conflict with itself.
        assert browser.post(path, fields_of(conflict)).status_code == 302
    saved = api.get(record).json()
    assert (saved["revision"], saved["name"], saved["prompt"]["system"]) == (3, "renamed", "Mine.")
    assert [each["code"] for each in saved["rewards"]] == [NEWER[0]["code"]]

    typed = fields_of(browser.get(path)) | {"rewards.0.weight": "2"}
    api.patch(
        record, {"rewards": [{"kind": "python", "code": "def reward(completion):\n    return '<theirs>'"}]}
    )
    clash = browser.post(path, typed)
    assert clash.status_code == 409 and "&lt;theirs&gt;" in clash.text
    assert fields_of(clash)["rewards.0.weight"] == "2"


def test_the_other_forms_notice_a_newer_save(administrator):
    page, api = administrator.page, administrator.api
    project = api.create("projects/", name="team")["id"]
    opened = page.get(f"/projects/{project}/")
    in_admin = re.search(
        r'<form[^>]*action="(\?version[^"]*)"', page.get(f"/admin/accounts/project/{project}/change/").text
    )
    api.patch(f"projects/{project}/", {"name": "theirs"})
    conflict = page.post(f"/projects/{project}/rename/", {"name": "mine", **hidden(opened, "version", -1)})
    assert conflict.status_code == 409 and 'value="mine"' in conflict.text
    refused = page.post(
        f"/admin/accounts/project/{project}/change/{html.unescape(in_admin[1])}", {"name": "mine"}
    )
    assert "somebody changed this meanwhile: name" in refused.text and 'value="mine"' in refused.text
    assert Project.objects.get(pk=project).name == "theirs"
    page.post(f"/projects/{project}/rename/", {"name": "mine", **hidden(conflict, "version", -1)})
    assert Project.objects.get(pk=project).name == "mine"

    type(administrator.user).objects.create(username="ada")
    member = api.create(f"projects/{project}/members/", username="ada", role="owner")["id"]
    path, opened = f"projects/{project}/members/{member}/", page.get(f"/projects/{project}/")
    api.patch(path, {"role": "viewer"})
    stale = {"role": "owner", "writes_code": "on", **hidden(opened, "version")}
    assert "somebody changed this meanwhile: role" in page.post(f"/{path}", stale, follow=True).text
    assert api.get(path).json()["role"] == "viewer"

    typed = {"name": "CI", "url": "https://ci.invalid/", "events": ["run.failed"]}
    path = f"webhooks/{api.create('webhooks/', **typed)['id']}/"
    typed |= {"name": "Builds", **hidden(page.get(f"/{path}"), "version")}
    api.patch(path, {"url": "https://ci.invalid/new"})
    conflict = page.post(f"/{path}", typed)
    assert conflict.status_code == 409 and Webhook.objects.get().name == "CI"
    assert 'value="Builds"' in conflict.text and 'value="https://ci.invalid/new"' in conflict.text


def test_rest_checks_if_match_when_it_is_given(api, routing):
    path = f"environments/{routing.pk}/"

    def patch(tag, **body):
        return api.patch(path, body, headers={"If-Match": tag})

    first = api.get(path)["ETag"]
    second = patch(first, rewards=NEWER)["ETag"]
    assert first != second == api.get(path)["ETag"]
    assert patch(first, name="stale").status_code == 412 and api.get(path).json()["name"] != "stale"
    assert patch(f"W/{second}", name="fresh").status_code == 200
    assert patch(second, name="stale").status_code == 412
    assert patch("*", name="any").status_code == api.patch(path, {"name": "plain"}).status_code == 200


def test_a_form_that_shows_a_secret_is_not_served_twice(administrator):
    page = administrator.page
    token = {"name": "laptop", **hidden(page.get("/account/"), "newest")}
    first, again = (page.post("/account/tokens/", token, follow=True) for _ in range(2))
    assert "cop_" in first.text and "was made already" in again.text
    assert "cop_" in page.post("/account/tokens/", token | hidden(first, "newest")).text
    assert administrator.user.tokens.filter(name="laptop").count() == 2

    hook = {
        "name": "CI",
        "url": "https://ci.invalid/",
        "events": "run.failed",
        **hidden(page.get("/webhooks/"), "newest"),
    }
    first, again = (page.post("/webhooks/", hook, follow=True) for _ in range(2))
    path, seen = f"/webhooks/{Webhook.objects.get().pk}/secret/", hidden(first, "replaces")
    first, again = (page.post(path, seen, follow=True) for _ in range(2))
    assert "whsec_" in first.text and "was replaced already" in again.text


def test_the_priority_box_does_not_replace_one_that_it_has_not_shown(browser, api, run):
    page, record = f"/runs/{run.pk}/", f"runs/{run.pk}/"
    opened = hidden(browser.get(page), "was")
    api.post(f"{record}priority/", {"priority": 5})
    refused = browser.post(f"{page}priority/", {"priority": "9", **opened}, follow=True)
    assert "to 5 meanwhile" in refused.text and api.get(record).json()["priority"] == 5
    browser.post(f"{page}priority/", {"priority": "9", **hidden(refused, "was")})
    assert api.get(record).json()["priority"] == 9
