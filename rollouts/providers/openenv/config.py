"""Settings for an OpenEnv server."""

from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from rollouts.prompts.templates import Template
from rollouts.providers.base import ProviderSettings
from rollouts.providers.openenv.seeds import MAX_TASKS


def _http_url(url: str) -> str:
    """Also takes the address of the server's websocket."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https", "ws", "wss") or not parts.hostname or parts.port == 0:
        raise ValueError("Give the server's address, such as http://127.0.0.1:8000.")
    if parts.username or parts.password or parts.query:
        raise ValueError("Give the address alone. A key belongs in a secret, named by api_key_secret.")
    path = parts.path.rstrip("/").removesuffix("/ws")
    return f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}{path}"


class OpenEnvSettings(ProviderSettings):
    kind: Literal["openenv"] = "openenv"
    needs_prompt: ClassVar[bool] = False
    has_tasks: ClassVar[bool] = True
    has_reward: ClassVar[bool] = True

    url: Annotated[str, AfterValidator(_http_url)]
    """Where the server is, such as `http://127.0.0.1:8000`."""
    mode: Literal["auto", "step", "mcp"] = "auto"
    """`step` sends each reply as an action; `mcp` offers the server's tools; `auto` reads its schema."""
    api_key_secret: str | None = None
    """The name of the environment's secret to send as a bearer token."""
    reset: dict[str, Any] = {}
    """Arguments for every `reset`, which is also given the row's columns and a `seed`."""
    action_field: str | None = None
    """The action's field that takes the reply. By default its single text field, if it has one."""
    json_actions: bool = False
    """Have the model write the whole action as JSON, even if it has a single text field."""
    observation_field: str | None = None
    """The observation's field to show the model. By default all that are not empty, except `metadata`."""
    observation_template: Template | None = None
    """Jinja over the observation's fields, in place of `observation_field`."""
    reward: Literal["sum", "last"] = "sum"
    """Whether an episode's score is the sum of its steps' rewards or the last of them."""
    default_reward: float = 0.0
    """The score of an episode in which no step gave a reward, as when every action was rejected."""
    on_exception: Literal["tell", "retry"] = "tell"
    """When a step or a tool raises: `tell` the model and score it, or `retry` the rollout as a server's fault."""
    max_turns: int = Field(8, ge=1, le=1000)
    """The most turns (replies of the model) in one rollout."""
    max_result_chars: int = Field(20_000, ge=1)
    """A longer observation or tool result is truncated, with a note that says so."""
    timeout: float = Field(60, gt=0, le=86_400)
    """Seconds that the server may take to answer one message."""
    capacity_timeout: float = Field(600, gt=0, le=86_400)
    """Seconds to wait for a server whose sessions are all taken by other clients."""
    tasks: int = Field(10_000, ge=1, le=MAX_TASKS)
    """Without a dataset: how many seeds to train on, or the most tasks to take from `split`."""
    held_out_tasks: int = Field(64, ge=0, le=MAX_TASKS)
    """Without a dataset: how many other seeds to evaluate on, or the most tasks to take from `eval_split`."""
    split: str | None = None
    """Without a dataset: train on this split of the server's own tasks, in place of seeds."""
    eval_split: str | None = None
    """The split to evaluate on, beside `split`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.observation_field and self.observation_template:
            raise ValueError("Give observation_field or observation_template, not both.")
        if self.action_field and self.json_actions:
            raise ValueError("Give action_field or json_actions, not both.")
        if self.eval_split and not self.split:
            raise ValueError("Give split too, since eval_split is set.")
        return self
