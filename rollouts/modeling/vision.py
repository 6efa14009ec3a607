"""Images in a pass over a prefix tree: each is encoded once, and its features take its placeholders' places."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollouts.errors import CoppiceError
from rollouts.image_tokens import ImageSpan, image_spans
from rollouts.images.image import Image
from rollouts.modeling.attention import Path
from rollouts.modeling.limits import IMAGE_CACHE_BYTES
from rollouts.modeling.linear import without_packing
from rollouts.modeling.processor import ImageProcessor
from rollouts.runtime.progress import moved

REMEMBERED_GRIDS = 65_536


class PromptImages(NamedTuple):
    """A prompt's images, and where they stand in it."""

    spans: Sequence[ImageSpan] = ()
    images: Mapping[str, Image] = {}

    @staticmethod
    def of(prompt_ids: Sequence[int], images: Mapping[str, Image]) -> "PromptImages":
        return PromptImages(image_spans(prompt_ids), images) if images else NO_IMAGES

    def rows_of(self, sha256: str) -> int:
        return max(span.row + span.length for span in self.spans if span.sha256 == sha256)


NO_IMAGES = PromptImages()


class ImageInputs(NamedTuple):
    """What a pass with images has beside its tree."""

    for_body: dict[str, Any]
    positions: Tensor | None
    """[3, 1, nodes], where they are not the nodes' depths."""
    ahead: NDArray[np.int64] | None
    """How many of the nodes after it each node attends to, where any does."""


class VisionEncoder:
    """A model's vision tower and projector, with a cache of features in host memory. Use it on the device thread."""

    def __init__(
        self, module: Any, processor: ImageProcessor, name: str, *, is_trained: bool = False
    ) -> None:
        self._module, self.processor, self._name, self.is_trained = module, processor, name, is_trained
        self.encoded = 0
        """How many images have gone through the tower."""
        self._features: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = self._version = 0
        self._grids: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def inputs(
        self,
        table: torch.nn.Module,
        tokens: Sequence[int],
        paths: Sequence[Path],
        shown: Sequence[PromptImages],
        sampled_version: int | None,
    ) -> ImageInputs:
        """`table` embeds the text. `sampled_version` is the weights' version if the pass is the engine's."""
        device, family = self._module.device, self.processor.family
        vectors = table(torch.tensor([max(each, 0) for each in tokens], device=device))
        features = functools.cache(functools.partial(self._features_of, sampled_version))
        is_image, ahead, parts = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.int64), []
        for node, span, prompt in _fresh_spans(paths, shown):
            whole = features(prompt.images[span.sha256])
            if len(whole) != (rows := prompt.rows_of(span.sha256)):
                raise CoppiceError(
                    f"Model '{self._name}' makes {len(whole)} tokens of an image that has {rows} in the prompt. "
                    "It needs the same processor and processor_kwargs as the model that was prompted."
                )
            parts.append(whole[span.row : span.row + span.length].to(vectors))
            is_image[node : node + span.length] = True
            ahead[node : node + span.length] = np.arange(span.length)[::-1]
        for_body: dict[str, Any] = {}
        if parts:
            mask = torch.from_numpy(is_image).to(device)
            first, *deeper = torch.cat(parts).unbind(1)
            vectors = vectors.index_put((mask,), first)
            if deeper:  # DeepStack: Qwen3-VL adds the tower's inner states after its first layers.
                for_body = {"visual_pos_masks": mask[None], "deepstack_visual_embeds": deeper}
        positions = None
        if family.has_grid_positions:
            by_path = [self._positions(path, prompt) for path, prompt in zip(paths, shown, strict=True)]
            positions = torch.from_numpy(np.concatenate(by_path, 1)[:, None]).to(device)
        for_body["inputs_embeds"] = vectors[None]
        return ImageInputs(for_body, positions, ahead if parts and family.is_bidirectional else None)

    def _features_of(self, sampled_version: int | None, image: Image) -> Tensor:
        """[tokens, depths, width]. A trained encoder's are kept only for sampling, until the weights change."""
        if self.is_trained:
            if sampled_version is None:
                return self._encode(image)
            if sampled_version != self._version:
                self._features.clear()
                self._version, self._bytes = sampled_version, 0
        if (features := self._features.get(image.sha256)) is None:
            # The learner cannot compute with what was made in the engine's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                features = self._features[image.sha256] = self._encode(image).cpu()
            self._bytes += features.nbytes
        self._features.move_to_end(image.sha256)
        while self._bytes > IMAGE_CACHE_BYTES:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return features

    def _encode(self, image: Image) -> Tensor:
        found = self._processed(image)
        inputs = {
            name: found[name].to(self._module.device)
            for name in self.processor.family.inputs
            if name in found
        }
        with without_packing():
            output = self._module.model.get_image_features(**inputs, return_dict=True)
        self.encoded += 1
        moved()
        depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return torch.stack([torch.cat(list(each)) for each in depths], 1)

    def _processed(self, image: Image) -> Mapping[str, Any]:
        found = self.processor.process(image)
        if self.processor.family.has_grid_positions:
            _, rows, columns = (
                found["image_grid_thw"][0] // self._module.config.vision_config.spatial_merge_size
            )
            self._grids[image.sha256] = int(rows), int(columns)
            if len(self._grids) > REMEMBERED_GRIDS:
                self._grids.popitem(last=False)
        return found

    def _positions(self, path: Path, prompt: PromptImages) -> NDArray[np.int64]:
        """[3, fresh nodes]: time, row and column."""
        depths = np.arange(path.fresh, len(path.slots))
        positions = np.stack([depths] * 3)
        for span in prompt.spans:
            if span.sha256 not in self._grids:
                self._processed(prompt.images[span.sha256])
            rows, columns = self._grids[span.sha256]
            place = depths - span.start
            within = (place >= 0) & (place < span.length)
            if within.any():
                cell = place[within]
                positions[:, within] += np.stack([0 * cell, cell // columns, cell % columns]) - cell
            positions[:, place >= span.length] += max(rows, columns) - span.length
        return positions


def _fresh_spans(
    paths: Sequence[Path], shown: Sequence[PromptImages]
) -> Iterator[tuple[int, ImageSpan, PromptImages]]:
    """Those that the pass computes, each with its first node. Paths share all of a span or none of it."""
    node = 0
    for (slots, fresh), prompt in zip(paths, shown, strict=True):
        yield from (
            (node + span.start - fresh, span, prompt)
            for span in prompt.spans
            if fresh <= span.start < len(slots)
        )
        node += len(slots) - fresh
