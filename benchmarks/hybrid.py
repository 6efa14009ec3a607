"""A routing step on hybrid models of SmolLM2's size, beside a Llama's. All have random weights."""

import asyncio
import tempfile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.bare import train
from benchmarks.speed.work import Work
from rollouts.modeling.files import model_folder
from rollouts.modeling.loading import load_tokenizer

SHAPE = {
    **{"vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "tie_word_embeddings": True},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "eos_token_id": 2},
}
# Each has its family's mix of layers, and as many of them as come nearest to 135M parameters.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"num_hidden_layers": 30},
    "qwen3_5_text": {
        "num_hidden_layers": 26,
        **{"linear_num_key_heads": 4, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
        "rope_parameters": {
            "rope_type": "default",
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
        },
    },
    "lfm2": {
        "num_hidden_layers": 28,
        "full_attn_idxs": list(range(2, 28, 3)),
        "block_auto_adjust_ff_dim": False,
    },
}
COLUMNS = ["Model", "Parameters", "Seconds a step", "Sampling", "Learning", "Against the Llama"]


def main(tasks: Path, steps: int = 6) -> None:
    work = Work.load("routing", tasks).without_flat_groups()
    tokenizer = load_tokenizer(model_folder(name := work.config["model"], weights=False), name)
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    baseline = None
    for kind, settings in MODELS.items():
        with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
            torch.manual_seed(0)
            module = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SHAPE, **settings))
            module.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            config = work.config | {"model": folder, "steps": 1 + steps, "max_staleness": 0}
            measured = asyncio.run(train(config, work.environment, work.rows))
        seconds = [step["step_seconds"] for step in measured]
        baseline = baseline or fmean(seconds)
        phases = (
            fmean(step["phase_seconds"][name] for step in measured) for name in ("sampling", "learning")
        )
        cells = [
            f"{module.num_parameters() / 1e6:.0f}M",
            f"{fmean(seconds):.2f} ± {stdev(seconds) / steps**0.5:.2f}",
            *(f"{each:.2f}" for each in phases),
            f"{fmean(seconds) / baseline:.2f}x",
        ]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
