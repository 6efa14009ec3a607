import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from tests.support.api import Api
from webapp.accounts.models import User
from webapp.accounts.services import create_token
from webapp.automation import idempotency
from webapp.errors import Conflict
from webapp.projects.services import default_project
from webapp.runs.models import Run


@pytest.fixture
def body(environment):
    return {"name": "nightly", "environment": environment, "config": {"model": "m", "steps": 2}}


def launch(api, body, key="night 1"):
    return api.post("runs/", body, headers={"Idempotency-Key": key})


def test_the_same_key_and_body_give_the_same_run(api, body):
    first, again = launch(api, body), launch(api, dict(reversed(body.items())))
    assert (first.status_code, again.status_code, again.json()) == (201, 201, first.json())
    assert [each["Idempotent-Replayed"] for each in (first, again)] == ["false", "true"]
    assert [each["run"] for each in api.results("launch-keys/", key="night 1")] == [Run.objects.get().pk]
    assert launch(api, body, "night 2").json()["id"] != first.json()["id"]


def test_another_body_is_refused(api, body):
    first = launch(api, body).json()["id"]
    refusal = launch(api, {**body, "name": "other"})
    assert refusal.status_code == 409
    assert f"launched run {first} from a different request" in refusal.json()["detail"]
    assert Run.objects.count() == 1


def test_a_refused_launch_leaves_its_key_unused(api, body):
    assert launch(api, {**body, "config": {}}).status_code == 400
    assert launch(api, body).status_code == 201


def test_each_user_has_keys_of_their_own(api, body):
    user = User.objects.create(username="teammate")
    user.memberships.create(project=default_project(), role="member")
    token = create_token(user, "theirs")[1]
    teammate = Api(headers={"Authorization": f"Bearer {token}"})
    mine = launch(api, body).json()["id"]
    assert teammate.results("launch-keys/") == []
    assert launch(teammate, body).json()["id"] != mine


@pytest.mark.parametrize("key", ["", "k" * 256, "clé", "a\0b"])
def test_a_bad_key_is_named(api, body, key):
    assert list(launch(api, body, key).json()) == ["Idempotency-Key"]


def test_requests_at_once_make_one_run(transactional_db, bearer, body):
    together = threading.Barrier(4)

    def send(_):
        together.wait(10)
        try:
            return launch(Api(headers=bearer), body)
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(send, range(4)))
    assert {each.json()["id"] for each in responses} == {Run.objects.get().pk}
    assert sorted(each["Idempotent-Replayed"] for each in responses) == ["false", "true", "true", "true"]


def test_the_wait_for_the_first_request_has_a_deadline(transactional_db, run, owner, monkeypatch):
    monkeypatch.setattr(idempotency, "WAIT_SECONDS", 0.1)

    def second():
        try:
            with pytest.raises(Conflict, match="still under way"):
                idempotency.launch_once(lambda: run, key="k", fingerprint="f", user=owner)
        finally:
            connection.close()

    def slow_launch():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(second).result(10)
        return run

    assert idempotency.launch_once(slow_launch, key="k", fingerprint="f", user=owner) == (run, True)
