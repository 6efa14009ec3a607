"""What the preflight's real steps say about precision, memory and time."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from rollouts.engines.vllm.install import vllm_python
from rollouts.modeling.device import device_kind, prefers_bfloat16
from trainer.config import RunConfig
from trainer.memory.needs import GIB, USUAL, Device, Workload
from trainer.memory.reading import fetch_shape, teacher_shape
from trainer.memory.report import memory_report
from trainer.preflight.report import Check, Problem, counted, judged

EXACT_GAP, ROUNDED_GAP, BROKEN_GAP = 1e-3, 0.05, 0.3
"""Mean gaps in nats: the most for float32, the most for 16 bits, and where the two hold different models."""
TIGHT_SHARE = 0.85
LONG_SECONDS = 24 * 3600
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_logprobs(config: RunConfig, gaps: Sequence[float], *, is_vllm: bool, bfloat16: bool) -> Check:
    gap, findings = max(gaps), []
    expected = ROUNDED_GAP if is_vllm or bfloat16 else EXACT_GAP
    if gap > expected:
        remedies = ["`precision: float32`"] if bfloat16 else []
        remedies += (
            ["`engine.vllm.kv_cache_dtype: auto`"] if config.engine.vllm.kv_cache_dtype != "auto" else []
        )
        if is_vllm and not config.lora:  # Its LoRA kernels for a GPU take only 16 bits.
            remedies.append("`engine.vllm.dtype: float32`")
        remedies.append("`engine.kind: torch`" if is_vllm else "another model")
        findings.append(
            Problem(
                "failed" if gap > BROKEN_GAP else "warning",
                f"Rounding explains no more than {expected:g}. The loss would take the rest for a change of policy.",
                f"Try {', or '.join(remedies)}.",
            )
        )
    summary = f"With the same weights, sampler and learner differ by {gap:.2g} nats a token on average."
    return judged("logprobs", summary, findings, gap=gap, expected_below=expected)


def memory_room(device: torch.device) -> int:
    """The bytes that this process could have: what it holds, and what nothing else does."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    room: int = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    with contextlib.suppress(OSError, ValueError):  # No container, or one without a limit.
        return min(room, int(CONTAINER_LIMIT.read_text()))
    return room


def plan_here(config: RunConfig, work: Workload = USUAL) -> dict[str, Any]:
    """The memory plan on this job's device. It downloads no weights."""
    model, teacher = fetch_shape(config.model), teacher_shape(config)
    if device_kind(config.device) == "cpu":
        return memory_report(config, model, Device("cpu", memory_room(torch.device("cpu"))), teacher, work)
    card, count = torch.cuda.get_device_properties(0), torch.cuda.device_count()
    has_bfloat16 = prefers_bfloat16(torch.device("cuda"))
    gpu = Device("cuda", card.total_memory, card.name, count, bool(vllm_python()), has_bfloat16)
    return memory_report(config, model, gpu, teacher, work)


def check_plan(config: RunConfig, plan: dict[str, Any]) -> Check:
    """Only weights that cannot fit end the trial. The rest of the plan rests on lengths that it assumes."""
    if plan["weights_fit"]:
        return Check("memory", "running", plan["summary"], _plan_warnings(config, plan))
    problem = "The weights, with any gradients and optimizer state, exceed the device. None were downloaded."
    return judged("memory", plan["summary"], [Problem("failed", problem, memory_advice(config, plan))])


def _plan_warnings(config: RunConfig, plan: dict[str, Any] | None) -> list[Problem]:
    if not plan or plan["fits"]:
        return []
    problem = f"By the plan, the whole run does not fit with sequences of {plan['trace_tokens']:,} tokens."
    return [Problem("warning", problem, memory_advice(config, plan))]


def memory_advice(config: RunConfig, plan: dict[str, Any] | None = None) -> str:
    if plan and plan["remedies"]:
        return f"Set {'; or '.join(each['text'] for each in plan['remedies'])}."
    if plan and not plan["fits"]:
        return "Choose a smaller model, shorter sequences, or a device with more memory."
    unset = [f"`{name}`" for name in ("gradient_checkpointing", "lora") if not getattr(config, name)]
    first = f"Set {' or '.join(unset)}, lower" if unset else "Lower"
    return f"{first} `token_budget` or `engine.cache_tokens`, or choose a smaller model."


def check_memory(
    config: RunConfig,
    peak: int,
    room: int,
    device: str,
    token_budget: int,
    plan: dict[str, Any] | None = None,
) -> Check:
    findings = _plan_warnings(config, plan)
    if token_budget < config.token_budget:
        problem = f"Memory ran out, and the step fitted only with micro-batches of {token_budget:,} tokens."
        findings.append(Problem("warning", problem, f"Set `token_budget: {token_budget}`."))
    if peak > TIGHT_SHARE * room:
        problem = "That leaves little room for longer replies."
        findings.append(Problem("warning", problem, memory_advice(config, plan)))
    where = "GPU" if device == "cuda" else "machine"
    summary = (
        f"A step peaked at {peak / GIB:.1f} GiB, of the {room / GIB:.1f} GiB that the {where} has for it."
    )
    return judged("memory", summary, findings, peak_bytes=peak, available_bytes=room, device=device)


def check_time(
    config: RunConfig, groups: int, phases: dict[str, float], tasks: int, held_out: Sequence[int]
) -> Check:
    """`phases` are the seconds of a warm step of `groups` groups. `held_out` counts each environment's tasks."""
    scaled = {name: seconds * config.groups_per_step / groups for name, seconds in phases.items()}
    step = sum(scaled.values())
    per_rollout = (step - scaled["learning"]) / (config.groups_per_step * config.group_size)
    evaluated = sum(min(count, config.eval.tasks or count) for count in held_out) * config.eval.samples
    evaluation, every = evaluated * per_rollout, config.eval.every
    steps: float = config.total_steps(tasks) or math.inf
    if config.max_minutes:  # The run's clock counts evaluations too.
        steps = min(steps, 60 * config.max_minutes / (step + (evaluation / every if every else 0)))
    steps = math.ceil(steps)
    evaluations = 1 + (math.ceil(steps / every) if every else 1) if evaluated else 0
    training, evaluating = steps * step, evaluations * evaluation
    findings = []
    if evaluating > training:
        problem = f"Evaluations would take {_roughly(evaluating)}, which is longer than training."
        findings.append(Problem("warning", problem, "Set `eval.tasks`, or raise `eval.every`."))
    if training + evaluating > LONG_SECONDS and not config.max_minutes:
        advice = "If that is not meant, set `max_minutes`, or lower `steps` or `sampling.max_tokens`."
        findings.append(Problem("warning", "The run would take more than a day.", advice))
    summary = f"About {_roughly(training + evaluating)} for {counted(steps, 'step')}"
    summary += f" and {counted(evaluations, 'evaluation')}" if evaluations else ""
    summary += ", scaled from one timed step."
    if groups < config.groups_per_step or config.max_staleness or config.placement == "separate":
        summary += " Larger batches and sampling ahead may shorten it."
    if config.flat_groups == "refill":
        summary += " Refilled groups will lengthen it."
    return judged(
        "time",
        summary,
        findings,
        total_seconds=training + evaluating,
        steps=steps,
        step_seconds=step,
        phase_seconds=scaled,
        evaluation_seconds=evaluating,
    )


def _roughly(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(max(1, round(seconds)), "second")
