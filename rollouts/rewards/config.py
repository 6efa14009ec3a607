"""The settings of every kind of reward component."""

import ast
import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, field_validator, model_validator

from rollouts.sandbox.config import FunctionNode, Limits, PythonCode, public_definitions, top_level_names

GENERAL_RUBRIC = (
    "What counts most is whether the assistant did what it was asked, correctly. Claiming success is not success. "
    "Give partial credit for real progress. Where results are equally good, prefer fewer wasted words and steps."
)


class Component(Limits):
    kind: str
    name: str = Field("", max_length=80, pattern=r"^[^\x00-\x1f]*$")
    """Its name in charts. The kind, unless set."""
    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """Its weight in the total reward. With 0 it is charted but does not affect training."""
    concurrency: int = Field(16, ge=1, le=1024)
    """How many calls of it may run at once."""

    @property
    def label(self) -> str:
        return self.name or self.kind


class PythonReward(Component):
    """Your own reward function, plain or async. TRL's reward functions work too."""

    kind: Literal["python"] = "python"
    code: PythonCode
    """Defines `reward`, whose arguments may be `completion`, `task`, `messages` and `rollout`."""
    function: str | None = None
    """The function to call, where it is not `reward` and several could be meant."""

    @model_validator(mode="after")
    def _has_function(self) -> Self:
        self.entry_point()
        return self

    def entry_point(self) -> tuple[str, ast.stmt]:
        """The reward function's name, and the statement that defines it."""
        names = top_level_names(self.code)
        functions = list(public_definitions(self.code))
        likely = [name for name in functions if _names_a_reply(names[name])] or functions
        guesses = ["reward", *(name for name in functions if name == self.name), *likely[: len(likely) == 1]]
        for name in [self.function] if self.function else guesses:
            if name in names:
                return name, names[name]
        hint = f" Set `function` to one of: {', '.join(functions)}." if functions else ""
        raise ValueError(
            f"Reward '{self.label}' defines no function named '{self.function or 'reward'}'.{hint}"
        )


def _names_a_reply(node: ast.stmt) -> bool:
    arguments = node.args.args + node.args.kwonlyargs if isinstance(node, FunctionNode) else []
    return any(argument.arg in ("completion", "completions", "completion_ids") for argument in arguments)


class ExactMatch(Component):
    """1 if the reply equals a column, outer whitespace aside; else 0."""

    kind: Literal["exact_match"] = "exact_match"
    column: str = "answer"
    """The column with the right answer, or a list of right answers. `a.b` reaches into a nested value."""
    ignore_case: bool = False
    """Whether case is ignored."""


class Regex(Component):
    """1 if the reply contains a match; else 0."""

    kind: Literal["regex"] = "regex"
    pattern: str = Field(max_length=10_000)
    """A Python regular expression."""
    column: str | None = None
    """If set, the last match's first group (or all of it, without groups) must equal this column."""
    ignore_case: bool = False
    """Whether case is ignored."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"The pattern does not compile: {error}.") from None
        return pattern


class Math(Component):
    """1 if math-verify finds the reply's answer equal to a column; else 0. None if it cannot read the column."""

    kind: Literal["math"] = "math"
    column: str = "answer"
    """The column with the right answer, such as `reward_model.ground_truth`. Text up to a `####` is skipped."""


class ThinkFormat(Component):
    """1 if the reply is one closed think block and then an answer; else 0."""

    kind: Literal["think_format"] = "think_format"
    opened_by_template: bool = False
    """Whether the chat template writes the opening tag. A run finds that out by itself; the bench does not."""


class JsonSchema(Component):
    """1 if the reply, or its one code fence, is JSON that fits a schema; else 0."""

    kind: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any]
    """The JSON Schema. References to other documents are not followed."""

    @field_validator("json_schema")
    @classmethod
    def _is_valid(cls, schema: dict[str, Any]) -> dict[str, Any]:
        import jsonschema  # Slow to import, and seldom needed.

        try:
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"This is no valid JSON Schema: {error.message}.") from None
        except (OverflowError, RecursionError) as error:
            raise ValueError(f"This is no valid JSON Schema: {error}.") from None
        except (TypeError, AttributeError):
            raise ValueError("This is no valid JSON Schema: $schema must be a URL.") from None
        return schema


class LengthPenalty(Component):
    """0 up to `free_tokens` sampled tokens, then falling linearly to -1 at `max_tokens`."""

    kind: Literal["length_penalty"] = "length_penalty"
    free_tokens: int = Field(ge=0)
    """The length that costs nothing."""
    max_tokens: int = Field(ge=1)
    """The length at which the penalty reaches -1."""

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        if self.free_tokens >= self.max_tokens:
            raise ValueError("free_tokens must be less than max_tokens.")
        return self


class Judge(Component):
    """LLM-as-a-judge: another model grades the reply from 0 to 10, scaled to 0 to 1. Its reasoning is stored."""

    kind: Literal["judge"] = "judge"
    url: str = Field(pattern=r"^https?://\S+$")
    """The base URL of an OpenAI-compatible server, such as `http://127.0.0.1:8001/v1`."""
    model: str
    """The model to ask for."""
    rubric: str = Field(max_length=100_000)
    """What to look for: a Jinja template over the row."""
    api_key_secret: str | None = None
    """The name of the environment's secret that holds the server's key."""
    max_tokens: int = Field(1024, ge=1)
    """The most tokens that the judge may write."""
    timeout: float = Field(120, gt=0, le=86_400)
    """Seconds that one verdict may take, retries included. Waits that the server asks for do not count."""
    show_images: bool = Field(True, exclude_if=lambda shows: shows)
    """Whether it is sent the images of the conversation and the rubric. Turn it off for a text-only judge."""


class GroupJudge(Judge):
    """A judge that grades a group's rollouts side by side, as ART's RULER does. It needs no answer key."""

    kind: Literal["group_judge"] = "group_judge"  # type: ignore[assignment]
    rubric: str = Field(GENERAL_RUBRIC, max_length=100_000)
    """What to look for: a Jinja template over the row."""
    max_tokens: int = Field(4096, ge=1)
    """The most tokens that the judge may write for a whole group."""
    timeout: float = Field(300, gt=0, le=86_400)
    """Seconds that one verdict may take, retries included. Waits that the server asks for do not count."""


class RewardModel(Component):
    """A Hugging Face model for sequence classification: a reward model's logit, or the probability of a label."""

    kind: Literal["reward_model"] = "reward_model"
    model: str = Field(min_length=1, max_length=500, pattern=r"^[^\x00-\x1f]+$")
    """A name on the Hugging Face hub, or a folder on the worker."""
    revision: str | None = Field(None, pattern=r"^[0-9a-f]{40}$")
    """The commit to load from the hub, in full. Unless set, the newest when a job starts."""
    class_label: str | None = Field(None, min_length=1, max_length=500)
    """For a classifier: the label whose probability is the score, such as `POSITIVE`."""
    input: Literal["auto", "conversation", "pair", "reply"] = "auto"
    """What it reads. `auto` is the `reply` for a classifier, else the `conversation` if it has a chat template."""
    max_tokens: int | None = Field(None, ge=8, le=10_000_000)
    """The longest input, in tokens. The model's own limit, unless this is lower."""
    overlong: Literal["unscored", "keep_start", "keep_end"] = "unscored"
    """What becomes of a longer input: its rollout is left unscored, or it is truncated."""
    device: Literal["cpu", "auto"] = "cpu"
    """`auto` shares the job's first GPU if it has one, in memory that the memory plan does not count."""
    timeout: float = Field(300, gt=0, le=86_400)
    """Seconds that one group may take before the model's process is killed."""
    memory_mb: int = Field(8192, ge=64)
    """The most memory that its weights may take, in MiB. A larger model is refused before it is downloaded."""
    concurrency: int = Field(1, ge=1, le=1024)
    """How many CPU threads it computes with."""


class EnvironmentReward(Component):
    """The provider's own score, such as a verifier's. It is added automatically; list it to change its weight."""

    kind: Literal["environment"] = "environment"


RewardConfig: TypeAlias = Annotated[
    PythonReward
    | ExactMatch
    | Regex
    | Math
    | ThinkFormat
    | JsonSchema
    | LengthPenalty
    | Judge
    | GroupJudge
    | RewardModel
    | EnvironmentReward,
    Field(discriminator="kind"),
]
