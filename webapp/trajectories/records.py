"""Between the rollouts that training handles and their rows."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import cast

from django.db.models import F, Prefetch

from rollouts import types
from webapp.trajectories.models import Call, Group, Rollout, Transcript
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
    """Stores the rollouts and calls of each group under the id of its row."""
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
    return rows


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
    return Call(
        rollout=rollout,
        index=index,
        new_prompt_ids=call.prompt_ids[inherited:],
        top_ids=list(chain.from_iterable(call.top_ids)),
        top_logprobs=list(chain.from_iterable(call.top_logprobs)),
        **{name: getattr(call, name) for name in SAME_IN_CALL},
    )


def load_groups(ids: Sequence[int]) -> list[types.Group]:
    rollouts = Prefetch("rollouts", Rollout.objects.order_by("index").prefetch_related("calls"))
    rows = Group.objects.annotate(position=F("environment__position")).prefetch_related(rollouts).in_bulk(ids)
    return [
        types.Group(
            cast(int, row.task), [_rollout(each) for each in row.rollouts.all()], row.pk, row.position
        )
        for row in (rows[id_] for id_ in ids)
    ]


def _rollout(row: Rollout) -> types.Rollout:
    return types.Rollout(
        calls=calls_of(row),
        scores={name: types.Score(**score) for name, score in row.scores.items()},
        error=row.error or None,
        **{name: getattr(row, name) for name in SAME_IN_ROLLOUT},
    )
