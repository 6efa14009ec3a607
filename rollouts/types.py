"""The nouns of the system, from a task to a scored group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:  # Rewards import this in users' interpreters, which may lack Pillow.
    from rollouts.images.image import Image

Row: TypeAlias = dict[str, Any]
Message: TypeAlias = dict[str, Any]
"""A chat message as chat templates take it: `role`, `content`, and perhaps `tool_calls` or `name`."""

FinishReason: TypeAlias = Literal["stop", "length"]
StopReason: TypeAlias = Literal[
    "stop", "length", "max_turns", "context_full", "agent_timeout", "timeout", "error"
]
OPENED_REASONING = "opened_reasoning"
"""A key of `Rollout.info`: the prompt ended in a think tag, under a template that keeps reasoning in the content."""


@dataclass(frozen=True)
class Task:
    """One row of a dataset, with its prompt rendered."""

    index: int
    row: Row
    """The row, less the environment's hidden columns."""
    messages: list[Message]
    hidden: Row = field(default_factory=dict)
    """The hidden columns, for verifying. Never show them to the model or its agent."""
    seed: int = 0
    """The same for all rollouts of a group, so that they meet the same world."""
    held_out: bool = False
    """Whether it is played for an evaluation."""


@dataclass(frozen=True)
class ToolCall:
    """A tool that the model asked for. `error` says why the request could not be read, if it could not."""

    name: str
    arguments: dict[str, Any]
    error: str | None = None
    id: str | None = field(default=None, compare=False)
    """Only where the model writes one itself, as Mistral's do."""


@dataclass(frozen=True)
class Reply:
    """What the model answered. Append `message` to the conversation to go on."""

    text: str
    message: Message
    tool_calls: list[ToolCall]
    finish_reason: FinishReason


@dataclass(frozen=True)
class Outcome:
    """How a provider's episode ended."""

    messages: list[Message]
    stop_reason: StopReason = "stop"
    info: dict[str, Any] = field(default_factory=dict)
    """Anything that rewards should see, as JSON values."""
    reward: float | None = None
    """The environment's own score, which becomes the reward component `environment`."""
    turn_rewards: Sequence[float | None] = ()
    """One for each trained call, in order. They are added to `reward`."""
    turn_states: Sequence[str | None] = ()
    """Likewise, the state in which each began. `credit: turn` compares the turns of a group that share one."""


@dataclass
class Call:
    """One generation, exactly as it was sampled. The per-token lists are as long as `output_ids`."""

    prompt_ids: list[int]
    output_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    top_ids: list[list[int]] = field(default_factory=list)
    """The sampler's likeliest tokens at each position; empty unless the loss needs them."""
    top_logprobs: list[list[float]] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    trained: bool = True
    """False when the call is kept out of the loss."""
    parent: int | None = None
    """The index, among its rollout's calls, of the call that this one continues."""
    messages: list[Message] = field(default_factory=list)
    """For reading only: the messages that this call added to its parent's, with the reply last."""
    tools: list[dict[str, Any]] | None = None
    """For reading only: the tool schemas that it was offered. None if they are its parent's, or not recorded."""
    is_turn: bool = True
    """False for a side call, or a reply that nobody received. Unlike `trained`, it never changes afterwards."""
    state: str | None = None
    """The provider's name for the state in which the turn began."""
    reward: float | None = None
    """The turn's own, over all components."""
    advantage: float | None = None
    """Under `credit: turn`. Otherwise it is the rollout's."""
    images: "Mapping[str, Image]" = field(default_factory=dict, repr=False)
    """By hash, all that the prompt shows, its parent's too. `image_tokens.py` says how their ids are made."""

    @property
    def ids(self) -> list[int]:
        return self.prompt_ids + self.output_ids


@dataclass
class Score:
    """One reward component's verdict on one rollout. With no value and no error, it does not apply."""

    value: float | None = None
    error: str | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """Extra columns to show with the rollout, such as a judge's reasoning."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Extra numbers to average and chart for each step."""
    weight: float = field(default=1.0, compare=False)
    """Its component's weight, which the scorer fills in."""
    turns: list[float | None] = field(default_factory=list)
    """The parts of `value` that single turns earned, if any did."""


@dataclass
class Rollout:
    """One attempt at a task."""

    calls: list[Call]
    messages: list[Message] = field(default_factory=list)
    completion: str = ""
    """The last reply's text."""
    stop_reason: StopReason = "stop"
    info: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)
    reward: float | None = None
    """None when the rollout is unscored."""
    error: str | None = None
    advantage: float | None = None
    seconds: float = 0.0
    retries: int = 0
    """How often it was played again after a fault of its environment."""
    own_score: Score = field(default_factory=Score, compare=False)
    """The provider's score, until the scorer has made it a component."""
    crashes: dict[str, str] = field(default_factory=dict)
    """The crashes of its agent, verifier and tools that did not keep it from being scored: a message by cause."""

    @property
    def output_tokens(self) -> int:
        return sum(len(call.output_ids) for call in self.calls)

    @property
    def turns(self) -> list[Call]:
        return [call for call in self.calls if call.is_turn]

    @property
    def truncated(self) -> bool:
        return self.stop_reason in ("length", "context_full")


@dataclass
class Group:
    """The rollouts of one task."""

    task: int
    rollouts: list[Rollout]
    id: int = 0
    """Given by the store. Groups of an evaluation have none."""
    environment: int = 0
    """Its environment's place among the run's."""

    @property
    def oldest_version(self) -> int | None:
        return min(self._versions(), default=None)

    @property
    def newest_version(self) -> int | None:
        return max(self._versions(), default=None)

    def _versions(self) -> set[int]:
        return {version for rollout in self.rollouts for call in rollout.calls for version in call.versions}
