"""Starts prompt previews, for pages and the API alike."""

from typing import Any

from django.db import transaction

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config.run import ModelSettings
from webapp.accounts.models import User
from webapp.environments.models import PromptPreview, Revision
from webapp.jobs.dispatch import WAITING
from webapp.projects import audit
from webapp.runs.chat_settings import inherited_chat_settings
from webapp.runs.code import check_model
from webapp.workers.scheduler import schedule_soon


@transaction.atomic
def start_preview(
    revision: Revision,
    *,
    model: str,
    max_tokens: int,
    context_length: int | None = None,
    user: User,
    **chat: Any,
) -> PromptPreview:
    """`chat` may hold `chat_template`, `chat_template_kwargs`, `processor_kwargs` and `tool_call_format`."""
    if not (revision.dataset_id or revision.eval_dataset_id):
        raise InvalidInput(
            {"environment": "It has no dataset: its provider gives the tasks when a run starts."}
        )
    if context_length and max_tokens >= context_length:
        raise InvalidInput({"max_tokens": "It must be below the context length, which includes the prompt."})
    project_id = revision.environment.project_id
    given = {**inherited_chat_settings({"model": model}, project_id), **chat}
    parsed = parse(ModelSettings, {"model": model, **given})
    check_model(model, parsed.chat_template, project_id, user)
    preview = PromptPreview.objects.create(
        project_id=project_id,
        name=revision.environment.name,
        created_by=user,
        phase=WAITING,
        revision=revision,
        model=model,
        chat_template=parsed.chat_template or "",
        chat_template_kwargs=parsed.chat_template_kwargs,
        processor_kwargs=parsed.processor_kwargs,
        tool_call_format=parsed.tool_call_format,
        max_tokens=max_tokens,
        context_length=context_length,
    )
    schedule_soon()
    return audit.note("create", preview)
