"""Between the rollouts that training handles and their rows."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import cast

from django.db import transaction
from django.db.models import F, Prefetch

from rollouts import types
from rollouts.image_tokens import image_spans, to_stored
from rollouts.images.references import carrying, hashes_in, images_in
from webapp.images.models import StoredImage
from webapp.images.store import hold_images, read_images
from webapp.runs.models import Run
from webapp.trajectories.models import Call, Group, Rollout, RolloutImage, Transcript
from webapp.trajectories.stored_calls import SAME_IN_CALL, calls_of
from webapp.trajectories.transcripts import Written, written_by

ROWS_PER_INSERT = 500
SAME_IN_ROLLOUT = (
    "reward",
    "advantage",
    "stop_reason",
    "completion",
    "messages",
    "info",
    "seconds",
    "retries",
    "crashes",
)
"""The fields that a rollout and its row hold alike."""


def save_rollouts(groups: Sequence[tuple[int, types.Group]]) -> list[Rollout]:
    """Stores the rollouts and calls of each group of one run under the id of its row."""
    played = [(id_, index, each) for id_, group in groups for index, each in enumerate(group.rollouts)]
    runs = dict(Group.objects.filter(pk__in=[id_ for id_, _ in groups]).values_list("id", "run_id"))
    written = [written_by(rollout) for *_, rollout in played]
    rows = Rollout.objects.bulk_create(
        (_rollout_row(runs[entry[0]], *entry, each) for entry, each in zip(played, written, strict=True)),
        ROWS_PER_INSERT,
    )
    transcripts = (
        Transcript(rollout=row, run_id=row.run_id, text=each.text)
        for row, each in zip(rows, written, strict=True)
    )
    Transcript.objects.bulk_create(transcripts, ROWS_PER_INSERT)
    calls = (
        _call_row(row, index, rollout.calls)
        for row, (*_, rollout) in zip(rows, played, strict=True)
        for index in range(len(rollout.calls))
    )
    Call.objects.bulk_create(calls, ROWS_PER_INSERT)
    _save_images(rows, [rollout for *_, rollout in played])
    return rows


def _save_images(rows: list[Rollout], rollouts: list[types.Rollout]) -> None:
    """Those that each was shown, and any other that its messages, info or scores name."""
    named = [
        [
            each.messages,
            each.info,
            [call.messages for call in each.calls],
            [one.notes for one in each.scores.values()],
        ]
        for each in rollouts
    ]
    shown = [
        {sha256: image for call in each.calls for sha256, image in call.images.items()} for each in rollouts
    ]
    used = [dict.fromkeys([*images, *hashes_in(value)]) for value, images in zip(named, shown, strict=True)]
    if not any(used):
        return
    project_id = Run._base_manager.values_list("project", flat=True).get(pk=rows[0].run_id)
    with transaction.atomic(savepoint=False):
        given = chain(images_in(named), *(images.values() for images in shown))
        held = hold_images(project_id, set().union(*used), given)
        uses = (
            RolloutImage(rollout=row, image_id=held[sha256])
            for row, hashes in zip(rows, used, strict=True)
            for sha256 in hashes
            if sha256 in held
        )
        RolloutImage.objects.bulk_create(uses, ROWS_PER_INSERT)


def _rollout_row(run_id: int, group_id: int, index: int, rollout: types.Rollout, written: Written) -> Rollout:
    return Rollout(
        run_id=run_id,
        group_id=group_id,
        index=index,
        scores={name: asdict(score) for name, score in rollout.scores.items()},
        error=rollout.error or "",
        tools=written.tools,
        output_tokens=rollout.output_tokens,
        **{name: getattr(rollout, name) for name in SAME_IN_ROLLOUT},
    )


def _call_row(rollout: Rollout, index: int, calls: list[types.Call]) -> Call:
    call = calls[index]
    inherited = 0 if call.parent is None else len(calls[call.parent].ids)
    ids, spans = to_stored(call.prompt_ids[inherited:])
    return Call(
        rollout=rollout,
        index=index,
        new_prompt_ids=ids,
        image_spans=spans or None,
        top_ids=list(chain.from_iterable(call.top_ids)),
        top_logprobs=list(chain.from_iterable(call.top_logprobs)),
        **{name: getattr(call, name) for name in SAME_IN_CALL},
    )


def load_groups(ids: Sequence[int]) -> list[types.Group]:
    rollouts = Prefetch("rollouts", Rollout.objects.order_by("index").prefetch_related("calls"))
    rows = Group.objects.annotate(position=F("environment__position")).prefetch_related(rollouts).in_bulk(ids)
    groups = [
        types.Group(
            cast(int, row.task), [_rollout(each) for each in row.rollouts.all()], row.pk, row.position
        )
        for row in (rows[id_] for id_ in ids)
    ]
    if hashes := set(
        RolloutImage.objects.filter(rollout__group__in=ids).values_list("image__sha256", flat=True)
    ):
        images = read_images(StoredImage.objects.filter(project__runs=rows[ids[0]].run_id), hashes)
        for rollout in (each for group in groups for each in group.rollouts):
            rollout.messages, rollout.info = carrying([rollout.messages, rollout.info], images)
            for call in rollout.calls:
                call.messages = carrying(call.messages, images)
                call.images = {span.sha256: images[span.sha256] for span in image_spans(call.prompt_ids)}
    return groups


def _rollout(row: Rollout) -> types.Rollout:
    return types.Rollout(
        calls=calls_of(row),
        scores={name: types.Score(**score) for name, score in row.scores.items()},
        error=row.error or None,
        **{name: getattr(row, name) for name in SAME_IN_ROLLOUT},
    )
