"""What a prompt preview's subprocess does. It loads a model's tokenizer, and not its weights."""

import asyncio
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.gateway.server import Gateway
from rollouts.modeling.files import WANTED, model_folder
from rollouts.modeling.loading import adapter_base, chat_format, context_length_of, is_adapter
from rollouts.providers.base import Resources
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.providers.tools import Tools, ToolsConfig
from webapp.environments.lengths import Ruler
from webapp.environments.models import PromptPreview
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import tasks_of
from webapp.jobs.lease import Lease


def perform(lease: Lease[PromptPreview], secrets: Secrets) -> bool:
    preview = PromptPreview.objects.get(pk=lease.job_id)
    revision = preview.revision
    spec = EnvironmentSpec.model_validate(revision.spec)
    lease.update(phase="Loading the tokenizer")
    folder = _tokenizer_folder(preview.model)
    chat = chat_format(folder, preview.model)
    while is_adapter(folder):
        folder = adapter_base(folder)
    window = preview.context_length or context_length_of(folder)
    tools = asyncio.run(_tools_of(spec, secrets[0]))
    lease.update(phase="Measuring the prompts")
    ruler = Ruler(chat, window, preview.max_tokens)
    result: dict[str, Any] = {"context_length": window}
    for name, dataset in (("training", revision.dataset), ("held_out", revision.eval_dataset)):
        tasks = tasks_of(dataset, spec)
        result[name] = ruler.measure(tasks, tools) if tasks else None
    lease.update(result=redactor_of(secrets)(result))
    return True


def _tokenizer_folder(model: str) -> Path:
    if not Path(model).expanduser().is_dir() and not model.startswith(("/", ".", "~")):
        wanted = [pattern for pattern in WANTED if pattern != "*.safetensors"]
        try:
            model = snapshot_download(model, allow_patterns=wanted, ignore_patterns=["*/*"])
        except (OSError, ValueError) as error:
            raise CoppiceError(
                f"Model '{model}' was not found: it is no folder on the worker, and the Hugging Face hub did not "
                f"provide it. Check the name, or set HF_TOKEN on the worker if it is private or gated.\n\n{error}"
            ) from None
    return model_folder(model)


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
