"""The glimpse of a step that viewers get live."""

from typing import Any

from trainer.store.base import StepRecord
from webapp.fields import storable
from webapp.trajectories.reading import opening_images, opening_question

MAX_ROLLOUTS = 8
MAX_IMAGES = 4
MAX_CHARACTERS = 400


def sample_of(record: StepRecord, rollout_ids: dict[tuple[int, int], int]) -> dict[str, Any]:
    """One group, best rollout first: one that the model could learn from, where there is one."""
    group = min(record.groups, key=lambda group: group.id in record.flat)
    ranked = sorted(
        enumerate(group.rollouts), key=lambda entry: (entry[1].reward is None, -(entry[1].reward or 0))
    )
    if len(ranked) > MAX_ROLLOUTS:
        ranked = ranked[: MAX_ROLLOUTS // 2] + ranked[-MAX_ROLLOUTS // 2 :]
    best = ranked[0][1]
    images = opening_images(best.calls)[:MAX_IMAGES]
    return ({"images": images} if images else {}) | {
        "step": record.step,
        "group": group.id,
        "environment": group.environment,
        "task": group.task,
        "prompt": _shortened(opening_question(best.calls, best.messages)),
        "rollouts": [
            {
                "id": rollout_ids[group.id, index],
                "completion": _shortened(rollout.completion),
                "reward": rollout.reward,
                "advantage": rollout.advantage,
                "stop_reason": rollout.stop_reason,
                "error": _shortened(rollout.error or ""),
            }
            for index, rollout in ranked
        ],
    }


def _shortened(text: str) -> str:
    return storable(text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…")
