from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache

from webapp.jobs.models import Status, job_models
from webapp.pages.responses import render_page
from webapp.projects.scope import visible
from webapp.runs.models import Part, Run
from webapp.workers.models import Worker
from webapp.workers.overview import devices_of, holders

QUEUE_SHOWN = 100


@never_cache
def worker_list(request: HttpRequest) -> HttpResponse:
    held, waiting = holders(), visible(Run.objects.filter(status=Status.QUEUED, worker=""))
    workers = []
    for worker in Worker.objects.all():
        devices = devices_of(worker, held)
        free_slots = [each for each in devices if each["kind"] == "cpu" and not each["held_by"]]
        workers.append((worker, [each for each in devices if each not in free_slots], len(free_slots)))
    context = {"workers": workers, "queue": waiting.order_by("-priority", "id")[:QUEUE_SHOWN]}
    # The scheduler gives these their devices before any run.
    context["jobs"] = [
        (job, job.holder())
        for model in job_models()
        if model not in (Run, Part)
        for job in visible(model._default_manager.filter(status=Status.QUEUED, worker="")).order_by("id")[
            :QUEUE_SHOWN
        ]
    ]
    return render_page(request, "workers/list.html", context)
