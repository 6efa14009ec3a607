import json
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.db import transaction
from django.db.models import OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from webapp.accounts.authentication import user_of
from webapp.accounts.models import User
from webapp.automation.forms import WebhookForm
from webapp.automation.models import Delivery, Webhook
from webapp.automation.webhooks import services
from webapp.fields import storable
from webapp.pages.edits import Edit, EditConflict, digest_of, is_resent, lock
from webapp.pages.responses import outcome_as_message, paged, problems_to, render_page
from webapp.projects.scope import visible


@never_cache
def webhooks(request: HttpRequest) -> HttpResponse:
    if request.method != "POST":
        return _list_page(request, WebhookForm())
    form = WebhookForm.typed(request.POST)
    with problems_to(form.add_problems), transaction.atomic():
        lock(user := User.objects.get(pk=user_of(request).pk))
        alike = Webhook.objects.filter(created_by=user, name=storable(form.name.text.strip()))
        if is_resent(request.POST, alike):
            messages.info(request, "That webhook was added already. If you lack its secret, replace it.")
            return redirect("pages:webhooks")
        created, secret = services.create_webhook(**form.values(), user=user_of(request))
        # Shown at once, since a redirect would have to keep the secret somewhere.
        return _webhook_page(request, created, WebhookForm.of(created), secret=secret)
    return _list_page(request, form)


def webhook(request: HttpRequest, pk: int) -> HttpResponse:
    shown = get_object_or_404(Webhook, pk=pk)
    if request.method != "POST":
        return _webhook_page(request, shown, WebhookForm.of(shown))
    form = WebhookForm.typed(request.POST)
    edit = Edit(shown, WebhookForm.texts_of, request.POST)
    with problems_to(form.add_problems), suppress(EditConflict), edit.saving(form.texts()):
        services.change_webhook(shown, **form.values(), user=user_of(request))
        messages.success(request, "The webhook is saved.")
        return redirect("pages:webhook", pk)
    if edit.has_conflict:
        form = WebhookForm(**form.texts() | edit.taken)
    return _webhook_page(request, get_object_or_404(Webhook, pk=pk), form, edit=edit)


@require_POST
def switch(request: HttpRequest, pk: int) -> HttpResponse:
    enabled = request.POST.get("to") == "on"
    services.change_webhook(get_object_or_404(Webhook, pk=pk), enabled=enabled, user=user_of(request))
    return redirect("pages:webhook", pk)


@require_POST
@never_cache
@transaction.atomic
def replace_secret(request: HttpRequest, pk: int) -> HttpResponse:
    lock(shown := get_object_or_404(Webhook, pk=pk))
    if request.POST.get("replaces") not in (None, digest_of(shown.sealed_secret)):
        messages.info(request, "The secret was replaced already. If you lack the new one, replace it again.")
        return redirect("pages:webhook", pk)
    secret = services.replace_secret(shown)
    shown.refresh_from_db()
    return _webhook_page(request, shown, WebhookForm.of(shown), secret=secret)


@require_POST
def send_test(request: HttpRequest, pk: int) -> HttpResponse:
    with outcome_as_message(request):
        services.send_test(get_object_or_404(Webhook, pk=pk))
    return redirect("pages:webhook", pk)


@require_POST
def send_again(request: HttpRequest, pk: int) -> HttpResponse:
    delivery = get_object_or_404(services.readable(Delivery.objects.all()), pk=pk)
    with outcome_as_message(request):
        services.send_again(delivery)
    return redirect("pages:webhook", delivery.webhook_id)


@require_POST
def delete(request: HttpRequest, pk: int) -> HttpResponse:
    services.delete_webhook(get_object_or_404(Webhook, pk=pk))
    messages.success(request, "The webhook is deleted.")
    return redirect("pages:webhooks")


def _list_page(request: HttpRequest, form: WebhookForm) -> HttpResponse:
    newest = services.readable(Delivery.objects.filter(webhook=OuterRef("pk"))).order_by("-id")
    listed = visible(Webhook.objects.select_related("project", "created_by")).annotate(
        last_status=Subquery(newest.values("status")[:1]), last_at=Subquery(newest.values("created_at")[:1])
    )
    return _page(request, "webhooks/list.html", form, webhooks=listed.order_by("-id"))


def _webhook_page(
    request: HttpRequest,
    shown: Webhook,
    form: WebhookForm,
    secret: str = "",
    edit: Edit[Webhook] | None = None,
) -> HttpResponse:
    page = paged(request, services.readable(shown.deliveries.order_by("-id")))
    log = [(each, json.dumps(json.loads(each.body), indent=2, ensure_ascii=False)) for each in page]
    is_changing = any(each.status == Delivery.Status.PENDING for each, _ in log)
    context = {"webhook": shown, "secret": secret, "page": page, "log": log, "is_changing": is_changing}
    context |= {
        "edit": edit or Edit(shown, WebhookForm.texts_of, {}),
        "replaces": digest_of(shown.sealed_secret),
    }
    return _page(request, "webhooks/detail.html", form, **context)


def _page(request: HttpRequest, template: str, form: WebhookForm, **context: Any) -> HttpResponse:
    context |= {"form": form, "hosts": settings.WEBHOOK_HOSTS}
    status = 409 if "edit" in context and context["edit"].has_conflict else 400 if form.has_problems else 200
    return render_page(request, template, context, status=status)
