"""The sizes of a model that decide how much memory it needs, as plain data that can be stored."""

from dataclasses import dataclass

FORMAT_BYTES = {"float32": 4, "bfloat16": 2, "nf4": 4.5 / 8}


@dataclass(frozen=True)
class Weights:
    """Numbers of parameters, by the narrowest format in which they are ever held."""

    float32: int = 0
    bfloat16: int = 0
    nf4: int = 0

    @property
    def count(self) -> int:
        return self.float32 + self.matrices

    @property
    def matrices(self) -> int:
        return self.bfloat16 + self.nf4

    def size(self, base_weights: str) -> int:
        each = FORMAT_BYTES[base_weights]
        return int(4 * self.float32 + max(2, each) * self.bfloat16 + each * self.nf4)


@dataclass(frozen=True)
class Attention:
    heads: int
    key_heads: int
    head_width: int
    window: int | None
    stores_keys: bool
    """False where it attends to an earlier layer's, as in Gemma 4."""
    is_plain: bool
    """With neither sinks nor capped scores, so that a fused kernel can compute it."""

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width


@dataclass(frozen=True)
class Recurrence:
    """Of a linear-attention or convolution layer."""

    channels: int
    kernel: int
    value_width: int
    state: int
    """The float32 values that one sequence carries from token to token, besides the convolution's inputs."""


@dataclass(frozen=True)
class Experts:
    weights: Weights
    per_token: int
    inner_width: int


@dataclass(frozen=True)
class Layer:
    weights: Weights
    normed_width: int
    """Summed over its norms."""
    inner_width: int
    """Of its dense feed-forward blocks."""
    input_width: int
    """Summed over its linear layers."""
    is_fused: bool
    """Whether its feed-forward block is the gated one that keeps no activation function's output."""
    attention: Attention | None
    recurrence: Recurrence | None
    experts: Experts | None


@dataclass(frozen=True)
class Encoder:
    """The vision encoder of a model that can be shown images."""

    layers: int
    width: int
    inner_width: int
    patch_values: int
    """The pixel values of one patch."""
    patches_per_token: int
    adaptable_widths: int
    """The inputs and outputs of all its linear layers."""


@dataclass(frozen=True)
class ModelShape:
    family: str
    width: int
    vocabulary: int
    context_length: int
    vllm_context: int
    """The longest at which vLLM computes what the learner does: none for quantised weights or stacked adapters."""
    layers: list[tuple[Layer, int]]
    """Each kind, and how many there are of it."""
    outer: Weights
    """Embeddings, the final norm and the output head."""
    towers: Weights
    """For vision and audio. They get gradients only under `train_vision_encoder`."""
    largest_tensor: int
    linear_parameters: int
    """In the language model's linear layers, with its head even if that is tied."""
    adaptable: dict[str, tuple[int, int]]
    """The input and output widths of every layer that `lora.target_modules` could name."""
    default_targets: list[str]
    takes_tree: bool
    is_eager: bool
    """Whether its own attention, which rows go through, keeps every score."""
    is_adapter: bool = False
    """Then vLLM serves only a run that trains this adapter further."""
    encoder: Encoder | None = None

    @property
    def layer_parameters(self) -> int:
        return sum(count * layer.weights.count for layer, count in self.layers)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.outer.count + self.towers.count

    def size(self, base_weights: str, shards: int = 1) -> int:
        """The bytes of its weights in one process."""
        layers = sum(count * layer.weights.size(base_weights) for layer, count in self.layers)
        return layers // shards + self.outer.size(base_weights) + self.towers.size(base_weights)

    def adapted(self, targets: list[str] | None) -> list[tuple[int, int]]:
        if not targets:
            return [self.adaptable[name] for name in self.default_targets]
        wanted = set(targets)
        return [
            widths
            for name, widths in self.adaptable.items()
            if any(name.split(".", cut)[-1] in wanted for cut in range(name.count(".") + 1))
        ]
