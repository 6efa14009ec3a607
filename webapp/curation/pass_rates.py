"""How often each task passed, in a run's training or in one of its evaluations."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from django.db.models import Count, Max, Min, Q, QuerySet

from rollouts.errors import InvalidInput
from trainer.config.changes import Effect
from webapp.environments.models import Dataset
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.models import Rollout
from webapp.trajectories.search.limits import limited

BINS = 10
SORTED_BY = ("pass_rate", "task", "scored", "unscored", "reward_min", "reward_max")
ORDERS = [f"{sign}{name}" for name in SORTED_BY for sign in ("", "-")]


class TaskRate(NamedTuple):
    task: int
    scored: int
    unscored: int
    passed: int
    reward_min: float | None
    reward_max: float | None

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.scored if self.scored else None


class Bar(NamedTuple):
    """Tasks whose rate is above `low` and at most `high`. The first and last hold exactly 0 and exactly 1."""

    low: float
    high: float
    tasks: int


@dataclass(frozen=True)
class PassRates:
    played: RunEnvironment
    dataset: Dataset
    eval_step: int | None
    """None if they are of training."""
    pass_threshold: float
    tasks: list[TaskRate]
    """Those with a stored rollout, by index."""

    @property
    def split(self) -> str:
        return "training" if self.eval_step is None else "evaluation"

    @property
    def is_held_out(self) -> bool:
        return self.dataset.pk != self.played.dataset_id

    def histogram(self) -> list[Bar]:
        # In whole numbers, so that 3 of 10 is not rounded into the next bar.
        places = Counter(
            BINS + 1 if each.passed == each.scored else -(-each.passed * BINS // each.scored)
            for each in self.tasks
            if each.scored
        )
        between = (Bar((place - 1) / BINS, place / BINS, places[place]) for place in range(1, BINS + 1))
        return [Bar(0, 0, places[0]), *between, Bar(1, 1, places[BINS + 1])]

    def counts(self) -> dict[str, int]:
        never, *between, always = (bar.tasks for bar in self.histogram())
        tried = {"never": never, "sometimes": sum(between), "always": always}
        return {**tried, "untried": self.dataset.row_count - sum(tried.values())}

    def ordered(self, order: str) -> list[TaskRate]:
        """By one of `ORDERS`. Tasks without a value come last either way."""
        name = order.removeprefix("-")
        known = [each for each in self.tasks if getattr(each, name) is not None]
        known.sort(key=lambda each: getattr(each, name), reverse=order != name)
        return known + [each for each in self.tasks if getattr(each, name) is None]


def pass_rates_of(
    run: Run,
    *,
    position: int = 0,
    split: str | None = None,
    eval_step: int | None = None,
    step_min: int | None = None,
    step_max: int | None = None,
    pass_threshold: float | None = None,
) -> PassRates:
    """Of training, unless the run samples only to evaluate. An evaluation is the latest, unless one is named."""
    played = run.environments.select_related("dataset", "eval_dataset").filter(position=position).first()
    if played is None:
        raise InvalidInput({"position": f"The run's environments are 0 to {run.environments.count() - 1}."})
    if split == "training" and eval_step is not None:
        raise InvalidInput({"eval_step": "It needs split: evaluation."})
    if split == "training" and not samples_to_train(run):
        raise InvalidInput({"split": "This run samples only to evaluate."})
    rollouts = Rollout.objects.filter(run=run, group__environment=played)
    if split == "evaluation" or eval_step is not None or not samples_to_train(run):
        if step_min is not None or step_max is not None:
            raise InvalidInput(
                {"step_min": "Steps narrow only training. Name an evaluation by its eval_step."}
            )
        evaluations = run.evaluations if eval_step is None else run.evaluations.filter(step=eval_step)
        if not (evaluation := evaluations.order_by("step").last()):
            raise InvalidInput({"eval_step": "The run has no such evaluation yet."})
        dataset, eval_step = played.held_out, evaluation.step
        rollouts = rollouts.filter(group__evaluation=evaluation)
    else:
        # A group has a step once it is consumed, and loses it if the run goes back to a checkpoint.
        first = first_step_of_reward(run, step_max) if step_min is None else step_min
        steps = first, run.step if step_max is None else step_max
        dataset, rollouts = played.dataset, rollouts.filter(group__step__range=steps)
    if dataset is None:
        raise InvalidInput({"split": f"The run has no such tasks of '{played.name}'."})
    threshold = pass_threshold_of(run) if pass_threshold is None else pass_threshold
    return PassRates(played, dataset, eval_step, threshold, _by_task(rollouts, threshold))


def _by_task(rollouts: QuerySet[Rollout], threshold: float) -> list[TaskRate]:
    found = rollouts.values_list("group__task").annotate(
        scored=Count("reward"),
        unscored=Count("id", filter=Q(reward=None)),
        passed=Count("id", filter=Q(reward__gte=threshold)),
        lowest=Min("reward"),
        highest=Max("reward"),
    )
    with limited():
        return [TaskRate(*row) for row in found.order_by("group__task")]


def first_step_of_reward(run: Run, step: int | None = None) -> int:
    """Since when it has had the reward of that step, or of its latest. Rates by two rewards are not to be mixed."""
    changes = run.changes.filter(effect=Effect.SCORING, step__lt=run.step if step is None else step)
    return int(changes.aggregate(step=Max("step", default=0))["step"]) + 1


def samples_to_train(run: Run) -> bool:
    return run.kind == Run.Kind.TRAINING and not run.is_supervised


def pass_threshold_of(run: Run) -> float:
    return float(run.config["eval"].get("pass_threshold", 1))


def passed_over(run: Run) -> int | None:
    """How often `revisit_flat_every` has passed over a task, which leaves a gap among the draws. None if off."""
    if run.config.get("revisit_flat_every", 1) == 1:
        return None
    draws = run.groups.aggregate(first=Min("draw"), last=Max("draw"), count=Count("draw", distinct=True))
    return int(draws["count"] and draws["last"] - draws["first"] + 1 - draws["count"])
