"""The fixtures of every test of the service that runs in this process."""

import io
import json
import os
import socket
import threading

import pytest
import uvicorn
from django.db import connection, connections

from rollouts import types
from tests.support.api import Api
from tests.support.instance import VOWELS
from tests.support.receiver import receiving
from tests.support.records import make_dataset, make_environment, make_run
from tests.support.waiting import wait_until
from tests.webapp.execution.driver import Driver
from webapp.accounts.services import create_token, instance_owner
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.jobs.database_thread import database_thread
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Run
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group
from webapp.trajectories.records import save_rollouts


@pytest.fixture
def owner(db):
    return instance_owner()


@pytest.fixture
def bearer(owner):
    return {"Authorization": f"Bearer {create_token(owner, 'tests')[1]}"}


@pytest.fixture
def api(bearer):
    return Api(headers=bearer)


@pytest.fixture
def dataset(api):
    return api.upload(b"text,label\nhello,007\nworld,2\n").json()["id"]


@pytest.fixture
def definition(dataset):
    return {
        "name": "vowels",
        "dataset": dataset,
        "prompt": {"user": "{{ text }}"},
        "rewards": [{"kind": "python", "code": VOWELS}],
    }


@pytest.fixture
def environment(api, definition):
    return api.create("environments/", **definition)["id"]


@pytest.fixture
def run(api, environment):
    """A queued run. No worker takes it."""
    return Run.objects.get(
        pk=api.create("runs/", name="A run", environment=environment, config={"model": "m"})["id"]
    )


@pytest.fixture
def checkpoint(run):
    return Checkpoint.objects.create(run=run, attempt=1, step=3, relative_path="checkpoints/3", size_bytes=1)


@pytest.fixture
def store_group(run):
    """Stores a group of two-call rollouts with the given rewards, and returns their rows."""

    def store(rewards, text="hi", status="trained", **fields):
        group = Group.objects.create(
            run=run, attempt=1, status=status, version=0, environment=run.first, task=1, **fields
        )
        calls = [
            types.Call([1, 2], [3], [-0.5], [0]),
            types.Call([1, 2, 3, 4], [5, 6], [-1.0, -2.0], [0, 1], finish_reason="length", parent=0),
        ]
        messages = [{"role": "assistant", "content": text}]
        rollouts = [types.Rollout(calls, messages, text, reward=each, advantage=each) for each in rewards]
        return save_rollouts([(group.pk, types.Group(1, rollouts))])

    return store


@pytest.fixture
def server(transactional_db):
    """The host and port of the ASGI application, served from a thread of this process."""
    from webapp.asgi import application

    served = uvicorn.Server(uvicorn.Config(application, lifespan="off", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=served.run, args=[[listener]], daemon=True)
        thread.start()
        wait_until(lambda: served.started, 10, "the server has not started")
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        served.should_exit = True
        thread.join(10)
        assert not thread.is_alive(), "a request or socket has not ended"


@pytest.fixture
def broker_down(settings):
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        settings.REDIS_URL = f"redis://127.0.0.1:{never_listening.getsockname()[1]}"
        layer = {**settings.CHANNEL_LAYERS["default"], "CONFIG": {"hosts": [settings.REDIS_URL]}}
        settings.CHANNEL_LAYERS = {"default": layer}
        yield


@pytest.fixture
def tiny_run(transactional_db, tiny_model):
    """A queued run of the tiny model, with two groups a step, that a job's process can see."""
    user = instance_owner()
    dataset = create_dataset(
        name="words", file=io.BytesIO(b"prompt\nred\nblue\n"), filename="a.csv", user=user
    )
    spec = {"rewards": [{"kind": "think_format"}]}
    environment = create_environment(Draft(name="words", dataset=dataset, spec=spec), user=user)
    config = {"model": str(tiny_model), "groups_per_step": 2}
    return launch_training(name="run", mix=[MixEntry(environment)], config=config, user=user)


@pytest.fixture
def patch_jobs(transactional_db, services, tmp_path, monkeypatch, settings):
    """Lets jobs' subprocesses reach the test's database. They first run the code that this is called with."""
    settings.COPPICE_HOME = tmp_path / "home"
    server = services.database_url.rpartition("/")[0]
    monkeypatch.setenv("DATABASE_URL", f"{server}/{connection.settings_dict['NAME']}")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "webapp.settings")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return (tmp_path / "sitecustomize.py").write_text


@pytest.fixture
def drive(tiny_run, settings, tmp_path):
    settings.COPPICE_HOME = tmp_path
    yield lambda **config: Driver(tiny_run, **config)
    database_thread.submit(lambda: connection.close()).result()


@pytest.fixture
def with_jobs(transactional_db):
    """For tests that call `perform_job`, whose database thread has a connection of its own."""
    yield
    database_thread.submit(connections.close_all).result()


@pytest.fixture
def browser(client, owner):
    """Signed in as the owner."""
    client.force_login(owner)
    return client


@pytest.fixture
def stored(owner):
    def store(rows, name="tasks"):
        file = io.BytesIO("\n".join(map(json.dumps, rows)).encode())
        return create_dataset(name=name, file=file, filename="tasks.jsonl", reuse=False, user=owner)

    return store


@pytest.fixture
def questions(owner):
    return make_dataset(owner)


@pytest.fixture
def routing(owner):
    return make_environment(owner)


@pytest.fixture
def played_run(owner):
    return make_run(owner)


@pytest.fixture
def receiver(settings):
    with receiving() as listening:
        settings.WEBHOOK_HOSTS = [listening.host]
        yield listening
