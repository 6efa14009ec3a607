"""The preflight's look at prompts, as the model's chat template renders them."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import median_high

from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange
from rollouts.chat.tool_calls import Tools
from rollouts.image_tokens import image_spans
from rollouts.images.references import images_in
from rollouts.prompts.tasks import Tasks
from rollouts.redaction import Redactor
from trainer.config import RunConfig
from trainer.preflight.report import Check, Problem, counted, excerpt, judged

MOST_TASKS = 500
"""Of each environment."""
MOST_WITH_IMAGES = 32
"""Of those, since each image goes through the processor."""


async def dataset_prompts(chat: ChatFormat, tasks: Tasks, tools: Tools, redact: Redactor) -> list[list[int]]:
    """Leaves out the tasks whose provider writes the first question itself."""
    chosen, with_images = tasks.subset(MOST_TASKS), set(tasks.with_images)
    pictured = [index for index in chosen if index in with_images]
    loaded = [
        (await tasks.load(index)).messages for index in pictured[:: 1 + len(pictured) // MOST_WITH_IMAGES]
    ]
    for image in images_in(loaded):
        await chat.images.prepare(image)

    def rendered() -> list[list[int]]:
        openings = [*loaded, *(tasks[index].messages for index in chosen if index not in with_images)]
        return [
            chat.render(redact(each), tools)
            for each in openings
            if any(turn["role"] == "user" for turn in each)
        ]

    return await asyncio.to_thread(rendered)


def image_tokens_in(prompts: Iterable[list[int]]) -> int:
    """The most that one has."""
    return max((sum(span.length for span in image_spans(each)) for each in prompts), default=0)


def _shown(chat: ChatFormat, ids: list[int]) -> str:
    """An image's hundreds of placeholders would leave no room for the text."""
    runs = [(is_image, list(run)) for is_image, run in groupby(ids, lambda each: each < 0)]
    return "".join(f"[{len(run)} image tokens]" if is_image else chat.decode(run) for is_image, run in runs)


def check_template(
    config: RunConfig,
    chat: ChatFormat,
    context: int,
    prompts: list[list[int]],
    episodes: Sequence[list[Exchange]] = (),
) -> Check:
    """Real first calls, once there are any, show what a provider adds to a task's prompt."""
    played = [episode[0].call.prompt_ids for episode in episodes if episode]
    if not (prompts or played):
        return Check("template", "skipped", "The provider writes its own prompts, and it made no call.")
    lengths = sorted(map(len, prompts or played))
    longest, room = max(map(len, prompts + played)), config.sampling.max_tokens
    full = sum(length >= context for length in lengths)
    raisable = "Raise or unset `engine.context_length`" if config.engine.context_length == context else ""
    roomier = raisable or "Choose a model with a longer context"
    shown = image_tokens_in(prompts + played)
    roomier += ", make images smaller by `processor_kwargs`" * bool(shown)
    findings = [Problem("warning", *warning) for warning in chat.warnings()]
    if full:
        findings.append(
            Problem(
                "failed" if full == len(lengths) else "warning",
                f"{full:,} of {counted(len(lengths), 'prompt')} fill the context, so they cannot be played.",
                f"{roomier}, or shorten or remove those tasks.",
            )
        )
    elif longest + room > context:
        findings.append(
            Problem(
                "warning",
                f"The longest prompt leaves {counted(context - longest, 'token')} for a reply, of {room:,} allowed.",
                f"{roomier}, shorten the prompt, or lower `sampling.max_tokens`.",
            )
        )
    if config.max_trace_tokens and longest >= config.max_trace_tokens:
        findings.append(
            Problem(
                "failed" if lengths[0] >= config.max_trace_tokens else "warning",
                f"A prompt of {longest:,} tokens leaves no reply within `max_trace_tokens`, so it is never trained.",
                "Raise or unset `max_trace_tokens`.",
            )
        )
    return judged(
        "template",
        f"The longest prompt has {counted(longest, 'token')}, and the context holds {context:,}."
        + f" Images take up to {counted(shown, 'token')} of a prompt." * bool(shown),
        findings,
        prompt=excerpt(_shown(chat, (played or prompts)[0])),
        prompts=len(lengths),
        median_tokens=median_high(lengths),
        longest_tokens=longest,
        reply_tokens=room,
        context_tokens=context,
    )
