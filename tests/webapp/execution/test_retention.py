import pytest
from django.db import transaction

from rollouts import CoppiceError
from tests.webapp.execution.driver import fates, is_locked
from trainer.store.manifest import OPTIMIZER_FILE
from webapp.bench.models import Fork
from webapp.execution.postgres import retention
from webapp.runs.exporting import export_checkpoint
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Export, Run
from webapp.runs.services import (
    launch_evaluation,
    launch_training,
    pin_checkpoint,
)
from webapp.serving.models import Endpoint


def test_retention_keeps_the_latest_the_best_and_those_that_are_pinned_or_in_use(drive, tiny_run):
    driver = drive(checkpoints={"keep": 2})
    uses = {
        1: lambda _: driver.evaluate(0.1),
        2: lambda _: driver.evaluate(0.9),
        3: lambda each: pin_checkpoint(each, pinned=True),
        4: lambda each: Fork.objects.create(run=tiny_run, checkpoint=each),
        5: lambda each: Export.objects.create(checkpoint=each, format="merged", status="succeeded"),
        6: lambda each: Endpoint.objects.create(checkpoint=each, status="running"),
        7: lambda each: Run.objects.filter(pk=tiny_run.pk).update(checkpoint=each),
        8: lambda each: pin_checkpoint(pin_checkpoint(each, pinned=True), pinned=False),
        9: lambda each: Endpoint.objects.create(checkpoint=each, status="stopped"),
    }
    for step in range(1, 12):
        uses.get(step, str)(driver.do("step save"))
    kept = list(driver.run.checkpoints.order_by("step"))
    assert [each.step for each in kept] == [2, 3, 4, 5, 6, 7, 10, 11]
    assert set(driver.run.checkpoints_folder.iterdir()) == {each.path for each in kept}
    assert {each.parent for each in driver.run.checkpoints_folder.glob(f"*/{OPTIMIZER_FILE}")} == {
        each.path for each in kept[-2:]
    }
    assert [each.size_bytes > 1000 for each in kept] == [False] * 6 + [True] * 2


def launch(run, how, **fields):
    return how(name="user", mix=[MixEntry(run.first.revision.environment)], user=run.created_by, **fields)


USES = {
    "export": lambda run, each: export_checkpoint(each, format="merged", user=run.created_by),
    "evaluation": lambda run, each: launch(run, launch_evaluation, config={}, checkpoint=each),
    "evaluation-by-folder": lambda run, each: launch(
        run, launch_evaluation, config={"model": f"{each.path}/"}
    ),
    "fork": lambda run, each: launch(run, launch_training, config={"model": str(each.path)}),
    "teacher": lambda run, each: launch(
        run, launch_training, config={"model": "m", "loss": {"name": "distill", "teacher": str(each.path)}}
    ),
}


@pytest.mark.parametrize("use", USES)
def test_retention_waits_for_whoever_begins_to_use_a_checkpoint_and_then_keeps_it(drive, tiny_run, use):
    driver = drive(checkpoints={"keep": 1})
    checkpoint = driver.do("step save")
    with transaction.atomic():
        USES[use](tiny_run, checkpoint)
        assert is_locked(driver.id)
    driver.do("step save step save")
    assert sorted(driver.run.checkpoints.values_list("step", flat=True)) == [1, 3]


@pytest.mark.parametrize("use", ["export", "evaluation"])
def test_a_checkpoint_that_retention_has_just_removed_is_refused(drive, tiny_run, use):
    driver = drive(checkpoints={"keep": 1})
    checkpoint = driver.do("step save")
    driver.do("step save")
    with pytest.raises(CoppiceError, match="just been removed"):
        USES[use](tiny_run, checkpoint)


def test_a_clean_up_that_fails_is_done_next_time(drive, monkeypatch):
    driver = drive(checkpoints={"keep": 1})
    with monkeypatch.context() as patch:
        patch.setattr(retention, "_expired", lambda _: 1 / 0)
        driver.do("step save step save crash")
    assert driver.run.checkpoints.count() == 2
    assert [driver.do("step save")] == list(driver.run.checkpoints.all())


def test_old_rollouts_are_deleted_and_their_pages_and_the_ledger_still_work(drive, client):
    driver = drive(keep_rollouts=2, max_staleness=0)
    driver.do("step evaluate step step step save")
    run = driver.run
    assert set(run.rollouts.values_list("group__step", flat=True)) == {None, 3, 4}
    assert fates(run) == {"trained": 16, "pending": 4, "evaluated": 1}
    client.force_login(run.created_by)
    group = run.groups.filter(step=1).first()
    pages = [f"/runs/{run.pk}/{path}" for path in ("", "rollouts/?step=1", "tasks/0/")]
    for path in (*pages, f"/groups/{group.pk}/", f"/api/v1/groups/{group.pk}/"):
        assert client.get(path).status_code == 200, path
