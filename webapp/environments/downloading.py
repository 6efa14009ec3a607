"""A dataset as a file, in constant memory."""

import json
from collections.abc import Iterator

from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from webapp.api.downloads import one_by_one
from webapp.environments.models import Dataset
from webapp.images.inlining import inlined
from webapp.images.store import images_of

ROWS_AT_ONCE = 500


def dataset_download(dataset: Dataset) -> StreamingHttpResponse:
    disposition = content_disposition_header(True, f"{slugify(dataset.name) or 'dataset'}.jsonl")
    headers = {"Content-Disposition": disposition}
    return StreamingHttpResponse(
        one_by_one(_lines(dataset)), content_type="application/x-ndjson", headers=headers
    )


def _lines(dataset: Dataset) -> Iterator[str]:
    for start in range(0, dataset.row_count, ROWS_AT_ONCE):
        wanted = range(start, min(start + ROWS_AT_ONCE, dataset.row_count))
        tasks = dataset.tasks.filter(index__range=(wanted[0], wanted[-1])).order_by("index")
        if len(rows := list(tasks.values_list("data", flat=True))) < len(wanted):
            # Which breaks the connection, so that nobody takes a part for the whole.
            raise Dataset.DoesNotExist(f"Dataset {dataset.pk} was deleted while it was being downloaded.")
        if dataset.image_columns:
            yield from (f"{json.dumps(inlined(row, images_of(dataset.project_id)))}\n" for row in rows)
        else:
            yield "".join(f"{json.dumps(row)}\n" for row in rows)
