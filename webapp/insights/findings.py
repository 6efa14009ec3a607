"""Keeps a run's findings current, in the transaction that stores a step or an evaluation."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from django.db import transaction

from trainer.config.changes import Effect
from webapp.insights import rules
from webapp.insights.history import steps_within, window_of
from webapp.insights.models import Finding
from webapp.jobs.transactions import OUTAGES
from webapp.runs.models import Evaluation, Run, emit

logger = logging.getLogger(__name__)
CLEAR_AFTER_STEPS = 10
"""So that a metric which hovers at its threshold does not make its finding flicker."""


def review_step(run: Run) -> None:
    """The caller holds the run's row."""
    with harmless(run):
        keep(run, run.step, rules.after_step(window := window_of(run)))
        unseen = Finding.objects.filter(run=run, active=True, last_step__lt=run.step)
        for each in unseen.exclude(kind=rules.HELD_OUT_FALLS):
            is_old = each.last_step <= run.step - CLEAR_AFTER_STEPS
            if is_old or rules.has_receded(window, each.kind, each.subject):
                unseen.filter(pk=each.pk).update(active=False)


def review_evaluation(run: Run, latest: Evaluation) -> None:
    """The caller holds the run's row."""
    earlier = run.evaluations.filter(step__lt=latest.step, attempt__gte=run.unchanged_since(Effect.SCORING))
    earlier = earlier.exclude(reward_mean=None)
    if not (best := earlier.order_by("-reward_mean", "step").first()):
        return
    with harmless(run):
        spans = (best.step + 1, best.step + rules.STRETCH), (latest.step - rules.STRETCH + 1, latest.step)
        steps = steps_within(run, *spans)
        symptoms = rules.after_evaluation(
            best.summary(), latest.summary(), earlier.count() + 1, steps, is_supervised=run.is_supervised
        )
        keep(run, latest.step, symptoms)
        Finding.objects.filter(run=run, kind=rules.HELD_OUT_FALLS, last_step__lt=latest.step).update(
            active=False
        )


def keep(run: Run, step: int, symptoms: list[rules.Symptom]) -> None:
    for symptom in symptoms:
        fields = {**asdict(symptom), "last_step": step, "active": True}
        if not Finding.objects.filter(run=run, kind=symptom.kind, subject=symptom.subject).update(**fields):
            emit(run.pk, ("finding", Finding.objects.create(run=run, step=step, **fields).summary()))


@contextmanager
def harmless(run: Run) -> Iterator[None]:
    """Findings only advise, so no fault in them, such as rewards that overflow, may cost the run its step."""
    try:
        with transaction.atomic():
            yield
    except OUTAGES:
        raise  # The step's own transaction is lost too, and is tried again.
    except Exception:
        logger.exception("Run %s could not be checked for findings.", run.pk)
