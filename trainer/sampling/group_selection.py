"""The learner's side of the queue: which groups a step consumes."""

from collections.abc import Sequence

from rollouts.types import Group
from trainer.algorithm.advantages import is_flat
from trainer.config import RunConfig
from trainer.sampling.collection import Collection
from trainer.store.base import Pending, Store


def choose(pending: Sequence[Pending], version: int, count: int, max_staleness: int) -> list[int] | None:
    """The oldest finished groups, or None if taking them now would leave another to grow too old."""
    chosen = [group.id for group in pending if group.finished][:count]
    taken = set(chosen)
    left = (group for group in pending if group.id not in taken)
    in_time = all(
        version + 1 + place // count <= group.version + max_staleness for place, group in enumerate(left)
    )
    return chosen if len(chosen) == count and in_time else None


async def take_groups(
    store: Store, collection: Collection, config: RunConfig, version: int
) -> tuple[list[Group], list[Group]]:
    """A step's groups, and the flat ones that were replaced. The rollouts' deadline bounds the wait."""
    refills = config.max_refills * config.groups_per_step if config.flat_groups == "refill" else 0
    loaded: dict[int, Group] = {}
    replaced: list[Group] = []
    while True:
        ids = await _chosen(store, collection, config, version)
        loaded |= {group.id: group for group in await store.load([id_ for id_ in ids if id_ not in loaded])}
        groups = [loaded[id_] for id_ in ids]
        flat = [group for group in groups if is_flat(group.rollouts, config.advantage)]
        if not (flat := flat[: refills - len(replaced)]):
            return groups, replaced
        for rollout in (rollout for group in flat for rollout in group.rollouts):
            rollout.advantage = None if rollout.reward is None else 0.0
            for call in rollout.calls:
                call.trained = False
        replaced += flat
        await store.replace([group.id for group in flat])
        collection.refill()


async def _chosen(store: Store, collection: Collection, config: RunConfig, version: int) -> list[int]:
    wake_ups = aiter(collection.delivered)
    while True:
        await anext(wake_ups)
        if ids := choose(await store.pending(), version, config.groups_per_step, config.max_staleness):
            return ids
