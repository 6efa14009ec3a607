"""Stored groups, made ready to be scored again. Only jobs use this, since it renders users' templates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollouts import types
from rollouts.environment import EnvironmentSpec
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.base import Assignment
from rollouts.rewards.config import EnvironmentReward
from trainer.algorithm.advantages import aggregated
from trainer.config.sections import AdvantageConfig
from webapp.bench.rankings import Change, change_of
from webapp.environments.models import Dataset
from webapp.images.store import ProjectImages, images_of, with_images
from webapp.runs.models import RunEnvironment
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.records import load_groups


@dataclass(frozen=True)
class StoredGroup:
    id: int
    task: int
    step: int
    held_out: bool
    assignment: Assignment
    rollouts: list[types.Rollout]
    """Copies without their scores."""
    rollout_ids: list[int]
    before: list[types.Rollout]
    """As they are stored."""
    advantage: AdvantageConfig

    @property
    def rewards_before(self) -> list[float | None]:
        return [rollout.reward for rollout in self.before]

    def change(self) -> Change:
        """What became of the order that the run learns from, once `rollouts` are scored again."""
        return change_of(aggregated(self.before, self.advantage), aggregated(self.rollouts, self.advantage))


def whole_rows(dataset: Dataset, indices: Sequence[int]) -> dict[int, types.Row]:
    """As rewards see them: with None for the columns that only other rows have."""
    rows = dataset.tasks.filter(index__in=indices).values_list("index", "data")
    whole = {index: {**dict.fromkeys(dataset.columns), **row} for index, row in rows}
    return dict(with_images(whole, images_of(dataset.project_id))) if dataset.image_columns else whole


def load_stored(played: RunEnvironment, ids: Sequence[int], edited: EnvironmentSpec) -> list[StoredGroup]:
    """Tasks and prompts are those that the run played, whatever the environment has become since."""
    records, groups = Group.objects.select_related("evaluation").in_bulk(ids), load_groups(ids)
    attempts = {record.attempt for record in records.values()}
    specs = {each: EnvironmentSpec.model_validate(played.revision_in(each).spec) for each in attempts}
    rows = {
        held_out: whole_rows(dataset, [group.task for group in groups])
        for held_out, dataset in ((False, played.dataset), (True, played.held_out))
        if dataset
    }
    images = ProjectImages(played.run.project_id)
    advantage = AdvantageConfig.model_validate(played.run.config.get("advantage", {}))
    rollout_ids: dict[int, list[int]] = {id_: [] for id_ in ids}
    for group_id, id_ in Rollout.objects.filter(group__in=ids).order_by("index").values_list("group", "id"):
        rollout_ids[group_id].append(id_)

    def stored(group: types.Group) -> StoredGroup:
        record = records[group.id]
        spec = specs[record.attempt]
        own = next((each.label for each in spec.rewards if isinstance(each, EnvironmentReward)), "")
        row = edited.respelled(rows[record.evaluation is not None][group.task])
        return StoredGroup(
            id=group.id,
            task=group.task,
            step=record.evaluation.step if record.evaluation else record.step or 0,
            held_out=record.evaluation is not None,
            assignment=assignment_of(spec, row, record.version, played.run.total_steps, images=images),
            rollouts=[_unscored(rollout, own) for rollout in group.rollouts],
            rollout_ids=rollout_ids[group.id],
            before=group.rollouts,
            advantage=advantage,
        )

    return [stored(group) for group in groups]


def _unscored(rollout: types.Rollout, own: str) -> types.Rollout:
    """A rollout that failed in play has no scores and keeps its error. One that a reward failed on loses it."""
    return replace(
        rollout,
        scores={},
        reward=None,
        error=None if rollout.scores else rollout.error,
        own_score=rollout.scores.get(own, types.Score()),
    )
