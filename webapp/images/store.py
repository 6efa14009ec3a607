"""Stores, reads and frees a project's images. They are in Postgres, so that a worker needs no shared folder."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from django.db import connection, transaction
from django.db.models import Exists, OuterRef, QuerySet

from rollouts.images.image import Image
from rollouts.images.references import carrying, hashes_in
from webapp.images.models import StoredImage
from webapp.jobs.database_thread import patiently

BYTES_PER_INSERT = 8 * 2**20
FREED_AT_ONCE = 200
_SAME = ("sha256", "media_type", "width", "height", "data")
"""The fields that an image and its row hold alike."""


def hold_images(project_id: int, hashes: Collection[str], images: Iterable[Image] = ()) -> dict[str, int]:
    """Ids by hash, of those that the project has once `images` are stored.

    None of them can be freed until the caller's transaction ends, so it must add its `ImageUse`s within that one.
    """
    given = {image.sha256: image for image in images}
    held = _locked(project_id, {*hashes, *given})
    # It goes round again if another transaction stored one first, which was then freed.
    while missing := sorted(given.keys() - held.keys()):  # In one order, so that two writers cannot deadlock.
        for batch in _batches(given[each] for each in missing):
            StoredImage.objects.bulk_create([_row(project_id, each) for each in batch], ignore_conflicts=True)
        held |= _locked(project_id, missing)
    return held


def _locked(project_id: int, hashes: Collection[str]) -> dict[str, int]:
    if not hashes:
        return {}
    with connection.cursor() as cursor:  # Django has no shared lock.
        cursor.execute(
            f"SELECT sha256, id FROM {StoredImage._meta.db_table} "
            "WHERE project_id = %s AND sha256 = ANY(%s) FOR KEY SHARE",
            [project_id, list(hashes)],
        )
        return dict(cursor.fetchall())


def _batches(images: Iterable[Image]) -> Iterator[list[Image]]:
    batch: list[Image] = []
    size = 0
    for image in images:
        batch.append(image)
        if (size := size + len(image.data)) >= BYTES_PER_INSERT:
            yield batch
            batch, size = [], 0
    yield batch


def _row(project_id: int, image: Image) -> StoredImage:
    return StoredImage(
        project_id=project_id, size=len(image.data), **{name: getattr(image, name) for name in _SAME}
    )


def read_images(stored: QuerySet[StoredImage], hashes: Collection[str]) -> dict[str, Image]:
    rows = stored.filter(sha256__in=list(hashes)).values(*_SAME) if hashes else []
    return {row["sha256"]: Image(**{**row, "data": bytes(row["data"])}) for row in rows}


def images_of(project_id: int) -> QuerySet[StoredImage]:
    return StoredImage.objects.filter(project=project_id)


def with_images(value: Any, stored: QuerySet[StoredImage]) -> Any:
    """With each reference carrying its image, if that is among `stored`."""
    return carrying(value, found) if (found := read_images(stored, hashes_in(value))) else value


@dataclass(frozen=True)
class ProjectImages:
    """The `ImageSource` of a job."""

    project_id: int

    async def images(self, hashes: Collection[str]) -> Mapping[str, Image]:
        return await patiently(read_images)(images_of(self.project_id), hashes)


def free_unused_images(project_id: int, among: Collection[int] | None = None) -> int:
    """Deletes those that nothing uses, a few in each transaction, and says how many. It waits for no writer."""
    unused = images_of(project_id) if among is None else images_of(project_id).filter(pk__in=among)
    relation: Any
    for relation in StoredImage._meta.related_objects:
        unused = unused.filter(~Exists(relation.related_model.objects.filter(image=OuterRef("pk"))))
    freed = after = 0
    while True:
        with transaction.atomic():
            ahead = unused.filter(pk__gt=after).order_by("pk").select_for_update(skip_locked=True)
            if not (ids := list(ahead.values_list("pk", flat=True)[:FREED_AT_ONCE])):
                return freed
            # Asked again, since a use may have been committed between that query's snapshot and its locks.
            freed += unused.filter(pk__in=ids).only("pk").delete()[0]
            after = ids[-1]
