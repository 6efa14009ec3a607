"""Frees the rows and files of deleted records, a few at a time.

A record's mark is all the state that there is, and the record goes last. So whichever process comes next finishes
what one that died has left. The web server and every worker try, and they share the folders of runs.
"""

import logging
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import connection
from django.db.models import PROTECT, Model, QuerySet, TextField
from django.db.models.deletion import get_candidate_relations_to_delete
from django.db.models.functions import Cast
from django.utils import timezone

from rollouts.environment_files import archives_of
from webapp.accounts.models import Project
from webapp.automation.models import Delivery
from webapp.automation.webhooks.messages import occasions_of
from webapp.environments.models import Dataset, Environment, FileArchive, Revision
from webapp.housekeeping.graph import Family, children
from webapp.housekeeping.kinds import KINDS, title_of
from webapp.images.store import free_unused_images
from webapp.jobs.models import ACTIVE, Job, ShortJob, Status, job_models
from webapp.jobs.transactions import bounded_transaction
from webapp.runs.models import Checkpoint, Run
from webapp.trajectories.models import RunVocabulary, Vocabulary

logger = logging.getLogger(__name__)
ROWS_PER_BATCH = 500
PURGE_LOCK = 0xC0991CF
_purging = threading.Lock()


class Busy(Exception):
    """Another process is purging."""


def pending(model: Any) -> QuerySet[Any]:
    return model._base_manager.exclude(deleted_at=None)


def start() -> None:
    """On a thread, so that neither a request nor the sweeper waits for it."""

    def work() -> None:
        try:
            for folder in strays:
                with suppress(OSError):
                    remove(folder)
            if is_due:
                purge()
        except Exception:
            logger.exception("Deleted records could not be purged")
        finally:
            connection.close()
            _purging.release()

    is_due, strays = any(pending(model).exists() for model in KINDS.values()), list(_strays())
    if (is_due or strays) and _purging.acquire(blocking=False):
        threading.Thread(target=work, name="purge", daemon=True).start()


def purge() -> None:
    """Until nothing more can go. What must wait, or fails, is left for the next round and holds up no other."""
    with suppress(Busy):
        while sum(_tried(each) for model in KINDS.values() for each in pending(model).order_by("-pk")):
            pass


def _strays() -> Iterator[Path]:
    """Logs and cached interpreters whose record another machine has purged. A worker may keep these to itself.

    Never a run's folder: after an older database has been restored, that is all there is of a newer run.
    """
    lesser: list[Any] = [each for each in job_models() if issubclass(each, ShortJob) or each.logs_kept]
    parents = {model: model(pk=0).folder.parent for model in lesser} | {Project: _interpreters()}
    for model, parent in parents.items():
        if found := {
            int(each.name): each for each in parent.glob("*") if re.fullmatch("[0-9]{1,18}", each.name)
        }:
            known = set(model._base_manager.filter(pk__in=found).values_list("pk", flat=True))
            yield from (folder for pk, folder in found.items() if pk not in known)


def _interpreters() -> Path:
    return Path(settings.COPPICE_HOME, "interpreters")


def _tried(record: Any) -> bool:
    try:
        return _purged(record)
    except Busy:
        raise
    except Exception:
        logger.exception("The deleted %s could not be purged", title_of(record))
        return False


def _purged(record: Any) -> bool:
    if _must_wait(record, family := Family([record])):
        return False
    rows = type(record)._base_manager.filter(pk=record.pk)
    _remove_files(record)  # First, since a full disk may be why it was deleted.
    if isinstance(record, Environment):
        _free_archives(family.rows(Revision), record.project_id)
    if isinstance(record, Run):  # They quote its errors and its findings, and those quote its rollouts.
        _drain(Delivery.objects.filter(occasion__startswith=occasions_of(record.pk)))
    for each in children(rows):
        _drain(each)
    _free_unused(record)
    _remove_files(record)  # A process that was ending may have written since.
    with _batch():
        rows.delete()
    return True


def _must_wait(record: Any, family: Family) -> bool:
    if isinstance(record, Project):
        # A request that was under way when it was deleted may have added one.
        inside: list[Any] = [
            model._base_manager.filter(project=record) for model in (Run, Environment, Dataset)
        ]
        for rows in inside:
            rows.filter(deleted_at=None).update(deleted_at=timezone.now())
        return any(rows.exists() for rows in inside) or any(family.jobs(*ACTIVE))
    return any(family.jobs(*ACTIVE)) or any(rows.exists() for rows in _protecting(family))


def _protecting(family: Family) -> Iterator[QuerySet[Any]]:
    """Rows of other records. These were deleted too, and go first."""
    key: Any
    model: Any
    for model in (Checkpoint, Revision, Dataset):
        for key in get_candidate_relations_to_delete(model._meta):
            if key.on_delete is PROTECT:
                rows = key.related_model._base_manager.filter(**{f"{key.field.name}__in": family.rows(model)})
                yield rows.exclude(pk__in=family.rows(key.related_model))


def _drain(rows: QuerySet[Any]) -> None:
    """Children before their parents, so that no statement has more than a batch to delete."""
    model = rows.model
    ids = list(
        rows.order_by().values_list("pk", flat=True)
    )  # Once: each later look would pass all the dead rows.
    for start in range(0, len(ids), ROWS_PER_BATCH):
        batch = model._base_manager.filter(pk__in=ids[start : start + ROWS_PER_BATCH])
        for each in children(batch):
            _drain(each)
        if issubclass(model, Job):
            for job in batch:
                _remove_files(job)
        with _batch():
            batch.only("pk").delete()


@contextmanager
def _batch() -> Iterator[None]:
    """One at a time in the whole instance, however many workers there are."""
    with bounded_transaction(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL lock_timeout = '5s'")
        cursor.execute("SELECT pg_try_advisory_xact_lock(%s)", [PURGE_LOCK])
        if not cursor.fetchone()[0]:
            raise Busy
        yield


def _free_archives(revisions: QuerySet[Revision], project_id: int) -> None:
    """Each goes whole, since an upload of the same files would reuse what a crash had left of it."""
    users: list[Any] = [
        Revision.objects.filter(environment__project=project_id, environment__deleted_at=None)
    ]
    users += [
        model._base_manager.filter(status__in=ACTIVE) for model in job_models() if hasattr(model, "spec")
    ]
    specs = [rows.alias(text=Cast("spec", TextField())) for rows in users]
    for digest in {each for revision in revisions for each in archives_of(revision.spec).values()}:
        archive = FileArchive.objects.filter(project=project_id, digest=digest).only("pk")
        with _batch():  # Whoever is about to name it holds its row, so the lock comes before the look.
            if archive.select_for_update() and not any(
                rows.filter(text__contains=digest).exists() for rows in specs
            ):
                archive.delete()


def _free_unused(record: Model) -> None:
    """What several records share goes with the last of them."""
    if isinstance(record, Run | Environment | Dataset):
        free_unused_images(record.project_id)
    # A run that is starting stores its vocabulary a moment before it says that it uses it.
    if (
        not Run.objects.filter(status=Status.RUNNING)
        .exclude(pk__in=RunVocabulary.objects.values("run"))
        .exists()
    ):
        _drain(Vocabulary.objects.filter(uses=None))


def _remove_files(record: Model) -> None:
    if isinstance(record, Job):
        remove(record.folder)
    elif isinstance(record, Checkpoint) and record.path != record.run.folder:
        remove(record.path)
    elif isinstance(record, Project):
        remove(_interpreters() / str(record.pk))


def remove(folder: Path) -> None:
    """Links are never followed. It raises if anything is left, so that the record stays until its files have gone."""
    if folder.is_symlink():
        folder.unlink(missing_ok=True)
        return
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():  # Users' programs leave read-only folders.
        for each in (folder, *folder.rglob("*")):
            if each.is_dir() and not each.is_symlink():
                each.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
