"""Frees the space of the checkpoints and rollouts that a run's settings do not keep."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.db import connection
from django.db.models import Q, TextField
from django.db.models.functions import Cast

from trainer.store.manifest import OPTIMIZER_FILE
from webapp.bench.models import Rescore
from webapp.images.store import free_unused_images
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.models import ACTIVE, Status
from webapp.runs.models import Checkpoint, Run, emit
from webapp.trajectories.models import Rollout, RolloutImage

logger = logging.getLogger(__name__)
FOLDER_NAME = re.compile(r"attempt-([0-9]+)-step-[0-9]+(\.partial)?")
ROLLOUTS_PER_DELETE = 500
RESUMABLE = 2
"""How many keep the optimizer's state: the latest, and one to fall back to."""


@contextmanager
def harmlessly() -> Iterator[None]:
    """A clean-up that fails must not fail the run. What it leaves is done after the next checkpoint."""
    try:
        yield
    except LeaseLost:
        raise
    except Exception:
        logger.exception("Old checkpoints or rollouts could not be removed.")
        connection.close()  # It may be broken.


def tidy_checkpoints(lease: Lease[Run]) -> None:
    """Call it while no checkpoint is being written. Rows go before their files, so no row ever lacks them."""
    with lease.writing() as run:
        if expired := _expired(run):
            run.checkpoints.filter(pk__in=expired).delete()
            emit(run.pk, ("checkpoints_removed", {"ids": expired}))
        kept = list(run.checkpoints.order_by("-step"))
        # A fork or a repair may still need what is left of a damaged one.
        damaged = list(Checkpoint._base_manager.filter(run=run, superseded=True))
    for checkpoint in kept[RESUMABLE:]:
        if (checkpoint.path / OPTIMIZER_FILE).exists():
            (checkpoint.path / OPTIMIZER_FILE).unlink(missing_ok=True)
            Checkpoint.objects.filter(pk=checkpoint.pk).update(size_bytes=size_of(checkpoint.path))
    for folder in set(run.checkpoints_folder.glob("*")) - {each.path for each in (*kept, *damaged)}:
        # If this process was frozen meanwhile, a later attempt's are none of its business.
        if (name := FOLDER_NAME.fullmatch(folder.name)) and int(name[1]) <= lease.attempt:
            shutil.rmtree(folder, ignore_errors=True)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _expired(run: Run) -> list[int]:
    keep = run.config["checkpoints"]["keep"]
    older = set(run.checkpoints.order_by("-step").values_list("pk", flat=True)[keep:]) if keep else set()
    if not older:
        return []
    reasons_to_keep = (
        Q(step__in=run.best_steps()),
        Q(pinned=True),
        ~Q(name="", tags=[], notes=""),
        Q(forks__isnull=False),
        Q(relative_path__in=_named_by_runs(run)),
        Q(evaluated_by__isnull=False),
        Q(exports__status__in=[*ACTIVE, Status.SUCCEEDED]),
        Q(endpoints__status__in=ACTIVE),
    )
    for reason in reasons_to_keep:
        older -= set(run.checkpoints.filter(reason).values_list("pk", flat=True))
    return sorted(older)


def _named_by_runs(run: Run) -> set[str]:
    """Its folders that any run has as its model or teacher, wherever the home is mounted."""
    within = f"/runs/{run.pk}/"
    naming = Run.objects.annotate(text=Cast("config", TextField())).filter(text__contains=within)
    names = (name for each in naming.only("config") for name in each.model_names if within in name)
    return {name.rpartition(within)[2].rstrip("/") for name in names}


def delete_some_old_rollouts(run_id: int, saved_step: int) -> bool:
    """Whether there were any. Groups stay for the ledger, and steps after `saved_step` for a rollback."""
    run = Run.objects.get(pk=run_id)
    keep = run.config["keep_rollouts"]
    if keep is None or Rescore.objects.filter(run=run, status__in=ACTIVE).exists():
        return False
    old = run.rollouts.filter(group__step__lte=min(saved_step, run.step - keep))
    ids = list(old.values_list("pk", flat=True)[:ROLLOUTS_PER_DELETE])
    images = set(RolloutImage.objects.filter(rollout__in=ids).values_list("image", flat=True))
    deleted, _ = Rollout.objects.filter(pk__in=ids).only("pk").delete()
    if images:
        free_unused_images(run.project_id, images)
    return bool(deleted)
