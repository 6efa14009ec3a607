"""Computes packs that hang from trunks. A trunk goes forward before its first pack, and backward after its last.

The packs see its keys, values and states as leaves of their own graphs, where their gradients add up.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from rollouts.modeling.carry import Carry
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.vision import PromptImages
from trainer.algorithm.batch import Sample
from trainer.algorithm.packing import Pack, Trunk

HIDDEN = "hidden states"


@dataclass
class _Open:
    outputs: dict[Hashable, Tensor]
    leaves: dict[Hashable, Tensor]
    packs_left: int


class OpenTrunks:
    """Of one model, with or without gradients."""

    def __init__(self) -> None:
        self._open: dict[Trunk, _Open] = {}

    def hidden(self, model: LanguageModel, pack: Pack) -> Tensor:
        """[slots, width], the trunks' included. Call `release` once it has been backpropagated."""
        above: list[dict[Hashable, Tensor]] = []
        for trunk in pack.trunk.chain if pack.trunk else ():
            if trunk not in self._open:
                carry = Carry(above[:], is_trunk=True)
                own = model.hidden(trunk.tokens, [trunk.path], shown=[_shown(trunk.sample)], carry=carry)
                outputs = carry.take_left() | {HIDDEN: own}
                leaves = {name: _leaf(each) for name, each in outputs.items()}
                self._open[trunk] = _Open(outputs, leaves, trunk.packs)
            above.append(self._open[trunk].leaves)
        if not pack.tokens:  # Its calls all end within the trunks.
            return torch.cat([each[HIDDEN] for each in above])
        carry = Carry(above, is_trunk=False)
        own = model.hidden(pack.tokens, pack.paths, shown=list(map(_shown, pack.samples)), carry=carry)
        return carry.extended(HIDDEN, own)

    def release(self, pack: Pack) -> None:
        for trunk in reversed(pack.trunk.chain if pack.trunk else []):
            self._open[trunk].packs_left -= 1
            if not self._open[trunk].packs_left:
                _backward(self._open.pop(trunk))


def _shown(sample: Sample) -> PromptImages:
    return PromptImages.of(sample.call.prompt_ids, sample.call.images)


def _leaf(output: Tensor) -> Tensor:
    """With a gradient it is at least float32, or the sum over many packs would round."""
    if not output.requires_grad:
        return output
    return output.detach().to(torch.promote_types(output.dtype, torch.float32)).requires_grad_()


def _backward(trunk: _Open) -> None:
    found = {name: leaf.grad for name, leaf in trunk.leaves.items() if leaf.grad is not None}
    if found:
        outputs = [trunk.outputs[name] for name in found]
        gradients = [each.to(output.dtype) for each, output in zip(found.values(), outputs, strict=True)]
        torch.autograd.backward(outputs, gradients)
