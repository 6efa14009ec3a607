"""An environment's definition, and checks of it against a dataset's columns."""

import ast
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from rollouts.chat.call_filter import CallFilter
from rollouts.errors import InvalidInput
from rollouts.prompts.columns import VERL_ANSWER, column_of
from rollouts.prompts.templates import PROMPT_COLUMNS, TOOLS_COLUMN, Prompt, template_columns
from rollouts.providers.external.provider import ExternalConfig
from rollouts.providers.registry import ProviderConfig
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.rewards.config import EnvironmentReward, Judge, PythonReward, RewardConfig
from rollouts.rewards.python_host import BATCH_ARGUMENTS, ROLLOUT_ARGUMENTS
from rollouts.sandbox.codebase import ArchiveDigest, Files, is_unset
from rollouts.sandbox.config import FunctionNode
from rollouts.schema import Settings


class EnvironmentSpec(Settings):
    """An environment's settings, apart from its datasets."""

    prompt: Prompt | None = None
    """How a row becomes the opening messages."""
    provider: ProviderConfig = SingleTurnConfig()
    """What plays a task."""
    rewards: list[RewardConfig] = Field([], max_length=32, validate_default=True)
    """The components whose weighted sum is a rollout's reward."""
    files: Files = Field({}, exclude_if=is_unset)
    """Files that rewards, tools, agents and verifiers can read and import. A `requirements.txt` is installed."""
    files_archive: ArchiveDigest | None = Field(None, exclude_if=is_unset)
    """The hash of uploaded folders and binary files, which lie beside `files`. A run file's `files` sets it."""
    hidden_columns: list[str] = []
    """Columns that rewards and verifiers see, and an agent or its tools do not. `a.b` hides a nested value."""
    rollout_timeout: float = Field(1800, gt=0, le=604_800)
    """Seconds after which a rollout times out and is left without a reward."""
    max_concurrency: int = Field(256, ge=1, le=10_000)
    """The most rollouts in flight at once."""
    retries: int = Field(3, ge=0, le=20)
    """How many times a rollout is retried after an infrastructure failure."""
    retry_seconds: float = Field(1.0, gt=0, le=60)
    """The pause before the first retry. It doubles each time, up to a minute."""
    max_error_rate: float = Field(0.5, ge=0, le=1)
    """The run stops once more than this share of the last 64 rollouts failed, after their retries."""
    train_calls: CallFilter = CallFilter()

    @field_validator("rewards")
    @classmethod
    def _with_the_providers_score(
        cls, rewards: list[RewardConfig], info: ValidationInfo
    ) -> list[RewardConfig]:
        listed = any(isinstance(reward, EnvironmentReward) for reward in rewards)
        if (provider := info.data.get("provider")) and listed and not provider.has_reward:
            raise ValueError(
                f"Provider '{provider.kind}' gives no score here, so remove the reward 'environment'."
            )
        return [*rewards, EnvironmentReward()] if provider and provider.has_reward and not listed else rewards

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.rollout_timeout <= (needed := self.provider.longest_seconds):
            problem = f"It must be above the {needed:g} s that the agent and its verifier may take together."
            raise InvalidInput({"rollout_timeout": problem})
        labels = [reward.label for reward in self.rewards]
        for index, reward in enumerate(self.rewards):
            if reward.label in labels[:index]:
                raise InvalidInput(
                    {
                        f"rewards.{index}.name": f"Two rewards are named '{reward.label}'. Give each its own name."
                    }
                )
            if isinstance(reward, Judge):
                try:
                    template_columns(reward.rubric)
                except ValueError as error:
                    raise InvalidInput({f"rewards.{index}.rubric": str(error)}) from None
        return self

    def warnings(self) -> list[str]:
        if isinstance(self.provider, ExternalConfig) and self.rollout_timeout <= self.provider.claim_seconds:
            return [
                "rollout_timeout is not above claim_seconds, so the episodes of an agent that is killed time out "
                "unscored before they can be offered again."
            ]
        return []

    def check_columns(self, columns: Sequence[str], dataset: str) -> None:
        """Refuses a definition that reads a column which the dataset lacks. Runs none of the user's code."""
        known = f"Its columns are: {', '.join(columns[:40])}."
        columns = [*columns, *self.respellings(columns)]
        problems = {}
        has_prompt = (self.prompt and self.prompt.user) or set(PROMPT_COLUMNS) & set(columns)
        # Images alone are a prompt, unless they would take the place of one that the provider writes.
        if self.provider.needs_prompt != bool(self.prompt and self.prompt.images) and not has_prompt:
            problems["prompt.user"] = (
                f"Write a prompt, since dataset '{dataset}' has no 'messages' or 'prompt' column. {known}"
            )
        for field, column, alternatives in self._columns_read():
            is_nested = field.endswith((".column", "hidden_columns", "prompt.images")) and column_of(
                column, columns
            )
            if column not in columns and not is_nested:
                guess = difflib.get_close_matches(column.lower(), [*columns, *alternatives], n=1)
                hint = f"Did you mean '{guess[0]}'?" if guess else known
                if VERL_ANSWER.partition(".")[0] in columns and field.endswith(".column"):
                    hint = f"Did you mean '{VERL_ANSWER}'?"
                if alternatives:
                    hint += f" Besides columns, this reward may name: {', '.join(alternatives)}."
                problems[field] = f"Dataset '{dataset}' has no column '{column}'. {hint}"
        if problems:
            raise InvalidInput(problems)

    def answer_columns(self) -> list[str]:
        """Those with which built-in rewards compare a reply."""
        return [column for field, column, _ in self._columns_read() if field.endswith(".column")]

    def respellings(self, columns: Sequence[str]) -> dict[str, str]:
        """For each name that it reads and that one column has only in another case, that column."""
        wanted = {*PROMPT_COLUMNS, TOOLS_COLUMN, *(column for _, column, _ in self._columns_read())}
        alike = {
            name: [column for column in columns if column.casefold() == name.casefold()]
            for name in sorted(wanted - set(columns))
        }
        return {name: found[0] for name, found in alike.items() if len(found) == 1}

    def respelled(self, row: dict[str, Any]) -> dict[str, Any]:
        """A whole row, also under the names by which this environment reads it."""
        return row | {name: row[column] for name, column in self.respellings(list(row)).items()}

    def _columns_read(self) -> Iterator[tuple[str, str, Sequence[str]]]:
        """The setting, the column that it reads, and what else might have been meant."""
        prompt = self.prompt or Prompt()
        templates = {f"prompt.{role}": text for role, text in prompt.templates().items()}
        # Only `sft` reads it, and only of the rows that it trains on.
        templates.pop("prompt.assistant", None)
        yield from (("prompt.images", column, ()) for column in prompt.images)
        for index, reward in enumerate(self.rewards):
            if isinstance(reward, Judge):
                templates[f"rewards.{index}.rubric"] = reward.rubric
            elif isinstance(reward, PythonReward):
                yield from ((f"rewards.{index}.code", *found) for found in _columns_in_code(reward))
            elif column := getattr(reward, "column", None):
                yield f"rewards.{index}.column", column, ()
        for field, template in templates.items():
            yield from ((field, column, ()) for column in sorted(template_columns(template)))
        yield from (("hidden_columns", column, ()) for column in self.hidden_columns)


def _columns_in_code(reward: PythonReward) -> Iterator[tuple[str, Sequence[str]]]:
    """Columns that the function is sure to need: required arguments, and `task["name"]` with no guard."""
    _, function = reward.entry_point()
    if not isinstance(function, FunctionNode) or function.decorator_list:
        return
    positional, keywords = function.args.args, function.args.kwonlyargs
    required = positional[: len(positional) - len(function.args.defaults)]
    required += [
        each for each, default in zip(keywords, function.args.kw_defaults, strict=True) if not default
    ]
    names = {argument.arg for argument in positional + keywords}
    offered = BATCH_ARGUMENTS if names & {"completions", "completion_ids"} else ROLLOUT_ARGUMENTS
    yield from ((argument.arg, offered) for argument in required if argument.arg not in offered)

    nodes = list(ast.walk(function))
    rebound = any(isinstance(n, ast.Name) and n.id == "task" and isinstance(n.ctx, ast.Store) for n in nodes)
    if "task" not in names or rebound or any(isinstance(node, ast.Try) for node in nodes):
        return
    mentions = Counter(node.value for node in nodes if isinstance(node, ast.Constant))
    reads: Counter[str] = Counter()
    for node in nodes:
        match node:
            case ast.Subscript(value=ast.Name(id="task"), slice=ast.Constant(value=str(key)), ctx=ast.Load()):
                reads[key] += 1
    # A key that is also mentioned elsewhere may be tested for or assigned there.
    yield from ((key, ()) for key, count in reads.items() if count == mentions[key])
