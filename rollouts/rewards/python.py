"""A reward function that runs in a pool of sandboxed processes."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from rollouts.errors import InfrastructureError
from rollouts.images.content import text_of
from rollouts.images.references import images_in, references_in
from rollouts.rewards.base import Assignment, Reward
from rollouts.rewards.config import Component, PythonReward
from rollouts.sandbox.codebase import UsesCodebase
from rollouts.sandbox.program import Program
from rollouts.types import Message, Rollout, Score

# Imported before the pool forks, so that no call pays for it.
BUILTIN_IMPORTS = {"math": "import rollouts.rewards.math_answers", "json_schema": "import jsonschema"}


class RewardWithFiles(UsesCodebase, PythonReward):
    """What a job makes of a Python reward whose environment has files."""


@asynccontextmanager
async def open_function(
    config: Component, secrets: Mapping[str, str], printed_to: Path | None = None
) -> AsyncIterator[Reward]:
    """A user's function, or the function of `builtin` that has the component's kind as its name.

    What its calls print goes to the job's log, or else to the file `printed_to`.
    """
    if isinstance(config, PythonReward):
        code, function, keywords = config.code, config.entry_point()[0], {}
    else:
        code = f"from rollouts.rewards.builtin import {config.kind}\n{BUILTIN_IMPORTS.get(config.kind, '')}"
        function, keywords = config.kind, config.model_dump(exclude=set(Component.model_fields))
    options = {"function": function, "keywords": keywords, "printed_to": printed_to and str(printed_to)}
    label, host = f"Reward '{config.label}'", "rollouts.rewards.python_host"
    codebase = config._codebase if isinstance(config, RewardWithFiles) else None
    async with Program(label, host, code, options, config, secrets, codebase=codebase) as program:
        yield FunctionReward(program, config.concurrency, isinstance(config, PythonReward))


class FunctionReward:
    def __init__(self, program: Program, concurrency: int, takes_images: bool) -> None:
        self._program, self._takes_images = program, takes_images
        self.batched: bool = program.description["batched"]
        self._slots = asyncio.Semaphore(concurrency)

    async def score(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        together = self.batched and len(rollouts) > 1
        if together:
            with suppress(InfrastructureError):
                return await self._ask(assignment, rollouts)
        alone = await asyncio.gather(*(self._ask_or_fail(assignment, [rollout]) for rollout in rollouts))
        scores = [each[0] for each in alone]
        sound = [index for index, score in enumerate(scores) if not score.error]
        if together and len(sound) > 1:
            # Scoring alone has only found the rollouts at fault: the function may compare siblings.
            again = await self._ask_or_fail(assignment, [rollouts[index] for index in sound])
            for index, score in zip(sound, again, strict=True):
                scores[index] = score
        return scores

    async def _ask_or_fail(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        try:
            return await self._ask(assignment, rollouts)
        except InfrastructureError as error:
            return [Score(error=str(error))] * len(rollouts)

    async def _ask(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        task, views = assignment.row, [self._view(assignment, rollout) for rollout in rollouts]
        async with self._slots, self._program.process(reuse=True) as process:
            # A group's rollouts share their images, so each is sent once.
            images = set(images_in([task, views])) if self._takes_images else ()
            scores = await process.ask(
                "score",
                task=task,
                rollouts=views,
                images={image.sha256: image.url for image in images},
                progress={"global_step": assignment.step, "max_steps": assignment.total_steps},
            )
        return [Score(**score) for score in scores]

    def _view(self, assignment: Assignment, rollout: Rollout) -> dict[str, Any]:
        """What the function may see of a rollout."""
        opening, messages = _images_apart(assignment.opening), _images_apart(rollout.messages)
        # Worked turns in the prompt are not the model's doing. An agent may have begun otherwise.
        repeats = [each["role"] for each in messages[: len(opening)]] == [each["role"] for each in opening]
        following = messages[len(opening) :] if repeats and len(messages) > len(opening) else messages
        summary = {
            "stop_reason": rollout.stop_reason,
            "truncated": rollout.truncated,
            "output_ids": [token for call in rollout.calls for token in call.output_ids],
            "turns": len(rollout.calls),
            "replies": [call.messages[-1] for call in rollout.turns if call.messages],
            "tool_calls": [
                call.get("function", call) for each in following for call in each.get("tool_calls") or ()
            ],
            "state": rollout.info.get("state", {}),
            "info": rollout.info,
        }
        if not self.batched:
            return {"summary": summary, "completion": rollout.completion, "messages": messages}
        if assignment.plain_text:
            return {
                "summary": summary,
                "trl_prompt": assignment.row["prompt"],
                "trl_completion": rollout.completion,
            }
        following = list(dropwhile(lambda message: message["role"] != "assistant", following))
        if assignment.is_single_turn and len(following) == 1 and not following[0].get("tool_calls"):
            # TRL sets reasoning apart only where there are tools, and its rewards look for the tags in `content`.
            following = [{**following[0], "content": rollout.completion}]
        return {"summary": summary, "trl_prompt": opening, "trl_completion": following}


def _images_apart(messages: list[Message]) -> list[Message]:
    """`content` stays text, so that a reward which was written for text works on any conversation."""
    return [
        each | {"content": text_of(parts), "images": list(references_in(parts))}
        if isinstance(parts := each.get("content"), list) and any(references_in(parts))
        else each
        for each in messages
    ]
