"""What the run page starts from. Events after `seq` bring it up to date."""

from typing import Any

from django.db.models import Count, Prefetch, Q, QuerySet

from trainer.metrics.names import STEP_METRICS
from webapp.insights.answers import answers_of
from webapp.insights.history import first_and_latest_evaluation, steps_within
from webapp.insights.ledger import ledger_of
from webapp.insights.links import links_of
from webapp.insights.logs import logs_of
from webapp.insights.models import Finding
from webapp.insights.remedies import remedies_of
from webapp.insights.rules import EMERGING
from webapp.runs.models import Checkpoint, Evaluation, Export, Part, Run

SAMPLES_SHOWN = 3
STEPS_AT_EACH_END = 25
EVALUATIONS_SHOWN = 50
CHECKPOINTS_OF_EACH_KIND = 10
# A section runs from the metric named here to the next section's, so a new metric joins its neighbours.
SECTION_STARTS = {
    "reward_mean": "Rewards",
    "rollouts": "Rollouts",
    "environment_reward": "Environments",
    "traces_mean": "Traces and lengths",
    "loss": "Optimisation",
    "logprob_gap": "Sampler and learner",
    "tokens_per_second": "Throughput",
    "step_seconds": "Time and memory",
}


def metric_sections() -> dict[str, list[dict[str, Any]]]:
    sections: dict[str, list[dict[str, Any]]] = {}
    title = "Metrics"
    for name, metric in STEP_METRICS.items():
        title = SECTION_STARTS.get(name, title)
        if name != "environment_reward":  # It stands among the main curves.
            sections.setdefault(title, []).append({"name": name, **metric._asdict()})
    return sections


def tabs_of(run: Run) -> dict[str, str]:
    """Their titles, by the name that `?tab=` takes."""
    own = []
    if run.kind == Run.Kind.TRAINING:
        own += ["metrics", "samples"] if run.is_supervised else ["metrics", "behaviours", "samples"]
        own += ["evaluations", "checkpoints"] if run.may_evaluate else ["checkpoints"]
    return {name: name.capitalize() for name in ("overview", *own, "logs", "settings")}


def page_of(run: Run, *, everything: bool = False) -> dict[str, Any]:
    """The page's context. Only the ledger takes longer with a longer run, unless `everything` is listed."""
    context = {
        "run": run,
        "snapshot": snapshot(run),
        "evaluations": latest_evaluations(run, everything=everything),
        "parts": parts_of(run),
        "logs": logs_of(run),
    }
    if run.kind == Run.Kind.TRAINING:
        checkpoints = checkpoints_of(run, everything=everything)
        context |= health_of(run) | {
            "sections": metric_sections(),
            "ledger": ledger_of(run),
            "checkpoints": checkpoints,
            "more_checkpoints": run.checkpoints.count() - len(checkpoints),
            "archived_exports": 0
            if everything
            else Export.objects.filter(checkpoint__run=run, archived=True).count(),
            "more_evaluations": not everything and run.evaluations.count() > EVALUATIONS_SHOWN,
        }
    return context


def health_of(run: Run) -> dict[str, Any]:
    findings = list(Finding.objects.filter(run=run).select_related("run").order_by("-active", "id"))
    findings.sort(key=lambda each: (not each.active, each.kind != EMERGING))  # It names the others' cause.
    return {
        "answers": vars(answers_of(run, findings)),
        "findings": [(each, links_of(each)) for each in findings],
        "has_flat_finding": any(each.active and each.kind == "flat_groups" for each in findings),
        "remedies": remedies_of(run, findings),
    }


def snapshot(run: Run) -> dict[str, Any]:
    """`run` was read first, so whatever is stored meanwhile also arrives as an event.

    It has only the ends of the run, for the tiles. Each chart fetches its own curve.
    """
    samples = run.events.filter(type="sample", seq__lte=run.last_seq).order_by("-seq")[:SAMPLES_SHOWN]
    return {
        "id": run.pk,
        "seq": run.last_seq,
        "status": run.status_event(),
        "environments": [each.name for each in run.environments.all()],
        "max_minutes": run.config.get("max_minutes"),
        "steps": steps_within(run, (1, STEPS_AT_EACH_END), (run.step - STEPS_AT_EACH_END, run.step)),
        "evaluations": first_and_latest_evaluation(run),
        "samples": [event.data for event in samples][::-1],
        "samples_shown": SAMPLES_SHOWN,
    }


def latest_evaluations(run: Run, *, everything: bool = False) -> list[Evaluation]:
    return list(run.evaluations.order_by("-step")[: None if everything else EVALUATIONS_SHOWN])


def checkpoints_of(run: Run, *, everything: bool = False) -> list[tuple[Checkpoint, Evaluation | None]]:
    """Newest first, each with the evaluation of its weights. Of many: the newest, best, pinned and last exported."""
    found, exports = run.checkpoints.order_by("-step"), Export.objects.order_by("id")
    if not everything:
        found, exports = found.filter(archived=False), exports.filter(archived=False)
        scored = run.evaluations.filter(step__in=found.values("step")).exclude(reward_mean=None)
        best = scored.order_by("-reward_mean", "-step").values("step")[:CHECKPOINTS_OF_EACH_KIND]
        exported = Export.objects.filter(checkpoint__run=run).order_by("-id").values("checkpoint")
        found = found.filter(
            Q(pk__in=found.values("pk")[:CHECKPOINTS_OF_EACH_KIND])
            | Q(pk__in=exported[:CHECKPOINTS_OF_EACH_KIND])
            | Q(step__in=best)
            | Q(step__in=run.best_steps())
            | Q(pinned=True)
        )
    checkpoints = list(found.prefetch_related(Prefetch("exports", exports)))
    results = run.evaluations.filter(step__in=[each.step for each in checkpoints])
    evaluations = {evaluation.step: evaluation for evaluation in results}
    return [(checkpoint, evaluations.get(checkpoint.step)) for checkpoint in checkpoints]


def parts_of(run: Run) -> QuerySet[Part]:
    """Those of the latest attempt, each with how many groups it has `played` and `lost`."""
    played = Count("groups", filter=Q(groups__task__isnull=False))
    latest = run.parts.filter(run_attempt__gte=run.attempt).order_by("role", "number", "-id")
    return latest.annotate(played=played, lost=Count("groups", filter=Q(groups__status="lost")))
