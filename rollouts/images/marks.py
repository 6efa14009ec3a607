"""Carries images through code that makes text, as a template or `json.dumps` does, and puts them where they fell."""

import re
from typing import Any

from rollouts.images.content import IMAGE_TYPES, Content, Part, as_reference, joined
from rollouts.images.recognising import is_reference
from rollouts.images.references import replaced

_MARK = re.compile(r"\[image ([0-9a-f]{64})\]")
_URL = re.compile(r"data:image/(png|jpe?g|webp);base64,[\w+/=\r\n-]+", re.IGNORECASE | re.ASCII)


def is_image(value: Any) -> bool:
    """Whether a JSON value is one image as a whole: a reference, a `data:` URL, or a message part that holds one."""
    if isinstance(value, str):
        return bool(_URL.fullmatch(value))
    if not isinstance(value, dict) or value.get("type") not in IMAGE_TYPES:
        return False
    held = [each.get("url", each) if isinstance(each, dict) else each for each in value.values()]
    is_mcp = isinstance(value.get("data"), str) and "mimeType" in value
    return is_reference(value) or is_mcp or any(map(is_image, held))


class Marks:
    def __init__(self) -> None:
        self._images: dict[str, Part] = {}

    def put_in(self, value: Any, *, urls: bool = True) -> Any:
        """A JSON value with a short text in place of each image. Without `urls`, only a reference is one."""
        return replaced(value, self._mark, is_image if urls else is_reference)

    def content(self, text: str) -> Content:
        """With an image for each of its own marks."""
        pieces: list[str | Part] = []
        end = 0
        for mark in _MARK.finditer(text) if self._images else ():
            if mark[1] in self._images:
                pieces += [text[end : mark.start()], self._images[mark[1]]]
                end = mark.end()
        return joined([*pieces, text[end:]]) if pieces else text

    def _mark(self, value: Any) -> str:
        found = as_reference(value)
        self._images[found["sha256"]] = found
        return f"[image {found['sha256']}]"
