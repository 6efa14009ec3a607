"""The launch form, and the ways of filling it: a preset, a clone, a preflight's settings and a run file."""

import json
from dataclasses import replace
from typing import Any

from django.contrib import messages
from django.core.exceptions import BadRequest
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST, require_safe

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.launching import run_files, services
from webapp.launching.forms import LaunchForm
from webapp.launching.models import Sweep
from webapp.launching.outline import Launch, clone_of, launch_of
from webapp.launching.presets import PRESETS, SUGGESTED_MODEL, with_preset
from webapp.launching.warm_start import for_another_loss
from webapp.pages.responses import render_page, whole_number
from webapp.pages.schema_forms import flatten
from webapp.projects.scope import usable
from webapp.runs.models import Checkpoint, Run

RECENT_PREFLIGHTS = 3


def launch(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return _opened(request)
    typed, then = _typed(request), request.POST.get("then")
    if then == "keep":
        return _kept(request, typed)
    form = _form(request, typed)
    back = {"typed": json.dumps(typed), "query": form.query}
    try:
        if then == "import":
            return _editor(request, "", back=back)
        if then == "yaml":
            return _editor(request, run_files.write_run_file(form.outline()), back=back)
        if then == "preflight" and not form.evaluates:
            return redirect("pages:preflight", form.preflight(user_of(request)).pk)
        launched = form.launch(user_of(request))
        return redirect("pages:run" if isinstance(launched, Run) else "pages:sweep", launched.pk)
    except InvalidInput as error:
        form.add_problems(error.problems)
    refusal = "Some settings need a change first." if then else "The run was not launched."
    return _page(
        request, form, refusal=refusal, preset=PRESETS.get(typed.get("preset", "")), unshown=form.unshown()
    )


def _typed(request: HttpRequest) -> dict[str, str]:
    """The form's fields. The run file's editor carries them in one of its own, for the way back."""
    try:
        typed = json.loads(request.POST["typed"]) if "typed" in request.POST else request.POST.dict()
    except (ValueError, RecursionError):
        typed = None
    if not isinstance(typed, dict):
        raise BadRequest("The form's fields did not arrive whole.")
    return {name: str(text) for name, text in typed.items() if name not in ("csrfmiddlewaretoken", "then")}


def _kept(request: HttpRequest, typed: dict[str, str]) -> HttpResponse:
    """The form again with all that was typed: as another kind of run, with a preset, or back from the editor."""
    kept: list[str] = []
    if preset := PRESETS.get(request.GET.get("preset", "")):
        typed, kept = with_preset(typed, preset)
    form, preset = _form(request, typed), preset or PRESETS.get(typed.get("preset", ""))
    return _page(request, form, preset=preset, kept=kept, unshown=form.unshown())


@require_POST
def launch_defaults(request: HttpRequest) -> HttpResponse:
    """What the form's blank fields stand for. Nothing, while the typed ones are not yet valid."""
    try:
        return JsonResponse(_form(request, request.POST).resolved())
    except InvalidInput:
        return JsonResponse({})


@require_POST
def memory_plan(request: HttpRequest) -> HttpResponse:
    """The part of the form that follows its fields."""
    context: dict[str, Any]
    try:
        context = {
            "planning": LaunchForm(request.POST, evaluates=False, checkpoint=None).memory_plans(
                user_of(request)
            )
        }
    except InvalidInput as error:
        context = {
            "problems": [(name.removeprefix("config."), text) for name, text in error.problems.items()]
        }
    return render_page(request, "launching/memory.html", context)


def edit_yaml(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return _editor(request, "")
    content: str | bytes = request.POST.get("yaml", "")
    back = {name: request.POST[name] for name in ("typed", "query") if name in request.POST}
    if file := request.FILES.get("file"):
        content = file.read(run_files.MAX_BYTES + 1)
    try:
        outline, notices = run_files.read_run_file(content)
    except InvalidInput as error:
        text = content if isinstance(content, str) else content.decode("utf-8-sig", errors="replace")
        return _editor(request, text, error.problems, back)
    if request.POST.get("then") == "download" and not notices:
        return run_files.as_download(outline)
    for notice in notices:
        messages.warning(request, notice.replace("`", ""))
    if not outline.mix and not notices:
        messages.warning(request, "The file names no environment. Choose one.")
    return _page(request, LaunchForm.of(outline), loaded=True)


@require_safe
def run_yaml(request: HttpRequest, pk: int) -> HttpResponse:
    return run_files.as_download(launch_of(get_object_or_404(Run, pk=pk)))


def _opened(request: HttpRequest) -> HttpResponse:
    query = request.GET.dict()
    if "clone" in query:
        run = get_object_or_404(usable(Run.objects.all()), pk=whole_number(query["clone"]))
        sweep = get_object_or_404(Sweep, members__run=run) if "sweep" in query else None
        edited = [
            each for each in run.environments.all() if each.revision != each.revision.environment.current
        ]
        clone, loss = clone_of(run, sweep), run.config.get("loss", {}).get("name")
        if query.get("config.loss.name", loss) != loss:
            clone = replace(clone, config=for_another_loss(clone.config))
        return _page(request, LaunchForm.of(clone, query), cloned=run, sweep=sweep, edited=edited)
    if "preflight" in query:
        tried = get_object_or_404(usable(services.preflights()), pk=whole_number(query["preflight"]))
        return _page(request, LaunchForm.of(launch_of(tried, **tried.sweep)))
    if "preset" in query:
        if not (preset := PRESETS.get(query["preset"])):
            raise Http404("There is no such preset.")
        form = LaunchForm(flatten(preset.config, "config") | query, evaluates=False, checkpoint=None)
        return _page(request, form, preset=preset)
    return _page(request, _form(request, {"config.model": SUGGESTED_MODEL, **query}))


def _form(request: HttpRequest, typed: Any) -> LaunchForm:
    checkpoint = None
    if "checkpoint" in request.GET:
        checkpoint = get_object_or_404(
            usable(Checkpoint.objects.all()), pk=whole_number(request.GET["checkpoint"])
        )
    evaluates = bool(checkpoint) or request.GET.get("kind") == Run.Kind.EVALUATION
    return LaunchForm(typed, evaluates=evaluates, checkpoint=checkpoint)


def _page(request: HttpRequest, form: LaunchForm, **context: Any) -> HttpResponse:
    context |= {
        "form": form,
        "presets": PRESETS.values(),
        "preflights": usable(services.preflights())[:RECENT_PREFLIGHTS],
    }
    return render_page(request, "runs/launch.html", context, status=400 if form.troubled else 200)


def _editor(
    request: HttpRequest,
    text: str,
    problems: dict[str, str] | None = None,
    back: dict[str, str] | None = None,
) -> HttpResponse:
    example = run_files.write_run_file(Launch(PRESETS["short-answers"].config, "My run", mix=[(1, 1.0)]))
    context = {"text": text, "problems": list((problems or {}).items()), "example": example, "back": back}
    return render_page(request, "launching/yaml.html", context, status=400 if problems else 200)
