import io
import os

import pytest
from django.db import connection

from tests.webapp.execution.driver import Driver
from webapp.accounts.services import instance_owner
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.jobs.database_thread import database_thread
from webapp.runs.mixing import MixEntry
from webapp.runs.services import launch_training


@pytest.fixture
def run(transactional_db, tiny_model):
    """A queued run of two groups a step."""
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
def drive(run, settings, tmp_path):
    settings.COPPICE_HOME = tmp_path
    yield lambda **config: Driver(run, **config)
    database_thread.submit(lambda: connection.close()).result()
