"""Finds the answer in a reply or a dataset's cell, and has math-verify compare the two."""

import logging
import re
from decimal import Decimal
from itertools import product
from typing import Any

from math_verify import parse, verify

# It warns that it has no time limit, which is the sandbox's to set.
logging.getLogger("math_verify").setLevel(logging.ERROR)

_TAGGED = re.compile(r"<(answer|solution)>((?:(?!<\1>).)*?)</\1>", re.DOTALL | re.IGNORECASE)
_ANNOUNCED = re.compile(r"\banswer\b[* ]*(?:is\b[* ]*:?|[:=])\**\s*(.+)", re.IGNORECASE)
# Before a number that no second dollar sign closes, one is money and not LaTeX.
_MONEY = re.compile(r"\\?[€£¥]|\\\$|(?<!\$)\$(?=-?\d[\d,]*(?:\.\d+)?(?:[.,;!?)*]*(?:\s+[A-Za-z]{2}|\s*\Z)))")
_SCIENTIFIC = re.compile(r"(?<![\w.\\])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
_GROUPED = re.compile(
    r"(?<![\d.,(\[])\d{1,3}(?:(?:[ _\u00a0\u202f]|\\,|\{,\}|,\\!)\d{3})+(?!\d)|(?<== )\d{1,3}(?:,\d{3})+(?!\d)"
)
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|inf)[A-Za-z]{3}|(?i:\b(?:i[stfn]|so|of|to|be|we|as|at)\s)"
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
    right = [_readings(str(answer)) for answer in answers]
    if not (readable := [each for each in right if not all(isinstance(reading, str) for reading in each)]):
        return None
    found = _readings(reply)
    return any(_equal(*pair) for each in readable for pair in product(each, found))


def _readings(text: str) -> list[Any]:
    if tagged := _TAGGED.findall(text):
        text = tagged[-1][1]
    elif "\\boxed" not in (after := text.rpartition("####")[2]) and "\\boxed" not in text and after.strip():
        text = after
    text = _respelled(text)
    if "\\boxed" not in text:
        announced = _ANNOUNCED.findall(text)
        lone = (announced[-1] if announced else text).strip().rstrip(".").strip("*` ").rstrip(".")
        # Bare LaTeX, such as 2\sqrt{3}, would otherwise be read as the first number in it.
        if not (re.search(r"[$\n]|\\[(\[]", lone) or _WORD.search(_TEXT.sub("", lone))):
            readings: list[Any] = _parsed(f"${lone}$")
            if not all(isinstance(each, str) for each in readings):
                return readings
    return _parsed(text)


def _respelled(text: str) -> str:
    text = _MONEY.sub("", text).translate(_SIGNS)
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
        return bool(verify(right, found, timeout_seconds=None, raise_on_error=True))
    except MemoryError:
        raise
    except Exception:  # sympy cannot compare them, as when one is a set and the other a number.
        return False
