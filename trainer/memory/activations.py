"""The memory of one pass through a model: what it keeps for the backward pass, and what it holds only briefly."""

from dataclasses import dataclass

from rollouts.modeling.limits import TILE_LIMITS, WIDENED_AT_ONCE
from trainer.memory.shape import FORMAT_BYTES, Attention, Layer, ModelShape

DELTA_RULE_VALUES = 20
"""The float32 tensors of a token's value width that the chunked delta rule keeps, its squares and states included."""
SCORE_COPIES = 4
"""Of attention's scores at once, where no fused kernel computes it."""


@dataclass(frozen=True)
class Pass:
    model: ModelShape
    device: str
    base_weights: str
    size: int
    """The bytes of a value in the products: 2 under mixed precision."""
    tokens: int
    depth: int
    """The longest sequence among them."""
    prompt: int = 0
    trunk: int = 0
    """The tokens among them that are held for further micro-batches."""
    trains_all: bool = False
    trained_share: float = 0.0
    """Of the linear layers' inputs, which only a trained or adapted layer keeps."""

    def kept(self, *, recomputed: bool) -> int:
        """Until the backward pass."""
        layers = sum(
            count * (4 * self.model.width if recomputed else self._kept_by(layer))
            for layer, count in self.model.layers
        )
        # The final norm's input, and the hidden states with their gradients.
        return int(self.tokens * (layers + 3 * 4 * self.model.width)) + self._masks()

    def carried(self) -> int:
        """A trunk's keys and values, their float32 gradients, and under mixed precision their float32 copies."""
        widths = sum(
            count * layer.attention.key_width for layer, count in self.model.layers if layer.attention
        )
        return self.trunk * 2 * widths * (self.size + 4 + 4 * (self.size == 2))

    def rounded_copies(self, layer: Layer) -> int:
        """Of float32 matrices under mixed precision. Experts' are made again for the backward pass."""
        routed = layer.experts.weights.matrices if layer.experts else 0
        return 2 * (layer.weights.matrices - routed) if self.size < FORMAT_BYTES[self.base_weights] else 0

    def working(self, *, recomputed: bool = False) -> int:
        """For the largest layer: its values or their gradients, and both while it is computed again."""
        return max(
            int(self.tokens * (1 + recomputed) * self._kept_by(layer) + self._routed(layer) * self.tokens)
            + (1 + self.trains_all) * (self._widened(layer) + self.rounded_copies(layer))
            + self._scores(layer.attention)
            for layer, _ in self.model.layers
        )

    def head_copy(self) -> int:
        """The output head, or the part of it in hand, in the format of the products."""
        head, held = self.model.vocabulary * self.model.width, max(2, FORMAT_BYTES[self.base_weights])
        if held == self.size:
            return 0
        return self.size * (head if held > self.size else min(head, WIDENED_AT_ONCE[self.device]))

    def _kept_by(self, layer: Layer) -> float:
        """For each token."""
        values = layer.inner_width * (2.0 if layer.is_fused else 3.0)
        exact = layer.normed_width
        distinct_inputs = self.model.width * (2 if layer.inner_width else 1) + layer.inner_width
        if attention := layer.attention:
            values += 2 * attention.key_width * self._key_copies(attention)
            values += attention.query_width * (2 if attention.is_plain else 1)
            distinct_inputs += attention.query_width
            if self.model.is_eager and not self.model.takes_tree:
                values += attention.heads * self.depth
                exact += attention.heads * self.depth * (self.size == 2)
        if recurrence := layer.recurrence:
            values += recurrence.channels * (1 if recurrence.state else 3)
            values += recurrence.channels * recurrence.kernel * self.trains_all
            exact += DELTA_RULE_VALUES * recurrence.value_width
            distinct_inputs += recurrence.value_width or recurrence.channels
        if layer.experts:
            exact += self.model.width
        # Under mixed precision each linear layer rounds its input for itself.
        values += self.trained_share * (
            layer.input_width if self.size == 2 else min(layer.input_width, distinct_inputs)
        )
        return 4 * exact + self.size * values + (0 if self._is_converted else self._routed(layer))

    @property
    def _is_converted(self) -> bool:
        return FORMAT_BYTES[self.base_weights] != self.size

    def _routed(self, layer: Layer) -> int:
        """The bytes of a token's values in its experts."""
        if not (experts := layer.experts):
            return 0
        width, inner = self.model.width, experts.inner_width
        return self.size * experts.per_token * (4 * inner + width + self.trains_all * (inner + width))

    def _widened(self, layer: Layer) -> int:
        """Experts are converted a layer at a time, and other matrices a part at a time."""
        if not self._is_converted:
            return 0
        if layer.experts:  # NF4's codes are gathered first.
            matrices = layer.experts.weights.matrices
            return int(matrices * (self.size + FORMAT_BYTES["nf4"] * (self.base_weights == "nf4")))
        return self.size * min(WIDENED_AT_ONCE[self.device], self.model.width * max(layer.inner_width, 1))

    @property
    def _tile(self) -> int:
        """The nodes of the deepest one."""
        return min(self.tokens, max(TILE_LIMITS[self.device][1], self.depth // 4))

    @property
    def _mean_depth(self) -> int:
        return (self.prompt + self.depth) // 2

    @property
    def _mean_slots(self) -> int:
        """What a tile attends to: its ancestors and itself."""
        return min(self.tokens, self._mean_depth + self._tile)

    def _is_tiled(self, attention: Attention) -> bool:
        is_flex = self.device == "cuda" and self.size == 2 and attention.is_plain and not self.trunk
        return self.model.takes_tree and not is_flex

    def _key_copies(self, attention: Attention) -> float:
        """Each tile has its own copy of its ancestors' keys and values, whatever the window."""
        if not self._is_tiled(attention):
            return 1
        return self._mean_slots / min(self.tokens, max(TILE_LIMITS[self.device][1], self._mean_depth // 4))

    def _masks(self) -> int:
        """One set for each window. On a GPU it has a row for each query head of a key head."""
        kinds = {
            (each.window, each.heads // each.key_heads if self.device == "cuda" else 1)
            for layer, _ in self.model.layers
            if (each := layer.attention) and self._is_tiled(each)
        }
        return self.size * self.tokens * self._mean_slots * sum(stacked for _, stacked in kinds)

    def _scores(self, attention: Attention | None) -> int:
        if not attention or attention.is_plain or not self.model.takes_tree:
            return 0
        return 4 * SCORE_COPIES * attention.heads * self._tile * min(self.tokens, self.depth + self._tile)
