"""What a model inspection's subprocess does. It reads a model's config, and not its weights."""

from dataclasses import asdict

from trainer.memory.reading import fetch_shape
from webapp.execution.secrets import Secrets
from webapp.jobs.lease import Lease
from webapp.launching.models import ModelInspection


def perform(lease: Lease[ModelInspection], secrets: Secrets) -> bool:
    lease.update(phase="Reading the model's config")
    lease.update(shape=asdict(fetch_shape(ModelInspection.objects.get(pk=lease.job_id).model)))
    return True
