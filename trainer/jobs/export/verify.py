"""Compares an export with its checkpoint, so that a wrong one is discarded."""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from rollouts.chat.format import ChatFormat
from rollouts.chat.template import TemplateRefusal
from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, attach_adapter, is_adapter, trained_on, widen_module
from rollouts.modeling.architecture import read_config
from rollouts.modeling.language_model import TOLERATED_ROUNDINGS, off_by_rounding
from rollouts.modeling.loading import load_module, load_tokenizer
from rollouts.modeling.trust import is_trusted
from rollouts.types import Message
from trainer.jobs.export.lineage import Lineage

LEAST_TOLERANCE = 1e-3
PROMPT: list[Message] = [
    {"role": "user", "content": "Name three trees that grow back from a stump, and add 17 to 25."}
]
_PARAMETERS = {"type": "object", "properties": {"tree": {"type": "string", "description": "Its name."}}}
TOOL = {"type": "function", "function": {"name": "cut", "description": "Cuts it.", "parameters": _PARAMETERS}}


class Reference:
    """The checkpoint's logprobs of every token at every place of one prompt, in float32 arithmetic."""

    def __init__(self, checkpoint: Path, name: str, chat: ChatFormat) -> None:
        self._ids = torch.tensor([chat.render(PROMPT, [])])
        module = _as_trained(checkpoint, name)
        self.expected = self.logprobs(module)
        with module.get_input_embeddings().register_forward_hook(off_by_rounding):
            self._tolerance = max(LEAST_TOLERANCE, TOLERATED_ROUNDINGS * self.gap(self.logprobs(module)))

    def logprobs(self, module: Any) -> Tensor:
        logprobs: Tensor = module.eval()(input_ids=self._ids, use_cache=False).logits.log_softmax(-1)
        return logprobs

    def gap(self, logprobs: Tensor) -> float:
        return (logprobs - self.expected).abs().max().item()

    def check(self, module: Any, expected: Tensor) -> Tensor:
        found = self.logprobs(module)
        if not (gap := (found - expected).abs().max().item()) <= self._tolerance:
            raise CoppiceError(
                f"The export's logprobs differ from the checkpoint's by {gap:.2g}, so it was discarded."
            )
        return found

    def check_and_round(self, module: Any, weights: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
        """Gives what a right cast computes. A cast may move logprobs far, so its gap alone would excuse any fault."""
        exact = self.check(module, self.expected)
        if dtype == torch.float32:
            return exact
        for weight in weights:
            weight.copy_(rounded := weight.to(dtype))
            if rounded.isinf().any():
                raise CoppiceError(f"Some weights are too large for {dtype}. Choose another dtype.")
        return self.logprobs(module)


def load_alone(*arguments: Any, **options: Any) -> Any:
    """A model that has been dropped may still hold its memory through a cycle."""
    gc.collect()
    return load_module(*arguments, **options)


def check_tokenizer(folder: Path, checkpoint: Path, lineage: Lineage, chat: ChatFormat) -> None:
    exported = AutoTokenizer.from_pretrained(
        folder, config=read_config(lineage.base), trust_remote_code=is_trusted(folder)
    )
    if exported.get_vocab() != load_tokenizer(checkpoint, lineage.name).get_vocab():
        raise CoppiceError(
            f"Model '{lineage.name}' has another tokenizer than the checkpoint: its folder has changed since the run."
        )
    for tools in ([], [TOOL]):
        try:
            expected = chat.render(PROMPT, tools)
        except TemplateRefusal:  # Then it was not trained on such a prompt.
            continue
        text = exported.apply_chat_template(
            PROMPT, tools=tools or None, add_generation_prompt=True, tokenize=False
        )
        if exported.encode(text, add_special_tokens=False) != expected:
            raise CoppiceError(
                "The export's tokenizer or chat template gives other tokens than the checkpoint's."
            )


def _as_trained(checkpoint: Path, name: str) -> Any:
    """Its adapter is left unmerged."""
    if not is_adapter(checkpoint):
        return load_module(checkpoint, name)
    base = load_module(adapter_base(checkpoint), name, base_weights=trained_on(checkpoint))
    return attach_adapter(widen_module(base), checkpoint)
