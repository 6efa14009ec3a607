from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from django.apps import apps
from django.contrib import admin
from django.contrib.auth.models import Group
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.support.records import SHOWN, make_run
from webapp.accounts.models import ProjectRecord
from webapp.accounts.services import create_sign_in_path, create_token
from webapp.environments.models import ConnectionTest, Secret
from webapp.environments.services import draft_of, revise_environment, start_connection_test
from webapp.runs.models import Run
from webapp.trajectories.models import Rollout
from webapp.workers.models import Worker

OURS = [model for model in apps.get_models() if model.__module__.startswith("webapp.")]
EVIDENCE = [model for model in OURS if model._meta.app_label != "accounts" and model is not Worker]


def path_of(model):
    return f"/admin/{model._meta.app_label}/{model._meta.model_name}/"


def add_one_of_everything(owner):
    run = make_run(owner)
    for file in sorted(Path(__file__).with_name("records").glob("*.py")):
        import_module(f"tests.webapp.admin.records.{file.stem}").add_one(owner, run)
    environment = run.first.revision.environment
    draft = replace(draft_of(environment), secrets={"SHOP_KEY": "open sesame"})
    start_connection_test(draft, environment=revise_environment(environment, draft, user=owner), user=owner)
    create_token(owner, "laptop")
    create_sign_in_path(owner)
    Group.objects.get_or_create(name="team")


@pytest.mark.parametrize("model", [*OURS, Group], ids=lambda model: model._meta.label)
def test_every_page_of_every_model_answers(browser, owner, model):
    add_one_of_everything(owner)
    path, first = path_of(model), model.objects.earliest("pk").pk
    columns = range(len(admin.site.get_model_admin(model).list_display))
    pages = ["", "?q=first", "?q=12", "?_facets=1", *(f"?o={at}" for at in columns)]
    for page in [*pages, f"{first}/change/", f"{first}/history/"]:
        assert browser.get(path + page).status_code == 200, page
    for page in ("add/", f"{first}/delete/"):
        assert browser.get(path + page).status_code in ((403,) if model in EVIDENCE else (200, 403)), page


def test_lists_make_no_query_for_each_row(browser, owner):
    def count(model):
        with CaptureQueriesContext(connection) as queries:
            browser.get(path_of(model))
        return len(queries)

    add_one_of_everything(owner)
    before = {model: count(model) for model in OURS}
    add_one_of_everything(owner)
    assert {model: count(model) for model in OURS} == before


def test_nothing_but_a_name_can_be_changed(browser, owner):
    add_one_of_everything(owner)
    run = Run.objects.get()
    for model in EVIDENCE:
        response = browser.post(f"{path_of(model)}{model.objects.earliest('pk').pk}/change/", {"name": "new"})
        assert response.status_code == (302 if issubclass(model, ProjectRecord) else 403), model
    browser.post(f"{path_of(Run)}{run.pk}/change/", {"name": "renamed", "status": "succeeded", "step": 9})
    assert Run.objects.values_list("name", "status", "step").get() == ("renamed", "running", 2)


def test_a_rollout_reads_as_a_conversation_and_can_be_searched(browser, played_run):
    page = browser.get(f"{path_of(Rollout)}{Rollout.objects.earliest('pk').pk}/change/").text
    assert all(text in page for text in ("Coppice admin", 'data-role="tool"', "I should add.", SHOWN))
    assert browser.get(path_of(Rollout), {"q": "broke"}).context["cl"].result_count == 2


def test_json_columns_can_be_searched(browser, played_run):
    found = browser.get("/admin/environments/task/", {"q": '"question 17"'}).context["cl"].result_list
    assert [task.index for task in found] == [17]


def test_nul_in_a_filter_or_search_is_no_server_error(browser, played_run):
    assert browser.get(path_of(Rollout), {"stop_reason": "\0"}).status_code == 400
    assert browser.get(path_of(Rollout), {"q": "\0"}).status_code == 200


def test_a_filter_offers_the_newest_runs_and_the_chosen_one(browser, owner, monkeypatch):
    monkeypatch.setattr("webapp.projects.admin_base.MAX_CHOICES", 2)
    ids = [make_run(owner).pk for _ in range(4)]
    listed = browser.get(path_of(Rollout), {"run__id__exact": ids[0]}).context["cl"]
    assert [pk for pk, _ in listed.filter_specs[-1].lookup_choices] == [ids[3], ids[2], ids[0]]
    assert {rollout.run_id for rollout in listed.result_list} == {ids[0]}


def test_a_secret_is_shown_neither_plain_nor_sealed(browser, owner):
    add_one_of_everything(owner)
    for model in (Secret, ConnectionTest):
        page = browser.get(f"{path_of(model)}{model.objects.get().pk}/change/").text
        assert "routing" in page and "sesame" not in page and "gAAAA" not in page
