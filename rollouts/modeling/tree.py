"""One forward pass over a prefix tree, and the places at which transformers' layers call into it.

Layers pass unknown keywords down, so `tree=` reaches the three functions through which tokens meet: attention, a
short convolution, and the gated delta rule. Any family that is built of those takes a tree.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import ACT2FN

from rollouts.modeling.attention import KeyValueStore, Path, TreeAttention, layer_window
from rollouts.modeling.carry import Carry
from rollouts.modeling.flex import FlexTree
from rollouts.modeling.recurrence import StateStore, TreeRecurrence

IMPLEMENTATION = "coppice_tree"


class Cache(KeyValueStore, Protocol):
    @property
    def states(self) -> StateStore: ...


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    width: int
    is_plain: bool
    """With neither sinks nor capped scores."""


class Tree:
    def __init__(
        self,
        paths: Sequence[Path],
        device: torch.device,
        cache: Cache | None = None,
        *,
        flex: bool = False,
        ahead: NDArray[np.int64] | None = None,
        carry: Carry | None = None,
    ) -> None:
        self._ahead, self.carry = ahead, carry or Carry([], is_trunk=False)
        self._paths, self._device, self._cache, self._flex = paths, device, cache, flex
        depths = np.concatenate([np.arange(path.fresh, len(path.slots)) for path in paths])
        self.positions = torch.from_numpy(depths).to(device)
        self.attended: list[AttentionShape] = []
        self.convolutions: list[nn.Module] = []
        self.delta_rules = 0
        """These three say which layers have come here."""
        self.visits: Counter[nn.Module] = Counter()

    @functools.cached_property
    def attention(self) -> Any:
        return (
            FlexTree(self._paths, self._device)
            if self._flex and self._ahead is None
            else TreeAttention(self._paths, self._device, self._cache, self._ahead)
        )

    @functools.cached_property
    def recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(
            self._paths, self._device, self.carry, self._cache.states if self._cache else None
        )


def route_recurrences(model: nn.Module) -> None:
    """transformers has a registry for attention only. For the other two, each family's file has its own copy."""
    routes: dict[str, Callable[..., Any]] = {
        "causal_conv1d_forward": _convolution,
        "torch_chunk_gated_delta_rule": _delta_rule,
    }
    for source in {type(each).__module__ for each in model.modules()}:
        functions = vars(sys.modules[source])
        for name, ours in routes.items():
            if name in functions and not isinstance(functions[name], functools.partial):
                functions[name] = functools.partial(_routed, ours, functions[name])


def _routed(
    ours: Callable[..., Any], own: Callable[..., Any], *args: Any, tree: Tree | None = None, **kwargs: Any
) -> Any:
    return ours(tree, own, *args, **kwargs) if tree else own(*args, **kwargs)


def _convolution(
    tree: Tree,
    own: Any,
    layer: nn.Conv1d,
    inputs: Tensor,
    cache: None,
    index: int,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    """Of [1, channels, nodes]."""
    if layer.dilation != (1,):
        raise NotImplementedError("its convolutions are dilated")
    tree.convolutions.append(layer)
    tree.visits[layer] += 1
    outputs = tree.recurrence.convolve(("convolution", layer), inputs[0].T, layer.weight[:, 0].T)
    outputs = outputs if layer.bias is None else outputs + layer.bias
    return (ACT2FN[activation](outputs) if activation else outputs).to(inputs.dtype).T[None]


def _delta_rule(
    tree: Tree,
    own: Any,
    *inputs: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise NotImplementedError("its delta rule takes keys that are not normalised")
    tree.delta_rules += 1
    # It has no module of its own, and follows its layer's convolution.
    name = ("delta rule", *tree.convolutions[-1:])
    with torch.autocast(g.device.type, enabled=False):  # The state gathers rounding errors over a whole row.
        rows = [each[0] for each in (*inputs, g, beta)]
        return tree.recurrence.delta_rule(name, own, rows)[None], None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree: Tree, **options: Any
) -> tuple[Tensor, None]:
    if "sliding_window" in options:
        window = options["sliding_window"]
    else:  # It is left to the mask.
        window = layer_window(module.config, module.layer_idx) if hasattr(module, "config") else None
    given = {"cap": options.get("softcap"), "sinks": options.get("s_aux")}
    extras = {name: each for name, each in given.items() if each is not None}
    tree.attended.append(AttentionShape(query.shape[1], key.shape[1], query.shape[3], not extras))
    tree.visits[module] += 1
    if tree.carry.has_trunk or tree.carry.is_trunk:
        key, value = (
            tree.carry.extended((name, module), each[0].transpose(0, 1)).transpose(0, 1)[None]
            for name, each in (("keys", key), ("values", value))
        )
    return tree.attention.attend(query, key, value, options.get("scaling"), window, **extras), None


AttentionInterface.register(IMPLEMENTATION, _attention)
