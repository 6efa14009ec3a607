"""Makes a run's `processor_kwargs` the defaults of an export's processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow
from transformers import PROCESSOR_MAPPING

from rollouts.errors import CoppiceError
from rollouts.images.image import Image
from rollouts.modeling.architecture import read_config
from rollouts.modeling.processor import ImageProcessor
from trainer.jobs.export.base_files import edited

SIZES = ((64, 48), (1600, 600))
"""One that a processor enlarges, and one that it shrinks, splits or crops."""


def write_processor_kwargs(base: Path, folder: Path, name: str, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """`folder` has the base's processor files. Returns the options that users must still pass with each call.

    Those are all or none: a processor's class may overrule its files, as Gemma 3's does for pan and scan.
    """
    if not kwargs:
        return {}
    with (
        edited(folder / "processor_config.json") as whole,
        edited(folder / "preprocessor_config.json") as own,
    ):
        for settings in filter(None, [whole.get("image_processor"), own]):
            if "size" in kwargs:  # Qwen's older names, which would win.
                for older in ("min_pixels", "max_pixels"):
                    settings.pop(older, None)
            settings.update(kwargs)
    config = read_config(base)
    trained = ImageProcessor(base, name, config, kwargs)
    for passed in ({}, dict(kwargs)):
        if _is_alike(trained, ImageProcessor(folder, name, config, passed)):
            return passed
    raise CoppiceError(
        "The export's processor gives other pixels than the checkpoint's, so it was discarded."
    )


def name_processor(base: Path, folder: Path) -> None:
    """An adapter has no config. Unless a file names the class, `AutoProcessor` gives it a bare tokenizer."""
    with edited(folder / "processor_config.json") as settings:
        settings.setdefault("processor_class", PROCESSOR_MAPPING[type(read_config(base))].__name__)


def _is_alike(first: ImageProcessor, second: ImageProcessor) -> bool:
    for width, height in SIZES:
        noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8)
        image = Image.from_pillow(Pillow.fromarray(noise))
        expected, found = first.process(image), second.process(image)
        if not all(torch.equal(expected[key], found[key]) for key in ("input_ids", "pixel_values")):
            return False
    return True
