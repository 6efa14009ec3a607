"""The instance's state as Prometheus metrics. It is read from Postgres at each scrape, so restarts lose nothing.

Labels hold ids and never the names of runs or projects, since dashboards have readers of their own.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from shutil import disk_usage
from typing import Any

from django.conf import settings
from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import Count, F, Max, OuterRef, QuerySet, Subquery, Sum
from django.db.models.functions import Greatest
from django.utils import timezone
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from webapp.broker import broker_is_up
from webapp.database import database_state
from webapp.jobs.models import ACTIVE, Status, job_models
from webapp.runs.models import Checkpoint, Run, Step
from webapp.workers.models import Worker


class InstanceCollector(Collector):
    def collect(self) -> Iterable[Metric]:
        try:
            stored = [*_totals(), *_running_runs(), *_workers()]
        except DatabaseError:
            connection.close()
            stored = []
        return [
            _single("database_up", "1 if Postgres answers.", bool(stored)),
            _single(
                "database_disk_full",
                "1 if Postgres cannot write for lack of space.",
                database_state() == "full",
            ),
            _single("broker_up", "1 if the broker answers.", broker_is_up()),
            _single("home_free_bytes", "Free space in COPPICE_HOME.", disk_usage(settings.COPPICE_HOME).free),
            *stored,
        ]


def running_runs() -> QuerySet[Any]:
    """Each with `progressed_at`: when it last finished a step, or else when its attempt began."""
    last_step = Step._base_manager.filter(run=OuterRef("pk"), attempt=OuterRef("attempt")).order_by("-step")
    progressed_at = Greatest("attempt_started_at", Subquery(last_step.values("created_at")[:1]))
    return Run.objects.filter(status=Status.RUNNING).annotate(progressed_at=progressed_at).order_by("id")


def _totals() -> Iterator[Metric]:
    counts = dict(Run.objects.values_list("status").annotate(Count("id")).order_by())
    yield _gauge(
        "runs", "Runs by status.", ["status"], {(each,): counts.get(each, 0) for each in Status.values}
    )
    waiting = {
        (model._meta.model_name,): model._default_manager.filter(status=Status.QUEUED).count()
        for model in job_models()
    }
    yield _gauge("queued_jobs", "Jobs that wait for a worker, by kind.", ["kind"], waiting)
    again = Run.objects.filter(attempt__gt=1).aggregate(total=Sum(F("attempt") - 1))["total"]
    yield _single(
        "run_restarts", "Attempts after the first, over all runs: resumes and recoveries.", again or 0
    )


def _running_runs() -> Iterator[Metric]:
    runs = list(running_runs().defer("config", "notices"))
    saved = Checkpoint.objects.filter(run__in=runs).values_list("run").annotate(Max("created_at")).order_by()
    for name, meaning, values in [
        ("step", "Steps that a running run has finished.", {run.pk: run.step for run in runs}),
        ("total_steps", "Steps that it is to take.", {run.pk: run.total_steps for run in runs}),
        ("attempt", "Its attempt, from 1.", {run.pk: run.attempt for run in runs}),
        (
            "step_age_seconds",
            "Time since its last step, or since its attempt began.",
            {run.pk: _age(run.progressed_at) for run in runs if run.kind == Run.Kind.TRAINING},
        ),
        ("checkpoint_age_seconds", "Time since its last checkpoint.", {run: _age(at) for run, at in saved}),
    ]:
        yield _gauge(f"run_{name}", meaning, ["run"], {(run,): value for run, value in values.items()})


def _workers() -> Iterator[Metric]:
    workers = list(Worker.objects.all())
    held = {
        device
        for model in job_models()
        for devices in model._default_manager.filter(status__in=ACTIVE).values_list("devices", flat=True)
        for device in devices
    }
    offered, busy = {}, {}
    for worker in workers:
        for kind, devices in worker.machine().devices.items():
            offered[worker.name, kind], busy[worker.name, kind] = (
                len(devices),
                len(held.intersection(devices)),
            )
    states = {(worker.name,): worker.is_up for worker in workers}
    yield _gauge("worker_up", "1 while a worker reports and takes work.", ["worker"], states)
    yield _gauge("worker_devices", "GPUs and slots that it offers.", ["worker", "kind"], offered)
    yield _gauge("worker_devices_busy", "Those that jobs hold.", ["worker", "kind"], busy)


def _age(moment: datetime | None) -> float | None:
    return max(0, (timezone.now() - moment).total_seconds()) if moment else None


def _single(name: str, meaning: str, value: float) -> Metric:
    return _gauge(name, meaning, [], {(): value})


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(f"coppice_{name}", meaning, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric([str(each) for each in key], value)
    return family
