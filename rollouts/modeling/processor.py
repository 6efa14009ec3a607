"""A vision-language model's own processor, which turns an image into pixels and into placeholder tokens."""

import functools
import shutil
import threading
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image as Pillow
from transformers import PROCESSOR_MAPPING, ProcessorMixin

from rollouts.chat.images import Expansion
from rollouts.chat.template import TemplateRefusal
from rollouts.errors import CoppiceError
from rollouts.images.image import Image
from rollouts.modeling.architecture import explained
from rollouts.modeling.limits import WAITING_PIXEL_BYTES
from rollouts.modeling.trust import is_trusted

FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
_NOT_OPTIONS = {
    "return_tensors",
    "return_row_col_info",
    "device",
    "data_format",
    "input_data_format",
    "image_seq_length",
}
"""They change the form of the result, and not what the model sees."""


class VisionFamily(NamedTuple):
    inputs: tuple[str, ...] = ("pixel_values",)
    """What its encoder takes from its processor."""
    around: tuple[str, str] = ("", "")
    """What its template writes before and after an image's token."""
    has_grid_positions: bool = False
    """M-RoPE: an image's tokens have a row and a column, and the text goes on after the longer side."""
    is_bidirectional: bool = False
    """Whether an image's tokens also attend to those after them."""


_QWEN = VisionFamily(("pixel_values", "image_grid_thw"), ("<|vision_start|>", "<|vision_end|>"), True)
VISION_FAMILIES = {
    "idefics3": VisionFamily(("pixel_values", "pixel_attention_mask")),
    "gemma3": VisionFamily(is_bidirectional=True),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
}
"""By model type. Any other multimodal model is trained on text alone."""


class _Waiting:
    """What the chat format has processed to count its tokens, until the encoder takes it and need not do so again."""

    def __init__(self) -> None:
        self._inputs: OrderedDict[tuple[str, str], Mapping[str, Any]] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, key: tuple[str, str], inputs: Mapping[str, Any]) -> None:
        with self._lock:
            self._inputs[key] = inputs
            while sum(each["pixel_values"].nbytes for each in self._inputs.values()) > WAITING_PIXEL_BYTES:
                self._inputs.popitem(last=False)

    def take(self, key: tuple[str, str]) -> Mapping[str, Any] | None:
        with self._lock:
            return self._inputs.pop(key, None)


_waiting = _Waiting()


class ImageProcessor:
    """It is loaded when the first image comes, so a run on text needs none of its files. Use it on one thread."""

    def __init__(self, folder: Path, name: str, config: Any, kwargs: Mapping[str, Any]) -> None:
        self.family, self.kwargs = VISION_FAMILIES[config.model_type], dict(kwargs)
        self._folder, self._name, self._config = folder, name, config
        self._identity = repr((folder, self.kwargs))

    @property
    def token(self) -> str:
        return str(self._processor.image_token)

    @property
    def inline(self) -> str:
        return self.token.join(self.family.around)

    @functools.cached_property
    def placeholder(self) -> tuple[str, int]:
        id_ = self._config.image_token_id
        return self._processor.tokenizer.convert_ids_to_tokens(id_), id_

    @property
    def template(self) -> str | None:
        """Some models ship their chat template only with the processor."""
        template = ProcessorMixin.get_processor_dict(self._folder)[0].get("chat_template")
        return template if isinstance(template, str) else None

    def expand(self, image: Image) -> Expansion:
        _waiting.put((self._identity, image.sha256), inputs := self.process(image))
        ids = inputs["input_ids"][0].tolist()
        text = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, ids.count(self.placeholder[1]))

    def process(self, image: Image) -> Mapping[str, Any]:
        """Tensors, as for a prompt that is this image and nothing else."""
        try:
            return _waiting.take((self._identity, image.sha256)) or self._process(image.open())
        except (ValueError, ZeroDivisionError) as error:
            raise TemplateRefusal(
                f"The processor of model '{self._name}' refuses an image of "
                f"{image.width} x {image.height} pixels: {error}"
            ) from None

    def check_kwargs(self) -> None:
        """transformers would only warn of an option that it does not know."""
        known = self._processor.image_processor.valid_kwargs.__annotations__.keys() - _NOT_OPTIONS
        for name in self.kwargs.keys() - known:
            raise CoppiceError(
                f"processor_kwargs: the image processor of model '{self._name}' has no option '{name}'. "
                f"It has {', '.join(sorted(known))}."
            )
        try:
            self._process(Pillow.new("RGB", (64, 64), "white"))
        except Exception as error:
            raise CoppiceError(
                f"processor_kwargs: the processor of model '{self._name}' refuses them.\n\n{error}"
            ) from None

    def copy_files(self, folder: Path) -> None:
        for file in filter(Path.is_file, (self._folder / name for name in FILES)):
            shutil.copyfile(file, folder / file.name)

    def _process(self, pixels: Pillow.Image) -> Mapping[str, Any]:
        inputs: Mapping[str, Any] = self._processor(
            images=[pixels], text=self.token, add_special_tokens=False, return_tensors="pt", **self.kwargs
        )
        return inputs

    @functools.cached_property
    def _processor(self) -> Any:
        # Without its part for videos, which would need torchvision.
        own: Any = PROCESSOR_MAPPING[type(self._config)]
        parts = classmethod(lambda _: ["image_processor", "tokenizer"])
        for_images: Any = type(own.__name__, (own,), {"get_attributes": parts})
        try:
            return for_images.from_pretrained(self._folder, trust_remote_code=is_trusted(self._folder))
        except Exception as error:
            raise TemplateRefusal(
                f"The image processor of model '{self._name}' could not be loaded.\n\n{explained(error)}"
            ) from None
