"""A search's matches as a file, in constant memory however many they are."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

from django.db.models import Prefetch
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header

from webapp.api.downloads import one_by_one
from webapp.fields import storable
from webapp.images.inlining import inlined
from webapp.images.models import StoredImage
from webapp.trajectories import serializers
from webapp.trajectories.groups import FIRST_CALLS
from webapp.trajectories.models import RolloutImage
from webapp.trajectories.reading import opening_images, opening_question
from webapp.trajectories.search.query import Found, Search
from webapp.trajectories.serializers import ROLLOUTS

CONTENT_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv; charset=utf-8"}
FOUND_AT_ONCE, LOADED_AT_ONCE = 2000, 100
COLUMNS = [*serializers.RolloutSerializer.Meta.fields, "prompt", "completion", "error", "scores"]


def export_response(
    search: Search, name: str, file_format: str, *, calls: bool, images: bool
) -> StreamingHttpResponse:
    first = search.find(FOUND_AT_ONCE)  # Now, while a refusal can still be a 400.
    chunks = _csv(search, first) if file_format == "csv" else _jsonl(search, first, calls, images)
    headers = {"Content-Disposition": content_disposition_header(True, f"{name}.{file_format}")}
    return StreamingHttpResponse(one_by_one(chunks), content_type=CONTENT_TYPES[file_format], headers=headers)


def _batches(search: Search, found: Found) -> Iterator[list[int]]:
    while True:
        # An empty batch too: it is where an export notices that its reader has left.
        for start in range(0, len(found.ids) or 1, LOADED_AT_ONCE):
            yield found.ids[start : start + LOADED_AT_ONCE]
        if found.next is None:
            return
        found = search.find(FOUND_AT_ONCE, found.next)


def _jsonl(search: Search, first: Found, calls: bool, images: bool) -> Iterator[str]:
    serializer = serializers.RolloutDetailSerializer() if calls else serializers.RolloutTextSerializer()
    rollouts = (ROLLOUTS.prefetch_related("calls") if calls else ROLLOUTS).order_by("id")
    for ids in _batches(search, first):
        records = map(serializer.to_representation, rollouts.filter(pk__in=ids))
        if images and RolloutImage.objects.filter(rollout__in=ids).exists():
            for record in records:  # One at a time, since each may be megabytes.
                own = StoredImage.objects.filter(rolloutimages__rollout=record["id"])
                yield f"{json.dumps(inlined(record, own))}\n"
        else:
            yield "".join(f"{json.dumps(record)}\n" for record in records)


def _csv(search: Search, first: Found) -> Iterator[str]:
    serializer = serializers.RolloutTextSerializer()
    rollouts = ROLLOUTS.prefetch_related(Prefetch("calls", FIRST_CALLS)).order_by("id")
    yield "\ufeff" + _lines([COLUMNS])  # Without the mark, Excel does not read it as UTF-8.
    for ids in _batches(search, first):
        rows = []
        for rollout in rollouts.filter(pk__in=ids):
            record = serializer.to_representation(rollout)
            calls = list(rollout.calls.all())
            images = [f"[image {sha256}]" for sha256 in opening_images(calls)]
            record["prompt"] = "\n".join([*images, opening_question(calls, rollout.messages)])
            record["scores"] = {name: score["value"] for name, score in rollout.scores.items()}
            rows.append([cell(record[column]) for column in COLUMNS])
        yield _lines(rows)


def cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(tuple("=+-@"))
    return "'" * is_formula + storable(value)


def _lines(rows: list[list[Any]]) -> str:
    # Quoted, so that a semicolon in a text begins no cell where that is the spreadsheet's separator.
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()
