"""What a prompt preview's subprocess does. It loads a model's tokenizer, and not its weights."""

import asyncio
from typing import Any

from rollouts.environment import EnvironmentSpec
from rollouts.gateway.server import Gateway
from rollouts.modeling.files import model_folder
from rollouts.modeling.loading import chat_format, context_length_of
from rollouts.providers.base import Resources
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.providers.tools import Tools, ToolsConfig
from webapp.environments.lengths import Ruler
from webapp.environments.models import PromptPreview
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import runnable_spec, tasks_of
from webapp.jobs.lease import Lease


def perform(lease: Lease[PromptPreview], secrets: Secrets) -> bool:
    preview = PromptPreview.objects.get(pk=lease.job_id)
    revision = preview.revision
    spec = EnvironmentSpec.model_validate(revision.spec)
    if isinstance(spec.provider, ToolsConfig):  # No other code is run.
        spec = runnable_spec(revision.spec, preview.project_id, secrets[0], lease)
    lease.update(phase="Loading the tokenizer")
    folder = model_folder(preview.model, weights=False)
    chat = chat_format(
        folder,
        preview.model,
        preview.chat_template or None,
        preview.chat_template_kwargs,
        preview.tool_call_format,
        preview.processor_kwargs,
    )
    window = preview.context_length or context_length_of(folder)
    tools = asyncio.run(_tools_of(spec, secrets[0]))
    lease.update(phase="Measuring the prompts")
    ruler = Ruler(chat, window, preview.max_tokens)
    result: dict[str, Any] = {"context_length": window, "warnings": list(map(" ".join, chat.warnings()))}
    for name, dataset in (("training", revision.dataset), ("held_out", revision.eval_dataset)):
        tasks = tasks_of(dataset, spec)
        result[name] = asyncio.run(ruler.measure(tasks, tools)) if tasks else None
    lease.update(result=redactor_of(secrets)(result))
    return True


async def _tools_of(spec: EnvironmentSpec, secrets: dict[str, str]) -> list[dict[str, Any]] | None:
    """The schemas that every first prompt holds. None where each row brings its own."""
    if isinstance(spec.provider, SingleTurnConfig):
        return None
    if not isinstance(spec.provider, ToolsConfig):
        return []

    async def log(notice: str) -> None:
        print(notice)

    async with Gateway() as gateway, spec.provider.open(Resources(gateway, secrets, log)) as provider:
        assert isinstance(provider, Tools)
        return provider.schemas
