"""What a judge is asked to write, and the only forms in which its score is believed."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rollouts.chat.json_values import read_json
from rollouts.rewards.builtin import END_OF_REASONING


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _response_format(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": name, "strict": True, "schema": schema}}


_GRADE = {"reasons": {"type": "string"}, "score": {"type": "number"}}
RESPONSE_FORMAT = _response_format("verdict", _object(**_GRADE))
GROUP_RESPONSE_FORMAT = _response_format(
    "verdicts", _object(verdicts={"type": "array", "items": _object(id={"type": "string"}, **_GRADE)})
)
_FENCED = re.compile(r"^```(?:json)?$(.*?)^```$", re.DOTALL | re.MULTILINE)
_SCORE = (
    r"(?:final |overall )?score(?: ?\((?:0 ?(?:-|to|\u2013) ?|out of )10\))? ?[:=] ?"
    r"(\d+(?:\.\d+)?)(?: ?(?:/|out of) ?10)?\.?"
)
_WHOLE_LINE = re.compile(_SCORE, re.IGNORECASE)
_LAST_SENTENCE = re.compile(rf"[.!] {_SCORE}\Z", re.IGNORECASE)


def read_verdict(text: str) -> tuple[float | None, str]:
    """The score out of 10 and the reasons. There is no score unless exactly one is stated, as asked."""
    answer = END_OF_REASONING.split(text)[-1].strip()
    with suppress(ValueError):
        match read_json(answer.removeprefix("```json").strip("`")):
            case {"score": int(score) | float(score), **rest} if not isinstance(score, bool):
                return (score if 0 <= score <= 10 else None), str(rest.get("reasons", text))
    lines = [" ".join(re.sub(r"[*#`]", "", line).split()) for line in answer.splitlines()] or [""]
    found = [*map(_WHOLE_LINE.fullmatch, lines), _LAST_SENTENCE.search(lines[-1])]
    scores = {float(each[1]) for each in found if each}
    return (scores.pop() if len(scores) == 1 and max(scores) <= 10 else None), text


def read_group_verdict(text: str, ids: Collection[str]) -> dict[str, tuple[float, str]]:
    """Each id's score out of 10 and reasons, or a `ValueError` that completes "The judge's answer ...".

    It is all or nothing: a judge that has lost track of one entry may have given its score to another.
    """
    match _json_in(text):
        case {"verdicts": list(entries)} | list(entries):
            pass
        case _:
            raise ValueError("has no list of verdicts")
    grades: dict[str, tuple[float, str]] = {}
    for entry in entries:
        match entry:
            case {"id": str(id_), "score": int(score) | float(score), **rest} if (
                0 <= score <= 10 and not isinstance(score, bool)
            ):
                if id_ in grades:
                    raise ValueError("grades an entry twice")
                if id_ not in ids:
                    raise ValueError("grades an entry that it was not shown")
                grades[id_] = score, str(rest.get("reasons", ""))
            case _:
                raise ValueError("has a verdict without an id, or without a score from 0 to 10")
    if len(grades) < len(ids):
        raise ValueError(f"grades only {len(grades)} of {len(ids)} entries")
    return grades


def _json_in(text: str) -> Any:
    """All of it comes first, since its reasons may quote the tag that ends reasoning."""
    answer = END_OF_REASONING.split(text)[-1]
    fenced = _FENCED.findall(answer)
    for candidate in [text, answer, *fenced[: len(fenced) == 1]]:
        with suppress(json.JSONDecodeError, RecursionError):
            return json.loads(candidate, object_pairs_hook=_without_repeats)
    raise ValueError("is not the JSON that it was asked for")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("repeats a key within an object")
    return found
