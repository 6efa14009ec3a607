"""Bytes to text: Unicode in any form, or Windows-1252. Other encodings are refused, not guessed."""

import codecs
import re

from webapp.tables.table import invalid

SAMPLE = 2**16
ADVICE = "Save the file as UTF-8"

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Without a mark, the first characters give a wide encoding away, since they are nearly always ASCII.
WIDE_STARTS = {
    rb"([^\0]\0\0\0){2}": "utf-32-le",
    rb"(\0\0\0[^\0]){2}": "utf-32-be",
    rb"([^\0]\0){2}": "utf-16-le",
    rb"(\0[^\0]){2}": "utf-16-be",
}
CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
UNDEFINED_BYTE = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")

# What other encodings look like when read as Windows-1252, and Western languages do not:
# whole words of accented letters, symbols inside words, and an accented capital after a small letter.
NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\x82\x83][\x80-\xff]"
    rb"|[A-Za-z][\x82-\x84\x86-\x89\xa1-\xa9\xac\xaf\xb1\xb3\xb6\xb8\xb9\xbc-\xbf][a-z]"
    rb"|[a-z][\x82\x83\x88\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde]"
)


def decode(content: bytes) -> str:
    encoding = _evident_encoding(content)
    if encoding in (None, "utf-8"):
        _refuse_binary(content[:SAMPLE])
    try:
        text = content.decode(encoding or "utf-8", "surrogatepass")
    except UnicodeDecodeError as error:
        if encoding or _has_utf8_text(content):
            line = line_at(content[: error.start].decode(error.encoding, "replace"))
            raise invalid(
                f"line {line}: this is not valid {error.encoding.upper()}, unlike the rest of the file, "
                f"which may be cut short or mix encodings. {ADVICE}"
            ) from None
        text = _decode_western(content, error.start)
    # Old DOS programs end a file with Ctrl-Z.
    return text.lstrip("\ufeff").removesuffix("\x1a")


def line_at(text: str, position: int | None = None) -> int:
    """The number of the line that holds `position`, by default the end."""
    return 1 + text.count("\n", 0, position) + text.count("\r", 0, position) - text.count("\r\n", 0, position)


def _evident_encoding(content: bytes) -> str | None:
    marked = (encoding for mark, encoding in MARKS.items() if content.startswith(mark))
    wide = (encoding for start, encoding in WIDE_STARTS.items() if re.match(start, content))
    return next(marked, None) or next(wide, None)


def _refuse_binary(sample: bytes) -> None:
    """Text may hold a stray NUL, but not in its first line, nor many along with bytes that are not UTF-8."""
    controls = len(CONTROL_BYTES.findall(sample))
    is_utf8 = "\ufffd" not in sample.decode(errors="replace")[:-1]
    is_json = sample.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    in_header = not is_json and CONTROL_BYTES.search(re.split(rb"[\r\n]", sample, maxsplit=1)[0])
    if in_header or (not is_utf8 and controls > len(sample) / 50):
        raise invalid("the file is binary, not text. Upload CSV, TSV, JSONL, JSON, Parquet or Excel")


def _has_utf8_text(content: bytes) -> bool:
    """Windows-1252 text forms a valid UTF-8 character only by rare chance."""
    first = UTF8_CHARACTER.search(content)
    if not first:
        return False
    sample = content[first.start() : first.start() + SAMPLE].decode(errors="replace")
    return 2 * sample.count("\ufffd") <= sum(not character.isascii() for character in sample)


def _decode_western(content: bytes, first_accent: int) -> str:
    start = max(0, first_accent - 8)
    odd = NOT_WESTERN.search(content, start, start + 16 * SAMPLE) or UNDEFINED_BYTE.search(content)
    if not odd:
        return content.decode("cp1252")
    from charset_normalizer import from_bytes  # Its guess is too unsure to act on, but makes a good hint.

    guess = from_bytes(content[start : start + SAMPLE], cp_exclusion=["cp1252"]).best()
    hint = f" (perhaps {guess.encoding})" if guess else ""
    line = line_at(content[: odd.start()].decode("latin-1"))
    raise invalid(f"line {line}: the text is in an encoding{hint} other than UTF-8 or Windows-1252. {ADVICE}")
