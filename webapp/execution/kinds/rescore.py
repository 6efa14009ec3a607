"""What a rescore's subprocess does. It holds a few groups at a time, and a later attempt goes on from there."""

import asyncio
from collections.abc import Mapping

from django.db.models import Max

from rollouts.environment import EnvironmentSpec
from rollouts.redaction import Redactor
from rollouts.rewards.scorer import open_scorer
from webapp.bench.models import Rescore, RescoredGroup
from webapp.bench.stored import StoredGroup, load_stored
from webapp.execution.secrets import Secrets
from webapp.execution.sources import runnable_spec
from webapp.jobs.database_thread import in_database_thread
from webapp.jobs.lease import Lease

GROUPS_AT_ONCE = 32


def perform(lease: Lease[Rescore], secrets: Secrets) -> bool:
    rescore = Rescore.objects.select_related("revision", "played").get(pk=lease.job_id)
    last = rescore.groups.aggregate(last=Max("group_id"))["last"] or 0
    spec = runnable_spec(rescore.revision.spec, rescore.revision.environment.project_id, secrets[0], lease)
    lease.update(phase="Scoring")
    asyncio.run(_rescore(rescore, spec, last, lease, secrets[0]))
    return True


async def _rescore(
    rescore: Rescore, spec: EnvironmentSpec, last: int, lease: Lease[Rescore], secrets: Mapping[str, str]
) -> None:
    redact = Redactor(secrets)
    async with open_scorer(spec.rewards, secrets) as scorer:
        while groups := await _groups_after(rescore, last):
            async with asyncio.TaskGroup() as scoring:
                for group in groups:
                    scoring.create_task(scorer.score(group.assignment, group.rollouts))
            await _save(lease, [_result(rescore, group, redact) for group in groups])
            last = groups[-1].id


@in_database_thread
def _groups_after(rescore: Rescore, last: int) -> list[StoredGroup]:
    ids = rescore.stored_groups().filter(pk__gt=last).order_by("id").values_list("id", flat=True)
    return load_stored(
        rescore.played, list(ids[:GROUPS_AT_ONCE]), EnvironmentSpec.model_validate(rescore.revision.spec)
    )


@in_database_thread
def _save(lease: Lease[Rescore], results: list[RescoredGroup]) -> None:
    with lease.writing() as rescore:
        RescoredGroup.objects.bulk_create(results)
        done = rescore.groups_done + len(results)
        # A running run may have added an evaluation of the last step since the groups were counted.
        rescore.change(groups_done=done, groups_total=max(done, rescore.groups_total))


def _result(rescore: Rescore, group: StoredGroup, redact: Redactor) -> RescoredGroup:
    before, after = group.rewards_before, [rollout.reward for rollout in group.rollouts]
    old, new = ([reward for reward in rewards if reward is not None] for rewards in (before, after))
    errors = [rollout.error for rollout in group.rollouts if rollout.error and rollout.scores]
    return RescoredGroup(
        rescore=rescore,
        group_id=group.id,
        step=group.step,
        held_out=group.held_out,
        change=group.change(),
        rollouts=[
            {"id": id_, "before": was, "after": now}
            for id_, was, now in zip(group.rollout_ids, before, after, strict=True)
        ],
        sum_before=sum(old),
        scored_before=len(old),
        sum_after=sum(new),
        scored_after=len(new),
        error=redact(errors[0]) if errors else "",
        failures=len(errors),
    )
