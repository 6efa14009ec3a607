"""The environment of a job's subprocess."""

import os

from webapp.execution.variables import CPU_VARIABLES, JOB_VARIABLES
from webapp.jobs.models import Job
from webapp.workers.models import Worker


def job_variables(job: Job) -> dict[str, str]:
    """The worker's own take precedence. A job is handed its secrets, so it needs no key to others'."""
    inherited = {name: value for name, value in os.environ.items() if name != "COPPICE_ENCRYPTION_KEY"}
    gpus = Worker.objects.filter(name=job.worker).values_list("gpus", flat=True).first() or []
    own = ",".join(str(gpu["index"]) for gpu in gpus if gpu["id"] in job.devices)
    usual = JOB_VARIABLES | ({} if own else CPU_VARIABLES)
    # The indices are nvidia-smi's, which counts along the bus.
    return usual | inherited | {"CUDA_VISIBLE_DEVICES": own, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
