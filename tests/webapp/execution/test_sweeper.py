from datetime import timedelta

import pytest
from django.utils import timezone

from webapp.environments.models import HubImport, PromptPreview
from webapp.execution.sweeper import remove_old
from webapp.launching.models import Preflight


@pytest.mark.parametrize("model", [HubImport, PromptPreview, Preflight])
def test_only_the_logs_of_jobs_that_ended_a_week_ago_are_removed(model, tiny_run, settings, tmp_path):
    settings.COPPICE_HOME = tmp_path
    fields = {
        HubImport: {"repository": "someone/sums"},
        PromptPreview: {"revision": tiny_run.first.revision, "model": "tiny", "max_tokens": 8},
        Preflight: {"config": tiny_run.config},
    }[model] | {"project": tiny_run.project, "created_by": tiny_run.created_by}
    remove_old(model)  # Before any such folder exists.
    jobs = [
        model.objects.create(**fields, status=status, ended_at=days and timezone.now() - timedelta(days=days))
        for status, days in (("failed", 8), ("succeeded", 6), ("running", None))
    ]
    for job in jobs:
        job.folder.mkdir(parents=True)
        (job.folder / "attempt-1.log").touch()
    (jobs[0].folder.parent / "notes").touch()

    remove_old(model)

    assert [job.folder.exists() for job in jobs] == [False, True, True]
    assert model.objects.count() == 3
