"""Queues an export, for pages and the API alike."""

import re

from django.db import transaction

from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.environments.hub.imports import HUB_NAME
from webapp.jobs.dispatch import WAITING
from webapp.projects import audit
from webapp.projects.code import require_code_permission
from webapp.runs.code import checkpoint_at
from webapp.runs.models import Checkpoint, Export, Run
from webapp.workers.scheduler import schedule_soon


@transaction.atomic
def export_checkpoint(
    checkpoint: Checkpoint,
    *,
    format: str,
    user: User,
    dtype: str = Export.Dtype.FLOAT32,
    hub_repository: str = "",
    hub_visibility: str = Export.Visibility.PRIVATE,
) -> Export:
    if format == Export.Format.ADAPTER and (obstacle := why_no_adapter(checkpoint.run)):
        raise InvalidInput({"format": f"{obstacle} Choose merged."})
    if hub_repository:
        _check_push(hub_repository, user)
    elif hub_visibility == Export.Visibility.PUBLIC:
        raise InvalidInput({"hub_repository": "Name the repository that is to be public."})
    checkpoint.hold()
    export = Export.objects.create(
        checkpoint=checkpoint,
        format=format,
        dtype=dtype,
        hub_repository=hub_repository,
        hub_visibility=hub_visibility,
        created_by=user,
        phase=WAITING,
    )
    export.announce()
    schedule_soon()
    return audit.note(
        "create", export, hub_repository and f"To be pushed to {hub_repository} ({hub_visibility})."
    )


def why_no_adapter(run: Run) -> str | None:
    """By the records. The worker looks at the folders too, which may come from elsewhere."""
    if not run.config["lora"]:
        return "This run trained all weights, so it has no adapter."
    while (origin := checkpoint_at(run.config["model"], run.project_id)) and origin.run_id < run.pk:
        if not (run := origin.run).config["lora"]:
            return (
                f"This run is a fork of run {run.pk}, which trained all weights, so no adapter on the original "
                "base gives its model."
            )
    return None


def _check_push(repository: str, user: User) -> None:
    # All projects share that token, and it can overwrite any repository of its owner.
    require_code_permission(user, {"hub_repository": "A push with the workers' HF_TOKEN"})
    is_refused_by_the_hub = re.search(r"--|\.\.|[.-](/|$)|\.git$", repository)
    if "/" not in repository or not HUB_NAME.fullmatch(repository) or is_refused_by_the_hub:
        raise InvalidInput({"hub_repository": "Give its owner and its name, such as my-team/router-135m."})
