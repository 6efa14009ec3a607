"""Images beside users' code. Its interpreter may lack Pillow, so they come and go as `data:` URLs."""

import base64
import io
from typing import Any

try:  # Now, since our package cannot be imported once the user's code has been.
    from rollouts.images.image import Image
except ImportError:
    Image = None  # type: ignore[assignment,misc]

_SIGNATURES = {b"\x89PNG\r\n\x1a\n": "png", b"\xff\xd8\xff": "jpeg", b"WEBP": "webp"}


class ImageUrl(str):
    def open(self) -> Any:
        """As the model sees it: an upright RGB Pillow image."""
        if Image is None:
            raise ImportError("Add pillow to the environment's requirements.txt to open an image.")
        return Image.from_url(self).open()


def with_openable_urls(value: Any, by_hash: dict[str, str]) -> Any:
    """Each image's URL in a JSON value, and each reference to one of `by_hash`, as an `ImageUrl`."""
    if isinstance(value, dict):
        if value.get("type") == "image" and str(value.get("sha256")) in by_hash:
            return ImageUrl(by_hash[value["sha256"]])
        return {key: with_openable_urls(item, by_hash) for key, item in value.items()}
    if isinstance(value, list):
        return [with_openable_urls(item, by_hash) for item in value]
    return ImageUrl(value) if isinstance(value, str) and value.startswith("data:image/") else value


def as_url(value: Any) -> str | None:
    """Of a Pillow image, or of an image file's bytes."""
    if hasattr(value, "getbands") and not isinstance(value, type):
        pixels = value.convert("RGB") if value.mode in ("CMYK", "YCbCr", "HSV", "F", "RGBX") else value
        pixels.save(file := io.BytesIO(), "PNG", exif=value.getexif())
        value = file.getvalue()
    if isinstance(value, bytes | bytearray):
        for signature, kind in _SIGNATURES.items():
            if value.startswith(signature, 8 if kind == "webp" else 0):
                return f"data:image/{kind};base64,{base64.b64encode(value).decode()}"
    return None
