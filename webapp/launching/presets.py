"""Settings to start from. Each says what it rests on, since none was tuned for anyone's own task."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from webapp.pages.schema_forms import flatten

SUGGESTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNTUNED = "A starting point that was not tuned or measured. Run a preflight first."


class Preset(NamedTuple):
    name: str
    title: str
    purpose: str
    basis: str
    config: dict[str, Any]


_ALL = [
    Preset(
        "trial",
        "Quick trial",
        "Three small steps, on a CPU",
        "It shows that a run works from end to end, and is too short to learn anything.",
        {
            "model": SUGGESTED_MODEL,
            "steps": 3,
            "groups_per_step": 2,
            "group_size": 4,
            "sampling": {"max_tokens": 32},
            "eval": {"tasks": 8},
        },
    ),
    Preset(
        "short-answers",
        "Short answers",
        "A label or a word, on a CPU",
        "Replies of 8 tokens, as in the tutorial and the single-turn example. Longer answers are cut off.",
        {"model": SUGGESTED_MODEL, "sampling": {"max_tokens": 8}, "eval": {"tasks": 64}},
    ),
    Preset(
        "lora",
        "LoRA",
        "An adapter for 1.5B, on a GPU",
        UNTUNED,
        {
            "model": "Qwen/Qwen2.5-1.5B-Instruct",
            "device": "cuda",
            "precision": "bfloat16",
            "steps": 200,
            "groups_per_step": 16,
            "sampling": {"max_tokens": 512},
            "optimizer": {"learning_rate": 2e-5},
            "lora": {},
            "eval": {"tasks": 256, "every": 25},
            "checkpoints": {"every": 25},
        },
    ),
    Preset(
        "reasoning",
        "Reasoning",
        "Long replies, on a large GPU",
        UNTUNED,
        {
            "model": "Qwen/Qwen3-1.7B",
            "device": "cuda",
            "precision": "bfloat16",
            "steps": 300,
            "groups_per_step": 16,
            "sampling": {"max_tokens": 4096},
            "optimizer": {"learning_rate": 1e-6, "warmup_steps": 10},
            "flat_groups": "refill",
            "token_budget": 8192,
            "gradient_checkpointing": True,
            "eval": {"tasks": 128, "every": 50, "temperature": 0.6},
            "checkpoints": {"every": 50},
        },
    ),
]
PRESETS = {preset.name: preset for preset in _ALL}


def with_preset(typed: Mapping[str, str], preset: Preset) -> tuple[dict[str, str], list[str]]:
    """The form's texts with the preset's in place of the earlier preset's, and the settings where the user's won."""
    earlier = PRESETS.get(typed.get("preset", ""))
    given = flatten(earlier.config if earlier else {"model": SUGGESTED_MODEL}, "config")
    offered = flatten(preset.config, "config")
    # A section's switch is on whatever its text, and a section has an entry only in a preset.
    own = {name: text for name, text in typed.items() if text and given.get(name) not in (text, "{}")}
    if "config.epochs" in own:
        offered.pop("config.steps", None)
    kept = [name for name in own if offered.get(name, own[name]) not in (own[name], "{}")]
    blank = {name: "" for name in typed if not name.startswith("config.")}
    return blank | offered | own, [name.removeprefix("config.") for name in kept]
