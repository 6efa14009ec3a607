"""Removes the folders of short jobs. They hold only logs: results and errors are in the jobs' rows."""

import shutil
from datetime import timedelta

from django.db.models.functions import Now

from webapp.environments.models import HubImport, PromptPreview
from webapp.jobs.models import ENDED
from webapp.launching.models import Preflight

LOGS_KEPT = timedelta(days=7)


def remove_old_logs() -> None:
    for model in (HubImport, PromptPreview, Preflight):
        # It goes by the folders that are left, so its cost does not grow with the jobs that there have been.
        left = {int(path.name): path for path in model(pk=0).folder.parent.glob("*") if path.name.isdecimal()}
        old = model.objects.filter(pk__in=left, status__in=ENDED, ended_at__lt=Now() - LOGS_KEPT)
        for job_id in old.values_list("pk", flat=True):
            shutil.rmtree(left[job_id], ignore_errors=True)
