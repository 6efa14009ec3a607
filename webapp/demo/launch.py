"""Launches the demo, once for each home, or again if it failed, as it does when the model cannot be fetched."""

import io
import json

from django.db import transaction

from webapp.accounts.models import User
from webapp.demo import data, recipe
from webapp.environments.models import Dataset, Environment
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.jobs.models import Status
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import launch_training

RUN_NAME = "Demo: sort support messages"


@transaction.atomic
def ensure_demo(user: User) -> Run:
    run = Run.objects.filter(name=RUN_NAME).order_by("id").last()
    if run and run.status != Status.FAILED:
        return run
    environment = run.first.revision.environment if run else _environment(user)
    config = run.config if run else recipe.CONFIG  # An earlier release's environment needs its own settings.
    return launch_training(name=RUN_NAME, mix=[MixEntry(environment)], config=config, user=user)


def _environment(user: User) -> Environment:
    draft = Draft(
        name="Support topics",
        dataset=_dataset("Support messages", data.training_rows(), user),
        eval_dataset=_dataset("Support messages, held out", data.held_out_rows(), user),
        spec=recipe.SPEC,
    )
    return create_environment(draft, user=user)


def _dataset(name: str, rows: list[data.Row], user: User) -> Dataset:
    return create_dataset(
        name=name, file=io.BytesIO(json.dumps(rows).encode()), filename="rows.json", user=user
    )
