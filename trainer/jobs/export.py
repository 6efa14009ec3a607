"""Packs a checkpoint for use elsewhere, once a fresh load of it has matched the checkpoint."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, is_adapter
from rollouts.modeling.loading import load_module, load_tokenizer
from rollouts.modeling.trust import is_trusted
from trainer.learner.checkpoints import OPTIMIZER_FILE
from trainer.store.manifest import read_manifest

TOLERANCE = 1e-3
CHECK_PROMPT = [
    {"role": "user", "content": "Name three trees that grow back from a stump, and add 17 to 25."}
]


def export_checkpoint(
    checkpoint: Path, archive: Path, *, merged: bool, card: str, report: Callable[[str], None]
) -> float:
    """Writes a zip file. Returns the largest difference in logprobs that the comparison found."""
    name = read_manifest(checkpoint).model
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        folder = Path(scratch) / "model"
        report("Writing the model")
        tokenizer = load_tokenizer(checkpoint, name)
        if merged and is_adapter(checkpoint):
            load_module(checkpoint, name).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        else:
            shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns(f"{OPTIMIZER_FILE}*"))
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        report("Reloading and comparing")
        gap = _compare(checkpoint, tokenizer, folder, name)
        report("Packing")
        partial = Path(scratch) / archive.name
        with zipfile.ZipFile(partial, "w") as packed:  # Not compressed: weights barely shrink.
            for path in sorted(folder.rglob("*")):
                packed.write(path, path.relative_to(folder))
        partial.rename(archive)
    return gap


def _compare(checkpoint: Path, tokenizer: Any, exported: Path, name: str) -> float:
    ids = _probe_ids(tokenizer)
    if _probe_ids(AutoTokenizer.from_pretrained(exported, trust_remote_code=is_trusted(exported))) != ids:
        raise CoppiceError(
            "The export's tokenizer or chat template gives other tokens than the checkpoint's."
        )
    gap = (_logprobs(exported, name, ids) - _logprobs(checkpoint, name, ids)).abs().max().item()
    if not gap <= TOLERANCE:
        raise CoppiceError(
            f"The export's logprobs differ from the checkpoint's by {gap:.2g}, so it was discarded."
        )
    return gap


def _probe_ids(tokenizer: Any) -> list[int]:
    text = tokenizer.apply_chat_template(CHECK_PROMPT, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


@torch.no_grad()
def _logprobs(folder: Path, name: str, ids: list[int]) -> Tensor:
    """By the libraries' own code, as a user would load it. An adapter is left unmerged, as it was trained."""
    if is_adapter(folder):
        from peft import PeftModel

        model = PeftModel.from_pretrained(load_module(adapter_base(folder), name), folder)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, trust_remote_code=is_trusted(folder)
        )
    logprobs: Tensor = model.eval()(input_ids=torch.tensor([ids])).logits.log_softmax(-1)
    return logprobs
