"""Divides a machine's cores between the jobs on it. It runs in each job's subprocess, and loads torch."""

import threading
import time

from django.db import Error, connection

from rollouts.modeling.device import share_cores
from webapp.jobs.models import Job, Status, job_models
from webapp.workers.models import Worker

NEIGHBOUR_CHECK_SECONDS = 3


def share_the_machine(job: Job) -> None:
    threading.Thread(target=_make_room_for_neighbours, args=[job.worker], daemon=True).start()


def _make_room_for_neighbours(worker: str) -> None:
    sharing = 1
    while True:
        try:
            here = Worker.objects.filter(host__in=Worker.objects.filter(name=worker).values("host"))
            running = {"status": Status.RUNNING, "worker__in": here.values("name")}
            rivals = (model._default_manager for model in job_models() if model.uses_all_cores)
            jobs = sum(each.filter(**running).count() for each in rivals) or 1
        except Error:
            connection.close()
        else:
            if jobs != sharing:
                share_cores(sharing := jobs)
        time.sleep(NEIGHBOUR_CHECK_SECONDS)
