"""Keeps the tasks whose pass rate is in a range, as a new dataset."""

from dataclasses import dataclass, replace

import numpy as np
from django.db import transaction

from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.curation.held_out import held_out_rows
from webapp.curation.pass_rates import PassRates
from webapp.environments.models import Dataset, Environment, Revision
from webapp.environments.services import draft_of, revise_environment
from webapp.environments.subsets import subset_of

MIN_RATE, MAX_RATE = 0.01, 0.99


@dataclass(frozen=True)
class Filtered:
    dataset: Dataset
    untried: int
    """How many of its rows have no pass rate."""
    revision: Revision | None


@transaction.atomic
def filter_by_pass_rate(
    rates: PassRates,
    *,
    user: User,
    min_rate: float = MIN_RATE,
    max_rate: float = MAX_RATE,
    untried: str = "keep",
    revise: bool = False,
) -> Filtered:
    """`revise` also makes it the training set of a new revision of the environment."""
    if min_rate > max_rate:
        raise InvalidInput({"max_rate": f"It is below the lowest rate, {min_rate:g}."})
    source = rates.dataset
    known = {each.task: rate for each in rates.tasks if (rate := each.pass_rate) is not None}
    within = [task for task, rate in known.items() if min_rate <= rate <= max_rate]
    is_kept = np.full(source.row_count, untried == "keep")
    is_kept[list(known)], is_kept[within] = False, True
    span = f"from {min_rate:g} to {max_rate:g}"
    if not is_kept.any():
        raise InvalidInput({"min_rate": f"No task has a pass rate {span}, so no row would be left."})
    kept = np.flatnonzero(is_kept)
    where = "training" if rates.eval_step is None else f"the evaluation at step {rates.eval_step}"
    origin = (
        f"The tasks of {source.name} with a pass rate {span} (reward at least {rates.pass_threshold:g}) in {where} "
        f"of {rates.played.run.name}, {'with' if untried == 'keep' else 'without'} those never tried"
    )
    dataset = subset_of(source, kept, "by pass rate", origin, user, source.held_out)
    revision = _train_on(dataset, set(kept.tolist()), rates, user) if revise else None
    return Filtered(dataset, len(kept) - len(within), revision)


def _train_on(dataset: Dataset, kept: set[int], rates: PassRates, user: User) -> Revision:
    environment = Environment.objects.select_for_update().get(pk=rates.played.revision.environment_id)
    if rates.is_held_out or kept & held_out_rows(rates.dataset, environment.revision):
        problem = f"'{environment.name}' holds out some of these tasks, so it must not train on them."
        raise InvalidInput({"revise": problem})
    draft = draft_of(environment)
    # A provider is asked for held-out tasks only while the environment has no dataset.
    held_out = draft.eval_dataset if draft.dataset else draft.eval_dataset or rates.played.eval_dataset
    return revise_environment(
        environment, replace(draft, dataset=dataset, eval_dataset=held_out), user=user
    ).revision
