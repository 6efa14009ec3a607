"""An image as a value: its file's bytes, named by their hash."""

import base64
import binascii
import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from PIL import ExifTags
from PIL import Image as Pillow

from rollouts.errors import InvalidInput, TooLarge

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 50_000_000
FORMATS = ("PNG", "JPEG", "WEBP")
_MEDIA_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "WEBP": "image/webp"}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_UPRIGHT = {
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}


class BadImage(InvalidInput):
    def __init__(self, cause: str) -> None:
        super().__init__({"": cause})


class ImageTooLarge(BadImage, TooLarge):
    pass


@dataclass(frozen=True)
class Image:
    """Make one with a `from_` method, which raises `BadImage`. Only a store of checked images calls the class."""

    sha256: str
    media_type: str = field(compare=False)
    width: int = field(compare=False)
    """When upright, as is `height`."""
    height: int = field(compare=False)
    data: bytes = field(compare=False, repr=False)

    @staticmethod
    def from_bytes(data: bytes) -> "Image":
        """Decodes all of it, so that a broken file is refused now and not hours into a run."""
        _check_bytes(len(data))
        sha256 = hashlib.sha256(data).hexdigest()
        if (image := _in_use.get(sha256)) is None:
            with _opened(data) as file:
                file.verify()  # A PNG's checksums, which decoding skips.
            with _opened(data) as file:
                file.load()
                width, height = file.size[::-1] if _orientation(file) >= 5 else file.size
                image = Image(sha256, _MEDIA_TYPES[file.format or ""], width, height, bytes(data))
            _in_use[sha256] = image
        return image

    @staticmethod
    def from_url(url: str) -> "Image":
        """Of a `data:` URL. The bytes decide the media type, since labels are often wrong."""
        if not (header := _DATA_URL.match(url)):
            raise BadImage(
                f"An image must be a base64 data: URL, such as 'data:image/png;base64,...', and {url[:80]!r} is "
                "none. Images are never fetched from a URL or a path."
            )
        _check_bytes((len(url) - header.end()) * 2 // 3)  # Leaves room for line breaks.
        encoded = "".join(url[header.end() :].split())
        try:
            data = base64.b64decode(encoded + "=" * (-len(encoded) % 4), altchars=b"-_", validate=True)
        except (binascii.Error, ValueError):
            raise BadImage("The image's data: URL is not valid base64.") from None
        return Image.from_bytes(data)

    @staticmethod
    def from_pillow(pixels: Pillow.Image) -> "Image":
        """As a PNG, so that no pixel changes."""
        _check_pixels(*pixels.size)
        buffer = io.BytesIO()
        try:
            _upright_rgb(pixels).save(buffer, "PNG")
        except (OSError, ValueError) as error:
            raise BadImage(f"The image cannot be read: {error}.") from None
        return Image.from_bytes(buffer.getvalue())

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def open(self) -> Pillow.Image:
        """Upright RGB, with white behind what is transparent. Of an animation, the first frame."""
        with _opened(self.data) as file:
            return _upright_rgb(file)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Image":
        return self


# An agent sends its screenshots again with every call. Each is checked and held once.
_in_use: WeakValueDictionary[str, Image] = WeakValueDictionary()


def is_image_url(value: object) -> bool:
    """Whether it claims to be an image's `data:` URL. It may still be broken."""
    return isinstance(value, str) and value[:11].lower() == "data:image/" and bool(_DATA_URL.match(value))


def is_image_file(data: bytes) -> bool:
    """Whether it begins as a PNG, JPEG or WebP file does. It may still be broken."""
    return data.startswith((b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")) or data[:4] + data[8:12] == b"RIFFWEBP"


def _check_bytes(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise ImageTooLarge(f"The image is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB.")


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise ImageTooLarge(
            f"The image has {width} x {height} pixels, and the limit is {MAX_IMAGE_PIXELS:,}."
        )


@contextmanager
def _opened(data: bytes) -> Iterator[Pillow.Image]:
    if not is_image_file(data):
        raise BadImage("The image is no PNG, JPEG or WebP file." if data else "The image is empty.")
    try:
        with Pillow.open(io.BytesIO(data), formats=FORMATS) as file:
            _check_pixels(*file.size)
            yield file
    except (Pillow.DecompressionBombError, Pillow.DecompressionBombWarning):
        raise ImageTooLarge(f"The image has more pixels than the limit of {MAX_IMAGE_PIXELS:,}.") from None
    except Pillow.UnidentifiedImageError:
        raise BadImage("The image is broken: its header cannot be read.") from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise BadImage(f"The image is broken: {str(error) or type(error).__name__}.") from None


def _orientation(pixels: Pillow.Image) -> int:
    with suppress(Exception):  # Viewers show an image whose EXIF is broken as it is stored.
        if (orientation := pixels.getexif().get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(orientation)
    return 1


def _upright_rgb(pixels: Pillow.Image) -> Pillow.Image:
    pixels.load()
    turn = _UPRIGHT.get(_orientation(pixels))
    if pixels.mode.startswith("I;16"):  # Converting would clip at 255, and leave it nearly all white.
        clear = pixels.info.get("transparency")
        pixels = pixels.convert("I").point([255 if v == clear else round(v / 257) for v in range(2**16)], "L")
        pixels.info.clear()
    if pixels.has_transparency_data:
        pixels = Pillow.alpha_composite(Pillow.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
    rgb = pixels.convert("RGB")
    rgb = rgb if turn is None else rgb.transpose(turn)
    rgb.info.clear()  # Or a processor would turn it a second time.
    return rgb
