"""What a judge is asked to write, and the only forms in which its score is believed."""

import re
from contextlib import suppress

from rollouts.chat.json_values import read_json
from rollouts.rewards.builtin import END_OF_REASONING

RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "verdict",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"reasons": {"type": "string"}, "score": {"type": "number"}},
            "required": ["reasons", "score"],
            "additionalProperties": False,
        },
    },
}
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
