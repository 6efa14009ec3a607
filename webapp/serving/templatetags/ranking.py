from collections.abc import Sequence

from django import template

from trainer.config.changes import Effect
from webapp.runs.models import Checkpoint, Evaluation

register = template.Library()
Scored = tuple[Checkpoint, Evaluation | None]


@register.filter
def best_first(checkpoints: Sequence[Scored]) -> list[Scored]:
    """By held-out reward, and then the newest first. Those that an earlier reward scored follow, and then the rest."""
    since = checkpoints[0][0].run.unchanged_since(Effect.SCORING) if checkpoints else 0

    def rank(entry: Scored) -> tuple[bool, bool, float, int]:
        checkpoint, reward = entry[0], entry[1].reward_mean if entry[1] else None
        is_current = bool(entry[1] and entry[1].attempt >= since)
        return reward is not None, reward is not None and is_current, reward or 0.0, checkpoint.step

    return sorted(checkpoints, key=rank, reverse=True)
