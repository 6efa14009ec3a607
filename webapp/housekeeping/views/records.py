"""The pages that edit and delete. Their query names the records, as `?run=3&run=4`."""

from collections.abc import Sequence
from typing import Any

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme, urlencode
from django.views.decorators.cache import never_cache

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project
from webapp.errors import Conflict
from webapp.housekeeping import deleting
from webapp.housekeeping.kinds import KINDS, MAX_CHOSEN, chosen, kind_of, page_of, relabel_all, title_of
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import outcome_as_message, render_page, whole_number
from webapp.projects.relabelling import relabel, typed_tags

LISTS = {"environment": "pages:environments", "dataset": "pages:datasets", "project": "pages:projects"}


@never_cache
def edit(request: HttpRequest) -> HttpResponse:
    if not (records := chosen_in(request, [kind for kind in KINDS if kind != "project"])):
        return redirect(next_page(request) or "pages:runs")
    first, typed = records[0], request.POST
    back = next_page(request) or (page_of(first) if len(records) == 1 else _list_of(first))
    if "archived" in typed:
        archived = typed["archived"] == "true"
        with outcome_as_message(request, f"{'Archived' if archived else 'Unarchived'} {_summary(records)}."):
            relabel_all(records, archived=archived)
        return redirect(back)
    context: dict[str, Any] = {"records": _listed(records), "back": back, "summary": _summary(records)}
    context |= {"typed": typed, "problems": {}}
    if len(records) == 1:
        guard = Edit(first, _texts, typed)
        context |= {"record": first, "edit": guard, "typed": typed or _texts(first)}
    if request.method != "POST":
        return render_page(request, "housekeeping/edit.html", context)
    try:
        if len(records) == 1:
            _save_one(first, guard, typed)
        else:
            changes = {name: typed_tags(typed.get(name, "")) for name in ("add_tags", "remove_tags")}
            relabel_all(records, **changes, **{"notes": typed["notes"]} if typed.get("notes") else {})
    except EditConflict:
        context["typed"] = guard.merged(typed, _texts(first))
        return render_page(request, "housekeeping/edit.html", context, status=409)
    except (InvalidInput, Conflict) as error:
        context["problems"] = getattr(error, "problems", {"": str(error)})
        return render_page(request, "housekeeping/edit.html", context, status=400)
    messages.success(request, f"Saved {_summary(records)}.")
    return redirect(back)


def _texts(record: Any) -> dict[str, str]:
    return {"name": record.name, "tags": ", ".join(record.tags), "notes": record.notes}


def _save_one(record: Any, guard: Edit[Any], typed: Any) -> None:
    texts = {name: typed[name].replace("\r\n", "\n") for name in _texts(record) if name in typed}
    with guard.saving(texts):
        relabel(
            record, **{name: typed_tags(text) if name == "tags" else text for name, text in texts.items()}
        )


@never_cache
def delete(request: HttpRequest) -> HttpResponse:
    if not (records := chosen_in(request, list(KINDS))):
        return redirect(next_page(request) or "pages:runs")
    # The button names each record that was shown, so a dependant that has appeared since is never taken unseen.
    adds_dependants = "with_dependants" in request.GET and request.method != "POST"
    plan, status, problem = deleting.Plan(records, with_dependants=adds_dependants), 200, ""
    to_type = ", ".join(each.name for each in records if isinstance(each, Project))
    if request.method == "POST" and request.POST.get("confirmation", "").strip() != to_type:
        status, problem = 400, "That is not the project's name. Nothing was deleted."
    elif request.method == "POST":
        try:
            deleting.delete(records)
        except Conflict:
            plan, status = deleting.Plan(records), 409
        else:
            messages.success(request, f"Deleted {_summary(records)}. The space is freed in the background.")
            return redirect(_after_deleting(request, plan.records))
    context: dict[str, Any] = {
        "plan": plan,
        "records": _listed(plan.records),
        "obstacles": [(each.text, _link(each.record)) for each in plan.obstacles],
        "offers_dependants": any(each.can_go_too for each in plan.obstacles),
        "summary": _summary(plan.records),
        "named": urlencode(
            [*((kind_of(each), each.pk) for each in plan.records), ("next", next_page(request))]
        ),
        "back": next_page(request) or page_of(records[0]),
        "to_type": to_type,
        "problem": problem,
    }
    if len(plan.records) > MAX_CHOSEN:
        context["obstacles"] = [
            (f"At most {MAX_CHOSEN} records go at once. Delete some of the runs first.", "")
        ]
    return render_page(request, "housekeeping/delete.html", context, status=status)


def chosen_in(request: HttpRequest, kinds: Sequence[str]) -> list[Any]:
    """None, with a message, if the choice cannot be followed."""
    ids = {kind: [whole_number(each) or 0 for each in request.GET.getlist(kind)] for kind in kinds}
    try:
        return chosen(ids)
    except InvalidInput as error:
        messages.error(request, " ".join(error.problems.values()))
    except Http404 as error:
        messages.error(request, f"{error} It may have been deleted. Nothing was changed.")
    return []


def next_page(request: HttpRequest) -> str:
    path = request.GET.get("next", "")
    is_ours = path.startswith("/") and path.isprintable() and url_has_allowed_host_and_scheme(path, None)
    return path if is_ours else ""


def _list_of(record: Any) -> str:
    kind = kind_of(record)
    return page_of(record) if kind in ("checkpoint", "export") else reverse(LISTS.get(kind, "pages:runs"))


def _after_deleting(request: HttpRequest, records: Sequence[Any]) -> str:
    gone = tuple(page_of(each) for each in records if kind_of(each) not in ("checkpoint", "export"))
    places = (next_page(request), *map(_list_of, records))
    return next((each for each in places if each and not each.startswith(gone)), reverse("pages:runs"))


def _link(record: Any) -> str:
    """A lesser job leads to its checkpoint or its run."""
    for each in (record, getattr(record, "checkpoint", None), getattr(record, "run", None)):
        if each and kind_of(each) in KINDS:
            return page_of(each)
    return ""


def _listed(records: Sequence[Any]) -> list[tuple[str, str]]:
    return [(title_of(each), page_of(each)) for each in records]


def _summary(records: Sequence[Any]) -> str:
    if len(records) == 1:
        return title_of(records[0])
    kinds = {kind_of(each) for each in records}
    return f"{len(records):,} {kinds.pop() if len(kinds) == 1 else 'record'}s"
