"""Bytes to text: Unicode in any form, or Windows-1252."""

import json
import math

from charset_normalizer import from_bytes

from webapp.tables.table import invalid

WESTERN = "cp1252"
MAX_CHAOS = 0.2
"""charset_normalizer's own limit for how garbled a reading may look."""
ADVICE = "Save the file as UTF-8"


def decode(content: bytes) -> str:
    # Offered every Unicode form, or left to rank the readings, it takes some short UTF-8 files for UTF-16.
    unicode = json.detect_encoding(content).removesuffix("-sig")
    readings = from_bytes(
        content, cp_isolation=[unicode, WESTERN], threshold=math.inf, preemptive_behaviour=False
    )
    reading = min(readings, key=lambda each: each.encoding == WESTERN, default=None)
    if reading is None or (reading.encoding == WESTERN and reading.chaos > MAX_CHAOS):
        raise invalid(
            f"the file is binary, cut short, or in an encoding other than Unicode or Windows-1252. {ADVICE}"
        )
    if reading.encoding == WESTERN:
        _refuse_damaged_unicode(content.decode(unicode, "replace"), unicode)
    # Old DOS programs end a file with Ctrl-Z.
    return str(reading).lstrip("\ufeff").removesuffix("\x1a")


def _refuse_damaged_unicode(text: str, encoding: str) -> None:
    """One bad byte must not turn every accent of a file into two wrong letters."""
    if encoding != "utf-8" or 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        raise invalid(
            f"line {line_at(text, text.find(chr(0xFFFD)))}: this is not valid {encoding.upper()}, unlike the rest of "
            f"the file, which may be cut short or mix encodings. {ADVICE}"
        )


def line_at(text: str, position: int | None = None) -> int:
    """The number of the line that holds `position`, by default the end."""
    return 1 + text.count("\n", 0, position) + text.count("\r", 0, position) - text.count("\r\n", 0, position)
