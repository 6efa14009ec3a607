"""A project with one of every record, and people in and outside it."""

from types import SimpleNamespace

import pytest
from django.apps import apps
from django.contrib.auth.models import Permission
from django.db import connection
from django.test import Client

from tests.support.api import Api
from tests.webapp.admin.test_admin import add_one_of_everything
from webapp.accounts.models import Project, User
from webapp.accounts.services import create_token, instance_owner
from webapp.automation.models import Webhook
from webapp.environments.models import Task
from webapp.execution.worker_report import announce
from webapp.projects.models import AuditEntry
from webapp.projects.ownership import project_path
from webapp.runs.models import Export, Run

SECRET = "hush"
"""Is in the name of each of the project's records."""


@pytest.fixture(autouse=True)
def _settings(settings):
    settings.REQUESTS_PER_MINUTE = 0
    settings.WEBHOOK_HOSTS = ["ci.invalid"]


def person(name, roles=None, *, writes_code=False, is_staff=False):
    """`page` is signed in and `api` has a token. Staff hold every permission that Django has."""
    user = User.objects.create(username=name, is_staff=is_staff)
    for project, role in (roles or {}).items():
        user.memberships.create(project=project, role=role)
    if is_staff or writes_code:
        user.user_permissions.set(Permission.objects.filter(**{} if is_staff else {"codename": "write_code"}))
    return clients_of(user)


def clients_of(user):
    page, bearer = Client(), {"Authorization": f"Bearer {create_token(user, 'tests')[1]}"}
    page.force_login(user)
    return SimpleNamespace(user=user, page=page, api=Api(headers=bearer), bearer=bearer)


@pytest.fixture
def administrator(db):
    return clients_of(instance_owner())


@pytest.fixture
def project(administrator):
    owned = [model for model in apps.get_models() if project_path(model)]
    _keep_ids_apart(owned)
    add_one_of_everything(administrator.user)
    announce("worker", ["train", "rollouts", "control"])
    project = Project.objects.get()
    Webhook.objects.update(project=project, url=f"https://ci.invalid/{SECRET}")
    AuditEntry.objects.update(record_name=SECRET)
    Task.objects.filter(index=1).update(data={"text": SECRET, "label": SECRET})
    for model in owned:
        if any(field.name == "name" for field in model._meta.fields):
            model.objects.update(name=f"{SECRET}_{model._meta.model_name}")
    Run.objects.update(attempt=1, worker="worker", devices=["worker/cpu0"])
    for file in (Export.objects.get().archive, Run.objects.get().folder / "attempt-1.log"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(SECRET)
    return Project.objects.get()


def _keep_ids_apart(models):
    """So that a route which is checked against the wrong table finds nothing there."""
    tables = [model._meta.db_table for model in models if model._meta.pk.name == "id"]
    with connection.cursor() as cursor:
        cursor.execute("SELECT coalesce(max(last_value), 0) FROM pg_sequences")
        (highest,) = cursor.fetchone()
        for place, table in enumerate(tables, 1):
            cursor.execute(f"ALTER TABLE {table} ALTER id RESTART WITH {highest + 100_000 + 200 * place}")


@pytest.fixture
def elsewhere(project):
    return Project.objects.create(name="elsewhere")


def own_records(api, **project):
    """A dataset and an environment that need no code."""
    dataset = api.upload(b"text,answer\nhello,1\nworld,2\n", **project).json()["id"]
    definition = {"prompt": {"user": "{{ text }}"}, "rewards": [{"kind": "exact_match"}]}
    return dataset, api.create("environments/", name="mine", dataset=dataset, **definition)["id"]
