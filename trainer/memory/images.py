"""What images add to a process: the vision encoder's passes, and the cache of its features."""

from trainer.config import EvaluationConfig, RunConfig
from trainer.memory.shape import Encoder


def expects_images(config: RunConfig | EvaluationConfig) -> bool:
    """By its settings alone."""
    return bool(config.processor_kwargs) or (isinstance(config, RunConfig) and config.train_vision_encoder)


def encoder_working(encoder: Encoder, image_tokens: int, size: int) -> int:
    """The values of one layer, for one prompt's images. Attention is fused, and keeps no scores."""
    per_patch = 4 * (3 * encoder.width + encoder.patch_values) + size * (
        4 * encoder.width + 3 * encoder.inner_width
    )
    return image_tokens * encoder.patches_per_token * per_patch


def encoder_activations(encoder: Encoder, image_tokens: int, size: int, recomputed: bool = False) -> int:
    """What a trained encoder keeps until the backward pass: its layers' values, and its projector's."""
    inputs = 4 * image_tokens * encoder.patches_per_token * encoder.width
    layer, projector = encoder_working(encoder, image_tokens, size), 4 * inputs
    return projector + layer + (encoder.layers - 1) * (inputs if recomputed else layer)
