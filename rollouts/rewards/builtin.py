"""The built-in rewards. They run in the sandbox like a user's, since a pattern or a proof can take for ever."""

import json
import re
from decimal import Decimal
from typing import Any

END_OF_REASONING = re.compile(
    r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
"""As most models write it, and as Mistral's, Gemma 4 and gpt-oss do."""
_FENCE = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)


def exact_match(completion: str, task: dict[str, Any], column: str, ignore_case: bool) -> float | None:
    return _equals(_answer(completion), task.get(column), ignore_case)


def regex(
    completion: str, task: dict[str, Any], pattern: str, column: str | None, ignore_case: bool
) -> float | None:
    matches = list(re.finditer(pattern, completion, re.IGNORECASE if ignore_case else 0))
    if column is None:
        return float(bool(matches))
    found = matches[-1].group(min(1, matches[-1].re.groups)) if matches else None
    return _equals(found, task.get(column), ignore_case)


def math(completion: str, task: dict[str, Any], column: str) -> float | None:
    from math_verify import parse, verify

    if task.get(column) is None:
        return None
    text = str(task[column]).rpartition("####")[2].strip()
    # Bare LaTeX, such as 2\sqrt{3}, would otherwise be read as the first number in it.
    right = parse(text if "$" in text or "\\boxed" in text else f"${text}$") or parse(text)
    if all(isinstance(reading, str) for reading in right):
        return None
    return float(verify(right, parse(_answer(completion))))


def think_format(completion: str, opened_by_template: bool) -> float:
    text = f"<think>{completion}" if opened_by_template else completion.lstrip()
    once = text.count("<think>") == text.count("</think>") == 1
    return float(once and text.startswith("<think>") and bool(_answer(text).strip()))


def json_schema(completion: str, json_schema: dict[str, Any]) -> float:
    from jsonschema.validators import validator_for
    from referencing import Registry

    text = _answer(completion).strip()
    fences = [] if text.startswith(("{", "[", '"')) else _FENCE.findall(text)
    try:
        value = json.loads(fences[0] if len(fences) == 1 else text, parse_constant=int)  # int refuses NaN.
    except (ValueError, RecursionError):
        return 0.0
    # An empty registry, so that a reference to a URL is an error and not a request.
    return float(validator_for(json_schema)(json_schema, registry=Registry()).is_valid(value))


def length_penalty(rollout: Any, free_tokens: int, max_tokens: int) -> float:
    return max(-1.0, min(0.0, (free_tokens - len(rollout.output_ids)) / (max_tokens - free_tokens)))


def _answer(completion: str) -> str:
    return END_OF_REASONING.split(completion)[-1]


def _equals(found: str | None, right: Any, ignore_case: bool) -> float | None:
    if right is None:
        return None

    answers = right if isinstance(right, list) else [right]
    return float(found is not None and any(_spells(found.strip(), answer, ignore_case) for answer in answers))


def _spells(text: str, answer: Any, ignore_case: bool) -> bool:
    if isinstance(answer, bool):
        return text.lower() == str(answer).lower()
    if isinstance(answer, int | float):  # A column of numbers may hold 5 as 5.0.
        return bool(re.fullmatch(r"-?\d+(\.\d+)?", text)) and Decimal(text) == Decimal(str(answer))
    expected = (answer if isinstance(answer, str) else json.dumps(answer)).strip()
    return text.casefold() == expected.casefold() if ignore_case else text == expected
