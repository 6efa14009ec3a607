"""Calls with images, through vLLM's route for prompts that are already tokenised and processed.

The server gets our ids, the places of the images and the pixels of our own processor. Left to itself it would expand
each image again, take a placeholder in a text for an image, and resize with another library than the learner's.
"""

import asyncio
import base64
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import msgpack

from rollouts.engines.base import Request
from rollouts.engines.vllm.client import Client, Refused
from rollouts.engines.vllm.completions import Route, Stamp, call_body, complete_by
from rollouts.image_tokens import ImageSpan, image_spans, plain_ids
from rollouts.images.image import Image
from rollouts.types import Call

if TYPE_CHECKING:
    from rollouts.modeling.processor import ImageProcessor

PATH = "/inference/v1/generate"
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos", "stop_token_ids")
REMEMBERED_UPLOADS = 4096
RAW_BYTES = 3
"""vLLM's msgpack extension for a tensor's data."""
NO_BIDIRECTIONAL_ATTENTION = (
    "on a CPU it does not let an image's tokens attend to those after them, as this model must"
)
Pixels = Mapping[int, str]
"""The encoded item of each of an image's spans, by the span's row."""
_thread = ThreadPoolExecutor(1, thread_name_prefix="vllm-images")


class ImageCalls:
    """Of one life of one server. Pixels are megabytes, so an image is uploaded once and then named."""

    def __init__(self, client: Client, processor: "ImageProcessor", dtype: str) -> None:
        self._client, self._processor, self._dtype = client, processor, dtype
        self._uploads: OrderedDict[tuple[str, str], asyncio.Task[None]] = OrderedDict()

    async def complete(self, request: Request, stamp: Stamp) -> Call:
        spans = image_spans(request.prompt_ids)
        tiles = {each.sha256: dict[int, ImageSpan]() for each in spans}
        for span in spans:
            tiles[span.sha256].setdefault(span.row, span)
        for sha256, own in tiles.items():
            await self._uploaded(request, stamp, request.images[sha256], list(own.values()))
        try:
            return await self._complete(request, stamp, {})
        except Refused as error:
            if error.status != 500:
                raise
        # Its cache has dropped one of them since.
        pixels = {
            key: await self._pixels(request.images[key], list(own.values())) for key, own in tiles.items()
        }
        return await self._complete(request, stamp, pixels)

    async def _complete(self, request: Request, stamp: Stamp, pixels: Mapping[str, Pixels]) -> Call:
        usual = call_body(request, stamp)
        # This route counts the sampled token among the alternatives.
        sampling = {name: usual[name] for name in SAMPLING} | {"logprobs": request.top_logprobs + 1}
        body = _body(request.prompt_ids, stamp, sampling, pixels)
        return await complete_by(Route(PATH, body, _as_completion), self._client, request, stamp)

    async def _uploaded(self, request: Request, stamp: Stamp, image: Image, spans: list[ImageSpan]) -> None:
        async def upload() -> None:
            alone = request.prompt_ids[spans[0].start : spans[-1].start + spans[-1].length + 1]
            pixels = {image.sha256: await self._pixels(image, spans)}
            await self._client.post(PATH, _body(alone, stamp, {"max_tokens": 1}, pixels))

        key = stamp.label, image.sha256
        task = self._uploads.get(key)
        if not task or (task.done() and (task.cancelled() or task.exception())):
            task = self._uploads[key] = asyncio.create_task(upload())
        if len(self._uploads) > REMEMBERED_UPLOADS:
            self._uploads.popitem(last=False)
        await asyncio.shield(task)  # The rest of the group waits for it too.

    def close(self) -> None:
        for task in self._uploads.values():
            task.cancel()

    async def _pixels(self, image: Image, spans: list[ImageSpan]) -> Pixels:
        return await asyncio.get_running_loop().run_in_executor(_thread, self._items, image, spans)

    def _items(self, image: Image, spans: list[ImageSpan]) -> Pixels:
        """Each tile is an item of its own, since text stands between tiles."""
        import torch

        found, family = self._processor.process(image), self._processor.family
        values = found["pixel_values"].to(getattr(torch, self._dtype))
        if family.has_grid_positions:
            return {0: _item({"pixel_values": values}, {"image_grid_thw": found["image_grid_thw"][0]})}
        tiles = {"pixel_values": values.flatten(0, -4)}
        if "pixel_attention_mask" in family.inputs:
            tiles["pixel_attention_mask"] = found["pixel_attention_mask"].flatten(0, -3)
        one = {"num_patches": torch.tensor(1)}
        return {
            span.row: _item({name: each[place : place + 1] for name, each in tiles.items()}, one)
            for place, span in enumerate(spans)
        }


def _body(
    ids: list[int], stamp: Stamp, sampling: dict[str, Any], pixels: Mapping[str, Pixels]
) -> dict[str, Any]:
    spans = image_spans(ids)
    features = {
        # With the label, so that no call finds what an earlier version's encoder computed.
        "mm_hashes": [f"{stamp.label}-{each.sha256}-{each.row}" for each in spans],
        "mm_placeholders": [{"offset": each.start, "length": each.length} for each in spans],
        "kwargs_data": [pixels[each.sha256][each.row] if pixels else None for each in spans],
    }
    return {
        "model": stamp.model,
        "cache_salt": stamp.label,
        "token_ids": plain_ids(ids),
        "features": {name: {"image": items} for name, items in features.items()},
        "sampling_params": sampling | {"detokenize": False},
    }


def _item(stacked: Mapping[str, Any], single: Mapping[str, Any]) -> str:
    """A `MultiModalKwargsItem`. In a batch, the first tensors are concatenated, and the second are stacked."""
    item = {
        name: _field(each, "flat", slices=[(0, len(each), None)], dim=0) for name, each in stacked.items()
    }
    item |= {name: _field(each, "batched", keep_on_cpu=True) for name, each in single.items()}
    return base64.b64encode(msgpack.packb(item)).decode()


def _field(tensor: Any, kind: str, **options: Any) -> dict[str, Any]:
    import torch

    data = msgpack.ExtType(RAW_BYTES, tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
    return {
        "data": (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data),
        "field": (kind, options),
    }


def _as_completion(choice: dict[str, Any]) -> dict[str, Any]:
    tokens = (choice.get("logprobs") or {}).get("content") or []
    logprobs = {
        "token_logprobs": [each["logprob"] for each in tokens],
        "top_logprobs": [
            {f"token_id:{other['token_id']}": other["logprob"] for other in each["top_logprobs"]}
            for each in tokens
        ],
    }
    return choice | {"logprobs": logprobs}
