"""The built-in rewards. They run in the sandbox like a user's, since a pattern or a proof can take for ever."""

import json
import re
from decimal import Decimal
from typing import Any

from rollouts.prompts.columns import cell
from rollouts.types import OPENED_REASONING, Message, Row

END_OF_REASONING = re.compile(
    r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final(?: ?<\|constrain\|>\w+)?<\|message\|>"
)
"""As most models write it, and as Mistral's, Gemma 4 and gpt-oss do."""
START_OF_REASONING = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis")
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?(?<=\d)([eE][-+]?\d{1,3})?")
_UNCLOSED = re.compile(r"<(think|thinking|reasoning)>(?!.*</\1>).*", re.DOTALL)
_FENCE = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)


def exact_match(
    completion: str, messages: list[Message], task: Row, column: str, ignore_case: bool, rollout: Any = None
) -> float | None:
    return _equals(final_answer(completion, messages, rollout), cell(task, column), ignore_case)


def regex(
    completion: str, task: dict[str, Any], pattern: str, column: str | None, ignore_case: bool
) -> float | None:
    matches = list(re.finditer(pattern, completion, re.IGNORECASE if ignore_case else 0))
    if column is None:
        return float(bool(matches))
    found = matches[-1].group(min(1, matches[-1].re.groups)) if matches else None
    return _equals(found, cell(task, column), ignore_case)


def math(
    completion: str, messages: list[Message], task: Row, column: str, rollout: Any = None
) -> float | None:
    from rollouts.rewards.math_answers import is_right  # sympy takes a second to import.

    answers = right if isinstance(right := cell(task, column), list) else [right]
    if whole := next((each for each in answers if isinstance(each, dict)), None):
        names = ", ".join(f"{column}.{key}" for key in whole)
        raise TypeError(f"column '{column}' holds an object and not an answer. Name one of {names}")
    reply = _UNCLOSED.sub("", final_answer(completion, messages, rollout) or "")
    verdict = is_right(reply, [each for each in answers if each is not None])
    return None if verdict is None else float(verdict)


def think_format(
    completion: str, messages: list[Message], opened_by_template: bool, rollout: Any = None
) -> float:
    is_opened = opened_by_template or _is_opened_by_template(completion, messages, rollout)
    text = f"<think>{completion}" if is_opened else completion.lstrip()
    once = text.count("<think>") == text.count("</think>") == 1
    return float(once and text.startswith("<think>") and bool(text.partition("</think>")[2].strip()))


def json_schema(
    completion: str, messages: list[Message], json_schema: dict[str, Any], rollout: Any = None
) -> float:
    from jsonschema.validators import validator_for
    from referencing import Registry

    text = (final_answer(completion, messages, rollout) or "").strip()
    fences = [] if text.startswith(("{", "[", '"')) else _FENCE.findall(text)
    try:
        value = json.loads(fences[0] if len(fences) == 1 else text, parse_constant=int)  # int refuses NaN.
    except (ValueError, RecursionError):
        return 0.0
    # An empty registry, so that a reference to a URL is an error and not a request.
    return float(validator_for(json_schema)(json_schema, registry=Registry()).is_valid(value))


def length_penalty(rollout: Any, free_tokens: int, max_tokens: int) -> float:
    return max(-1.0, min(0.0, (free_tokens - len(rollout.output_ids)) / (max_tokens - free_tokens)))


def final_answer(completion: str, messages: list[Message], rollout: Any) -> str | None:
    """What follows the reasoning. None if that never ended: what it mentions on the way is no answer."""
    *reasoning, answer = END_OF_REASONING.split(completion)
    is_unfinished = answer.lstrip().startswith(START_OF_REASONING)
    return (
        None
        if is_unfinished or (not reasoning and _is_opened_by_template(completion, messages, rollout))
        else answer
    )


def _is_opened_by_template(completion: str, messages: list[Message], rollout: Any) -> bool:
    """Then the reply was read as reasoning, though it does not begin with a tag."""
    if rollout and rollout.info.get(OPENED_REASONING) is True:
        return not completion.lstrip().startswith(START_OF_REASONING)
    reply = next((each for each in reversed(messages) if each.get("role") == "assistant"), {})
    reasoning = reply.get("reasoning_content")
    is_own = isinstance(reasoning, str) and completion.lstrip().startswith(reasoning)
    return is_own and not completion.lstrip().startswith(START_OF_REASONING)


def _equals(found: str | None, right: Any, ignore_case: bool) -> float | None:
    if right is None:
        return None

    answers = right if isinstance(right, list) else [right]
    return float(found is not None and any(_spells(found.strip(), answer, ignore_case) for answer in answers))


def _spells(text: str, answer: Any, ignore_case: bool) -> bool:
    if isinstance(answer, bool):
        return text.lower() == str(answer).lower()
    if isinstance(answer, int | float):  # A column of numbers may hold 5 as 5.0.
        return bool(_NUMBER.fullmatch(text)) and Decimal(text.replace(",", "")) == Decimal(str(answer))
    expected = (answer if isinstance(answer, str) else json.dumps(answer)).strip()
    return text.casefold() == expected.casefold() if ignore_case else text == expected
