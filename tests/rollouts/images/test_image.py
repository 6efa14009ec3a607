import base64
import copy
import hashlib
import io
import json
import pickle
import struct
import zlib

import numpy as np
import pytest
from PIL import Image as Pillow
from PIL import ImageOps

from rollouts.images.content import normalized, openai_messages, text_of
from rollouts.images.image import MAX_IMAGE_BYTES, BadImage, Image
from rollouts.images.references import hashes_in, images_in, reference, resolved, with_urls, without_urls

NOISE = Pillow.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8))


def saved(pixels, kind="PNG", **options):
    buffer = io.BytesIO()
    pixels.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_every_orientation_opens_upright(kind):
    for orientation in range(1, 9):
        exif = Pillow.Exif()
        exif[0x0112] = orientation
        data = saved(NOISE, kind, exif=exif)
        image, expected = Image.from_bytes(data), ImageOps.exif_transpose(Pillow.open(io.BytesIO(data)))
        assert (image.sha256, image.media_type) == (hashlib.sha256(data).hexdigest(), f"image/{kind.lower()}")
        assert (image.width, image.height) == expected.size
        assert ImageOps.exif_transpose(image.open()).tobytes() == expected.tobytes()


def test_every_mode_opens_as_a_viewer_shows_it():
    palette = Pillow.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    deep = Pillow.fromarray(np.full((2, 2), 100 * 257, dtype=np.uint16))
    for data, colour in [
        (saved(Pillow.new("RGBA", (2, 2), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Pillow.new("RGBA", (2, 2), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (saved(Pillow.new("LA", (2, 2), (0, 51))), (204, 204, 204)),
        (saved(Pillow.new("L", (2, 2), 77)), (77, 77, 77)),
        (saved(Pillow.new("1", (2, 2), 1)), (255, 255, 255)),
        (saved(palette), (10, 20, 30)),
        (saved(palette, transparency=1), (255, 255, 255)),
        (saved(deep), (100, 100, 100)),
        (saved(deep, transparency=100 * 257), (255, 255, 255)),
        (saved(Pillow.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
    ]:
        assert Image.from_bytes(data).open().getpixel((1, 1)) == colour


def test_what_is_no_whole_image_is_refused_with_the_cause():
    png = saved(NOISE)
    header = b"IHDR" + struct.pack(">II", 8000, 8000) + png[24:29]
    for data, cause in [
        (b"", "empty"),
        (saved(NOISE, "GIF"), "no PNG, JPEG or WebP"),
        (png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:], "8000 x 8000 pixels"),
        (png + bytes(MAX_IMAGE_BYTES), "20 MiB"),
        (png[:200] + bytes([png[200] ^ 1]) + png[201:], "broken"),
        *((saved(NOISE, kind)[:-150], "broken") for kind in ("PNG", "JPEG", "WEBP")),
    ]:
        with pytest.raises(BadImage, match=cause):
            Image.from_bytes(data)
    for url in ("https://example.invalid/a.png", "file:///a.png", "a.png"):
        with pytest.raises(BadImage, match="never fetched"):
            Image.from_url(url)
    with pytest.raises(BadImage, match="base64"):
        Image.from_url("data:image/png;base64,a!b?")


async def test_an_image_goes_wherever_its_message_does():
    image = Image.from_pillow(NOISE)
    encoded = base64.b64encode(image.data).decode()
    for part in [
        NOISE,
        {"type": "image", "image": NOISE},
        {"type": "image_url", "image_url": {"url": image.url, "detail": "low"}},
        {"type": "input_image", "image_url": image.url},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}},
        {"type": "image", "data": encoded, "mimeType": "image/png"},
    ]:
        content = normalized([{"type": "text", "text": "a"}, "b", part])
        assert content == [{"type": "text", "text": "a\nb"}, reference(image.sha256)]
        assert images_in([copy.deepcopy(content), pickle.loads(pickle.dumps(content))]) == [image, image]
    assert text_of(content, image="[image]") == "a\nb\n[image]"
    assert openai_messages([{"content": content}])[0]["content"][1]["image_url"] == {"url": image.url}
    assert images_in(without_urls(with_urls(content))) == [image]

    class Source:
        async def images(self, hashes):
            return {image.sha256: image}

    stored = json.loads(json.dumps({"a": content}))
    assert (hashes_in(stored), images_in(stored)) == ([image.sha256], [])
    assert images_in(await resolved(stored, Source())) == [image]
    with pytest.raises(BadImage, match="not stored"):
        await resolved([reference("0" * 64)], Source())
