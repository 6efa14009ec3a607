"""A pack's loss terms as tensors, in chunks whose logits are of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.algorithm.packing import Pack


@dataclass(frozen=True)
class Chunk:
    """The terms that some nodes predict. All but `nodes` have an entry for each term."""

    nodes: slice
    """A range of `LossInputs.nodes`."""
    rows: Tensor
    """Which of those nodes predicts the term."""
    ids: Tensor
    sampler_logprobs: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    advantages: Tensor
    weights: Tensor
    rollouts: Tensor


class LossInputs:
    """One term for each sampled token of each sample."""

    def __init__(self, pack: Pack, device: torch.device, dtype: torch.dtype) -> None:
        nodes, rows = np.unique(pack.predictors(), return_inverse=True)
        order = np.argsort(rows, kind="stable")
        self.nodes = torch.from_numpy(nodes).to(device)
        """The distinct nodes that need logits."""
        self._rows = rows[order]
        calls = [sample.call for sample in pack.samples]
        lengths = [len(call.output_ids) for call in calls]

        def tensor(values: Any, dtype: torch.dtype) -> Tensor:
            return torch.from_numpy(values[order]).to(device, dtype)

        def of_tokens(name: str, dtype: torch.dtype) -> Tensor:
            values = [value for call in calls for value in getattr(call, name)]
            return tensor(np.array(values) if values else np.zeros((len(rows), 0)), dtype)

        def of_samples(name: str, dtype: torch.dtype) -> Tensor:
            return tensor(np.repeat([getattr(sample, name) for sample in pack.samples], lengths), dtype)

        self._columns = {
            "ids": of_tokens("output_ids", torch.long),
            "sampler_logprobs": of_tokens("logprobs", dtype),
            "top_ids": of_tokens("top_ids", torch.long),
            "top_logprobs": of_tokens("top_logprobs", dtype),
            "advantages": of_samples("advantage", dtype),
            "weights": of_samples("weight", dtype),
            "rollouts": of_samples("rollout", torch.long),
        }

    def chunks(self, max_nodes: int) -> Iterator[Chunk]:
        for start in range(0, len(self.nodes), max_nodes):
            terms = slice(*np.searchsorted(self._rows, [start, start + max_nodes]))
            rows = torch.from_numpy(self._rows[terms] - start).to(self.nodes.device)
            columns = {name: column[terms] for name, column in self._columns.items()}
            yield Chunk(slice(start, start + max_nodes), rows, **columns)
