"""The settings of the `openreward` provider."""

from typing import ClassVar, Literal

from pydantic import Field

from rollouts.providers.base import ProviderSettings


class OpenRewardSettings(ProviderSettings):
    kind: Literal["openreward"] = "openreward"
    needs_prompt: ClassVar[bool] = False
    has_tasks: ClassVar[bool] = True
    has_reward: ClassVar[bool] = True
    url: str = Field(pattern=r"^https?://\S+$")
    """The server's base URL, such as `http://127.0.0.1:8080`."""
    environment: str | None = None
    """Which of the server's environments to train on. Needed only where it has several."""
    split: str | None = None
    """Without a dataset: the split to train on. By default, the first of type `train`."""
    held_out_split: str | None = None
    """Without a dataset: the split to evaluate on. By default, the first of type `validation`, or else `test`."""
    max_tasks: int = Field(100_000, ge=1)
    """The most tasks to take from the start of a split."""
    reward: Literal["sum", "last"] = Field("last", exclude_if=lambda value: value == "last")
    """Whether a rollout's score is the last reward that a tool gave, or the sum of them."""
    default_reward: float | None = 0.0
    """The score of a rollout in which no tool gave a reward. Null leaves it without one."""
    on_exception: Literal["tell", "retry"] = "tell"
    """When a tool raises: `tell` the model and score it, or `retry` the rollout as a server's fault."""
    max_turns: int = Field(16, ge=1, le=1000)
    """The most turns (replies of the model) in one rollout."""
    max_result_chars: int = Field(20_000, ge=1)
    """A longer tool result is truncated, with a note that says so."""
    timeout: float = Field(300, gt=0, le=86_400)
    """Seconds that one request may take, such as a tool call or a session's setup."""
    api_key_secret: str | None = None
    """The name of the environment's secret that holds the server's key, sent as `X-API-Key`."""
    session_secrets: list[str] = []
    """Names of the environment's secrets to hand to each session, such as a grader's key."""
