"""Has an engine prove that it computes what the learner does when there is an image in the prompt.

The canary of `WeightCheck` is text, so it passes an engine that encodes images, or places their tokens, otherwise.
"""

import math

import numpy as np
from PIL import Image as Pillow

from rollouts.chat.format import ChatFormat
from rollouts.engines.base import Request, Sampling
from rollouts.engines.weight_check import ROUNDING
from rollouts.engines.weights import Replica, Weights
from rollouts.errors import CoppiceError
from rollouts.images.content import as_reference
from rollouts.images.image import Image
from trainer.learner.learner import Learner

TOKENS = 16


class SeesOtherwise(CoppiceError):
    pass


async def check_images(engine: Replica, learner: Learner, chat: ChatFormat, weights: Weights) -> None:
    """Both hold `weights`."""
    image = Image.from_pillow(
        Pillow.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8))
    )
    await chat.images.prepare(image)
    question = [as_reference(image), {"type": "text", "text": "What is this?"}]
    prompt = chat.render([{"role": "user", "content": question}], [])
    if (room := min(TOKENS, engine.context_length - len(prompt))) < 1:
        return
    request = Request(
        prompt, Sampling(max_tokens=room, temperature=1.0), frozenset(), 0, images={image.sha256: image}
    )
    call = await engine.generate(request)
    expected = (await learner.image_canary(call.ids, image.url))[-len(call.output_ids) :]
    gap = math.dist(expected, call.logprobs) / math.sqrt(len(expected))
    if not gap <= (tolerance := max(ROUNDING[engine.dtype], ROUNDING[weights.rounding])):
        raise SeesOtherwise(
            f"vLLM disagrees with the learner about a prompt with an image: their logprobs differ by {gap:.2g}, "
            f"where rounding explains {tolerance:g}."
        )
