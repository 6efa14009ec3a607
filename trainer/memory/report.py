"""A plan with its remedies, as the launch form, REST and the preflight show it."""

import functools
from typing import Any

from trainer.config import RunConfig
from trainer.memory.needs import (
    GIB,
    USUAL,
    Device,
    Workload,
    base_weights_on,
    context_of,
    lengths,
    precision_on,
)
from trainer.memory.plan import plan_memory
from trainer.memory.remedies import Changes, remedies
from trainer.memory.shape import ModelShape


def memory_report(
    config: RunConfig,
    model: ModelShape,
    device: Device,
    teacher: ModelShape | None = None,
    work: Workload = USUAL,
) -> dict[str, Any]:
    planned = functools.partial(plan_memory, model=model, device=device, teacher=teacher, work=work)
    plan, (prompt, trace) = planned(config), lengths(config, model, work)
    found = [] if plan.fits else remedies(config, device, trace, context_of(config, model), planned)
    name = device.name or ("GPU" if device.kind == "cuda" else "machine")
    return {
        "device": device.kind,
        "device_name": name,
        "available_bytes": device.memory_bytes,
        "planned_bytes": plan.peak,
        "fits": plan.fits,
        "weights_fit": not plan.is_hopeless,
        "summary": f"The plan is {plan.peak / GIB:.1f} GiB, of the {name}'s {device.memory_bytes / GIB:.1f} GiB.",
        "parameters": model.parameters,
        "engine": plan.engine,
        "precision": precision_on(config, device),
        "base_weights": base_weights_on(config, device) if config.lora else "float32",
        "prompt_tokens": prompt,
        "trace_tokens": trace,
        "loads": [
            {"title": each.title, "bytes": each.total, "fits": each.fits, "parts": _listed(each.parts)}
            for each in plan.loads
        ],
        "remedies": [
            {"settings": changes, "text": _worded(changes), "planned_bytes": after.peak}
            for changes, after in found
        ],
    }


def _listed(parts: dict[str, int]) -> list[dict[str, Any]]:
    return [{"name": name, "bytes": size} for name, size in parts.items()]


def _worded(changes: Changes) -> str:
    *others, last = (
        f"`{name}: {'null' if value is None else str(value).lower()}`" for name, value in changes.items()
    )
    return f"{', '.join(others)} and {last}" if others else last
