from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import filesizeformat
from django.urls import reverse
from django.views.decorators.cache import never_cache

from webapp.housekeeping.freeing import CHOICES, Freeing
from webapp.housekeeping.storage import PARTS, measure
from webapp.housekeeping.views.records import chosen_in, next_page
from webapp.pages.responses import outcome_as_message, paged, render_page, whole_number

DATASETS_SHOWN = 10


@never_cache
def overview(request: HttpRequest) -> HttpResponse:
    storage = measure(whole_number(request.GET.get("project")))
    context = {
        "storage": storage,
        "total": sum(storage.parts.values()),
        "parts": [(PARTS[name], size) for name, size in storage.parts.items()],
        "page": paged(request, storage.runs),
        "datasets": storage.datasets[:DATASETS_SHOWN],
    }
    return render_page(request, "housekeeping/storage.html", context)


@never_cache
def free(request: HttpRequest) -> HttpResponse:
    back = next_page(request) or reverse("pages:storage")
    if not (runs := chosen_in(request, ["run"])):
        return redirect(back)
    freeing, choices = Freeing(runs), [each for each in CHOICES if each in request.POST]
    if choices:
        with outcome_as_message(request):
            messages.success(request, f"That frees {filesizeformat(freeing.free(choices))}.")
        return redirect(back)
    context = {"freeing": freeing, "back": back, "chose_none": request.method == "POST"}
    return render_page(
        request, "housekeeping/free.html", context, status=400 if context["chose_none"] else 200
    )
