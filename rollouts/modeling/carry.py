"""What passes over one tree hand down to each other, with their gradients."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor


class Carry:
    """One pass's link to the trunks above it, and to the passes below it if it is a trunk itself.

    Each tensor is named by its layer, since gradient checkpointing goes through the layers again, and backwards.
    """

    def __init__(self, above: Sequence[Mapping[Hashable, Tensor]], *, is_trunk: bool) -> None:
        self._above, self.is_trunk = above, is_trunk
        self._left: dict[Hashable, Tensor] | None = {} if is_trunk else None

    @property
    def has_trunk(self) -> bool:
        return bool(self._above)

    def extended(self, name: Hashable, own: Tensor) -> Tensor:
        """For what has a row for each node: the trunks' rows, and then these."""
        self.leave(name, own)
        return torch.cat([*(each[name].to(own.dtype) for each in self._above), own]) if self._above else own

    def state(self, name: Hashable, empty: Tensor) -> Tensor:
        """What the nearest trunk left."""
        return self._above[-1][name].to(empty.dtype) if self._above else empty

    def leave(self, name: Hashable, tensor: Tensor) -> None:
        if self._left is not None:
            self._left[name] = tensor

    def take_left(self) -> dict[Hashable, Tensor]:
        """For good: a checkpointed graph refers to this object, and no garbage collector could part the two."""
        left, self._left = self._left or {}, None
        return left
