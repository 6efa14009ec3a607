"""Finds the answer in a reply or a dataset's cell, and has math-verify compare the two."""

import logging
import math
import re
from decimal import Decimal
from itertools import product
from typing import Any

from math_verify import parse, verify

# It warns that it has no time limit, which is the sandbox's to set.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_TAGGED = re.compile(r"<(answer|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE)
_LEFT_OPEN = re.compile(r"<(answer)>([^<]+)\Z", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(r"\A([-\d.,]+)(?:!| \([-+*/=\d., ]+\)\.?)\s*\Z")
_DELIMITED = re.compile(r"[$\n]|\\[(\[]")
_LEADING_PROSE = re.compile(r"\A.*(?<![\\A-Za-z])(?!sin|cos|tan|log|ln)[A-Za-z]{2,}[:,*]*\s")
_AREA_UNIT = re.compile(r"(?<=\d) ?(?:[cmk]?m|ft|in)[²³]")
_ANNOUNCED = re.compile(r"\banswer\b[* ]*(?:is\b[* ]*:?|[:=])\**\s*(.+)", re.IGNORECASE)
# Before a number that no second dollar sign closes, one is money and not LaTeX.
_MONEY = re.compile(
    r"\\?[€£¥]|\\\$|(?<!\$)\$(?=-?\d[\d,]*(?:\.\d+)?(?:[.,;!?)*]*(?:\s+[A-Za-z]{2,}\b(?![$^])|\s*\Z)))"
)
_SCIENTIFIC = re.compile(r"(?<![\w.\\])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
_GROUPED = re.compile(
    r"(?<![\d.,(\[])\d{1,3}(?:(?:[ _\u00a0\u202f]|\\,|\{,\}|,\\!)\d{3})+(?!\d)|(?<== )\d{1,3}(?:,\d{3})+(?!\d)"
)
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|inf)[A-Za-z]{3}|(?i:\b(?:i[stfn]|so|of|to|be|we|as|at)\s)|[A-Za-z]: "
)
# In a dataset's answer, letters with no word or number beside them are a name or a product, such as 2abc.
_SENTENCE = re.compile(
    rf"(?:{_WORD.pattern})[A-Za-z]*:?\s+[\w$]|(?<=[\w.,:])\s+(?:{_WORD.pattern})|[A-Za-z]: "
)
_TEXT = re.compile(r"\\(?:text|mathrm|mbox|begin|end)\w*\s*\{[^}]*\}")
_SIGNS = str.maketrans(
    {
        "\u2212": "-",
        "\u00d7": r" \times ",
        "π": r" \pi ",
        "∞": r"\infty ",
        "\u222a": r" \cup ",
        "²": "^2",
        "³": "^3",
    }
    | {"½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}"}
)


def is_right(reply: str, answers: list[Any]) -> bool | None:
    """None if no answer can be read. It has no time limit of its own, which would pass for a wrong reply."""
    right = [_readings(str(answer), _SENTENCE) for answer in answers]
    if not (readable := [each for each in right if not all(isinstance(reading, str) for reading in each)]):
        return None
    found = _readings(reply, _SENTENCE if reply.strip().isalnum() else _WORD)
    return any(_equal(*pair) for each in readable for pair in product(each, found))


def _readings(text: str, words: re.Pattern[str]) -> list[Any]:
    """`words` finds what makes a text prose, and not one expression."""
    text = _respelled(_marked_part(text))
    # Bare LaTeX, such as 2\sqrt{3}, would otherwise be read as the first number in it.
    if "\\boxed" not in text and (lone := _lone_expression(text, words)):
        readings = _parsed(f"${lone}$")
        if not all(isinstance(each, str) for each in readings):
            return readings
    return _parsed(text)


def _marked_part(text: str) -> str:
    """What tags or GSM8K's hashes set apart as the answer, or else all of it."""
    tagged = _TAGGED.findall(text) or _LEFT_OPEN.findall(text)
    # A solution may be only the working, with the answer in a box after it.
    if tagged and (tagged[-1][0].lower() == "answer" or "\\boxed" not in _TAGGED.sub("", text)):
        return str(tagged[-1][1])
    _, hashes, after = text.rpartition("####")
    if "\\boxed" in text or not (hashes and after.strip()):
        return text
    first = after.strip().partition("\n")[0]
    return first if re.fullmatch(r"[-+$\d,./ ]*\d\s*", first) else after


def _lone_expression(text: str, words: re.Pattern[str]) -> str | None:
    announced = _ANNOUNCED.findall(text)
    lone = _unadorned(_AFTERTHOUGHT.sub(r"\1", announced[-1]) if announced else text)
    if not (_DELIMITED.search(lone) or words.search(_TEXT.sub("", lone))):
        return lone
    ending = _unadorned(_LEADING_PROSE.sub("", _TEXT.sub("", lone).strip().rpartition("\n")[2]))
    is_latex = re.search(r"\\[a-z]|\^", ending) and not (_DELIMITED.search(ending) or _WORD.search(ending))
    return ending if is_latex and not re.search(r"\$|\\[()\[\]]", lone) else None


def _unadorned(text: str) -> str:
    return text.strip().rstrip(".").strip("*` ").rstrip(".")


def _respelled(text: str) -> str:
    text = _AREA_UNIT.sub("", _MONEY.sub("", text)).translate(_SIGNS)
    text = re.sub(r"√\(([^()]*)\)|√(\d+)", lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    return _SCIENTIFIC.sub(lambda number: f"{Decimal(number[0]):f}", text)


def _parsed(text: str) -> list[Any]:
    try:
        return list(parse(text, parsing_timeout=None, raise_on_error=True))
    except MemoryError:
        raise
    except Exception:
        return []


def _equal(right: Any, found: Any) -> bool:
    try:
        # math-verify rounds to six places, so that all small numbers are alike to it.
        is_small = all(getattr(each, "is_Number", False) and abs(each) < 1 for each in (right, found))
        if is_small and not math.isclose(right, found, rel_tol=0.01):
            return False
        return bool(verify(right, found, timeout_seconds=None, raise_on_error=True))
    except MemoryError:
        raise
    except Exception:  # sympy cannot compare them, as when one is a set and the other a number.
        return False
