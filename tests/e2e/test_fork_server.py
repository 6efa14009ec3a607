"""Jobs are forked from a process that has done their imports."""

import os

import pytest

from tests.support.instance import Instance
from tests.support.waiting import is_alive, wait_until

SERVER = "webapp.execution.fork_server"


def training(instance, model):
    run = instance.launch(instance.create_environment(), model, steps=100_000, eval={"every": None})
    instance.wait_for(run, step=1)
    [job] = instance.job_processes(run)
    return run, job


@pytest.mark.full
def test_a_new_package_replaces_the_fork_server_and_its_jobs_go_on(tmp_path, tiny_model):
    packages = tmp_path / "packages"
    packages.mkdir()
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    with Instance(
        tmp_path / "home", COPPICE_SLOTS="2", COPPICE_LEASE_SECONDS="240", PYTHONPATH=path
    ) as instance:
        run, job = training(instance, tiny_model)
        old = job.parent()
        assert SERVER in old.cmdline() and os.getsid(job.pid) == job.pid
        assert job.environ() == old.environ()  # By which orphans are found.

        (packages / "new-1.0.dist-info").mkdir()
        _, later = training(instance, tiny_model)
        assert later.parent() != old and is_alive(old)
        instance.post(f"runs/{run}/stop/")
        assert instance.wait_for(run, "stopped")["attempt"] == 1
        wait_until(lambda: not is_alive(old), 30, "the old fork server is still there")
