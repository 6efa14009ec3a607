"""The preflight's look at prompts, as the model's chat template renders them."""

from collections.abc import Sequence
from statistics import median_high

from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange
from rollouts.chat.tool_calls import Tools
from rollouts.prompts.tasks import Tasks
from rollouts.redaction import Redactor
from trainer.config import RunConfig
from trainer.preflight.report import Check, Problem, counted, excerpt, judged

MOST_TASKS = 500
"""Of each environment."""


def dataset_prompts(chat: ChatFormat, tasks: Tasks, tools: Tools, redact: Redactor) -> list[list[int]]:
    """Leaves out the tasks whose provider writes the first question itself."""
    openings = (redact(tasks[index].messages) for index in tasks.subset(MOST_TASKS))
    return [chat.render(each, tools) for each in openings if any(turn["role"] == "user" for turn in each)]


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
        f"The longest prompt has {counted(longest, 'token')}, and the context holds {context:,}.",
        findings,
        prompt=excerpt(chat.decode((played or prompts)[0])),
        prompts=len(lengths),
        median_tokens=median_high(lengths),
        longest_tokens=longest,
        reply_tokens=room,
        context_tokens=context,
    )
