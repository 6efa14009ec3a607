"""A checkpoint is prompted as it was trained, unless its user says otherwise."""

from typing import Any

from webapp.runs.code import checkpoint_at
from webapp.runs.models import Checkpoint

CHAT_SETTINGS = ("chat_template", "chat_template_kwargs", "tool_call_format", "processor_kwargs")


def chat_settings_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those that its run has set."""
    trained = checkpoint.run.config
    return {name: trained[name] for name in CHAT_SETTINGS if trained.get(name) not in (None, {}, "auto")}


def inherited_chat_settings(
    config: Any, project_id: int, checkpoint: Checkpoint | None = None
) -> dict[str, Any]:
    """Those that the run of `checkpoint`, or of the checkpoint that `model` names, had set."""
    if not isinstance(config, dict):
        return {}
    origin = checkpoint or checkpoint_at(str(config.get("model")), project_id)
    return chat_settings_of(origin) if origin else {}


def with_chat_settings(config: Any, project_id: int, checkpoint: Checkpoint | None = None) -> Any:
    inherited = inherited_chat_settings(config, project_id, checkpoint)
    return {**inherited, **config} if inherited else config
