"""Runs that depend on each other, with real files, in a home of their own."""

import re

import pytest
from django.apps import apps
from django.conf import settings as django_settings

from tests.support.records import add_evaluation, add_group
from trainer.store.manifest import OPTIMIZER_FILE
from webapp.bench.models import Rescore, RescoredGroup
from webapp.jobs.models import ACTIVE, job_models
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Export, Run, Step
from webapp.runs.services import launch_training


@pytest.fixture(autouse=True)
def _home(settings, tmp_path):
    settings.COPPICE_HOME = tmp_path / "home"
    settings.COPPICE_HOME.mkdir()
    settings.REQUESTS_PER_MINUTE = 0


def put(path, size=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))


def add_checkpoint(run, step):
    path = f"checkpoints/attempt-1-step-{step}"
    checkpoint = Checkpoint.objects.create(run=run, attempt=1, step=step, relative_path=path, size_bytes=300)
    put(checkpoint.path / "weights", 100)
    put(checkpoint.path / OPTIMIZER_FILE, 200)
    return checkpoint


def finished_run(environment, name="run", **config):
    """It has two checkpoints, an export of the last, a rescore, and rollouts."""
    config = {"model": "tiny", "steps": 2, **config}
    run = launch_training(name=name, mix=[MixEntry(environment)], config=config, user=environment.created_by)
    Run.objects.filter(pk=run.pk).update(status="succeeded", step=2, attempt=1)
    for step in (1, 2):
        Step.objects.create(run=run, attempt=1, step=step, metrics={"reward_mean": step / 4})
        checkpoint = add_checkpoint(run, step)
    add_group(run, status="trained", step=2)
    add_evaluation(run)
    export = Export.objects.create(checkpoint=checkpoint, format="merged", status="succeeded", size_bytes=50)
    played = {"run": run, "played": run.first, "revision": run.first.revision}
    rescore = Rescore.objects.create(**played, first_step=0, last_step=2, status="succeeded")
    sums = {"sum_before": 1, "scored_before": 1, "sum_after": 0, "scored_after": 1, "failures": 0}
    RescoredGroup.objects.create(
        rescore=rescore, group=run.groups.first(), step=2, held_out=False, change="same", rollouts=[], **sums
    )
    for path in (export.archive, rescore.folder / "attempt-1.log", run.folder / "attempt-1.log"):
        put(path, 50)
    return Run.objects.get(pk=run.pk)


def last_path(run):
    return str(run.checkpoints.latest("step").path)


def end_jobs():
    for model in job_models():
        model.objects.filter(status__in=ACTIVE).update(status="stopped")


def holdings():
    """Each table's number of rows, and every file but the instance's keys. The audit log is meant to grow."""
    ours = [each for each in apps.get_models() if each.__module__.startswith("webapp.")]
    counts = {each._meta.label: each._base_manager.count() for each in ours if each.__name__ != "AuditEntry"}
    files = (each for each in django_settings.COPPICE_HOME.rglob("*") if each.is_file())
    return counts, sorted(each for each in files if each.parent != django_settings.COPPICE_HOME / "secrets")


def crawl(browser, paths):
    """Each page answers, and so does each record that it links to."""
    linked = set()
    for path in paths:
        page = browser.get(path)
        assert page.status_code == 200, path
        linked |= set(re.findall(r'href="(/(?:runs|datasets|environments|sweeps)/\d+/)[?#"]', page.text))
    for path in linked - set(paths):
        assert browser.get(path).status_code == 200, path
