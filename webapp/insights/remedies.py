"""What to do about flat groups, chosen by whether their tasks were failed or solved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from django.db.models import Count, Max, Q, QuerySet
from django.urls import reverse

from webapp.curation.links import relaunch_path, warm_start_path
from webapp.curation.pass_rates import pass_threshold_of
from webapp.insights.models import Finding
from webapp.insights.rules import STRETCH
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.models import Call, Group, Rollout

GROUPS_READ, REVISIT_EVERY = 200, 4
MOSTLY = 0.9


@dataclass(frozen=True)
class Remedy:
    kind: str
    title: str
    text: str
    path: str

    @property
    def only_reads(self) -> bool:
        """Whether a viewer may follow it."""
        return self.kind in ("sometimes_pass", "filter")


def remedies_of(run: Run, findings: Sequence[Finding]) -> list[Remedy]:
    """None unless flat groups are a finding, or the run ended on a streak of them."""
    active = {each.kind: each for each in findings if each.active}
    if "crashes" in active or not ("flat_groups" in active or _ended_flat(run)):
        return []
    flat = run.groups.filter(
        status__in=[Group.Status.FLAT, Group.Status.REPLACED], step__gt=run.step - STRETCH
    )
    latest = list(flat.order_by("-step", "-id").values_list("id", flat=True)[:GROUPS_READ])
    scored = Rollout.objects.filter(group__in=latest).exclude(reward=None)
    counts = scored.values("group__environment").annotate(
        rollouts=Count("id"), passed=Count("id", filter=Q(reward__gte=pass_threshold_of(run)))
    )
    if not (
        worst := counts.order_by("-rollouts").first()
    ):  # Of a mix, the environment that has most of them.
        return []
    played = run.environments.select_related("revision").get(pk=worst["group__environment"])
    all_failed = worst["passed"] <= (1 - MOSTLY) * worst["rollouts"]
    return [*_for_turns(run, scored), *(_for_failed if all_failed else _for_solved)(run, played)]


def _ended_flat(run: Run) -> bool:
    if not (run.has_ended and run.step):
        return False
    learnt = run.groups.filter(status=Group.Status.TRAINED).aggregate(step=Max("step", default=0))["step"]
    streak = run.groups.filter(step__gt=learnt).count()
    return not learnt or streak >= run.config["max_flat_steps"] * run.config["groups_per_step"]


def _for_failed(run: Run, played: RunEnvironment) -> Iterator[Remedy]:
    environment, threshold = played.revision.environment_id, pass_threshold_of(run)
    passed = run.rollouts.filter(group__environment=played, group__step__isnull=False, reward__gte=threshold)
    if passed.exists():
        search = {"position": played.position, "split": "training", "best": "true", "reward_min": threshold}
        yield Remedy(
            "own_successes",
            "Save its successes as demonstrations",
            "A few rollouts did pass. Supervised steps on them make passing likelier.",
            reverse("pages:run-demonstrations", args=[run.pk], query=search),
        )
        yield Remedy(
            "sometimes_pass",
            "Keep the tasks that sometimes pass",
            "Begin with those.",
            _rates_path(run, played),
        )
    yield Remedy(
        "warm_start",
        "Warm start from demonstrations",
        "If you have good answers, train on them first, and then continue with RL.",
        warm_start_path(environment, like=run),
    )
    if played.revision.spec["provider"]["kind"] != "external":
        yield Remedy(
            "stronger_model",
            "Have a stronger model demonstrate",
            "It plays this environment through an OpenAI-compatible URL.",
            reverse("pages:demonstrate", args=[environment]),
        )
    if all(reward["kind"] != "group_judge" for reward in played.revision.spec["rewards"]):
        yield Remedy(
            "group_judge",
            "Add a group judge",
            "A reward of kind `group_judge` tells near misses from hopeless tries.",
            reverse("pages:bench", args=[environment], query={"run": run.pk}),
        )


def _for_solved(run: Run, played: RunEnvironment) -> Iterator[Remedy]:
    yield Remedy(
        "filter",
        "Filter the tasks by pass rate",
        "Drop those that are always solved or always failed.",
        _rates_path(run, played),
    )
    if run.config.get("revisit_flat_every", 1) == 1:
        yield Remedy(
            "revisit",
            "Revisit flat tasks less often",
            f"With `revisit_flat_every: {REVISIT_EVERY}`, later epochs go to the tasks that teach.",
            relaunch_path(run, {"revisit_flat_every": REVISIT_EVERY}),
        )


def _for_turns(run: Run, rollouts: QuerySet[Rollout]) -> Iterator[Remedy]:
    if run.config["advantage"].get("credit") == "turn":
        return
    several_turns = Call.objects.filter(rollout__in=rollouts, is_turn=True, index__gt=0).values("rollout")
    if Call.objects.filter(rollout__in=several_turns, reward__isnull=False).exists():
        yield Remedy(
            "turn_credit",
            "Give credit to single turns",
            "Its turns have rewards of their own, which `advantage.credit: turn` compares even where totals tie.",
            relaunch_path(run, {"advantage.credit": "turn"}),
        )


def _rates_path(run: Run, played: RunEnvironment) -> str:
    return reverse("pages:run-pass-rates", args=[run.pk], query={"position": played.position})
