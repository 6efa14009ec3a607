"""Tells a reference to an image from other JSON. Users' interpreters import it, so it needs no Pillow."""

import re

_HASH = re.compile(r"[0-9a-f]{64}")


def is_reference(value: object) -> bool:
    if not isinstance(value, dict) or len(value) != 2 or value.get("type") != "image":
        return False
    return isinstance(sha256 := value.get("sha256"), str) and bool(_HASH.fullmatch(sha256))
