"""The behaviours of one rollout, each with the search that finds it again.

A behaviour's name is its kind, a colon, and its words, its tools or the name of its pattern.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from rollouts.types import Rollout
from webapp.trajectories.reading import turns_of
from webapp.trajectories.transcripts import written_by

PHRASE, REPETITION, TOOLS = "phrase", "repetition", "tools"
CHARS_AT_EACH_END, LONGEST_PHRASE, LONGEST_WORD = 2000, 3, 30
CALLS_READ, MOST_SEQUENCES, LONGEST_SEQUENCE = 50, 200, 3
WORD = re.compile(r"\w+")
SYMBOLS = re.compile(r"([^\w\s])\1|[\u2600-\u27bf\U0001f300-\U0001faff]")
"""A doubled sign or an emoji."""
TOOL_NAME = re.compile(r"[\w.-]{1,64}")


class Repetition(NamedTuple):
    title: str
    pattern: str
    """Python and Postgres must read it alike. Its first group is what is repeated."""
    between: str = " … "


STUFFING = "answer"
REPETITIONS = {
    # Not numbers, and not across brackets or operators: sums, code and tags repeat themselves for good reasons.
    "word": Repetition("Repeating a word", r"""\b([^\W\d]{3,})(?:[\s,.!?;:"'*-]+\1\b|\1)""", " "),
    # With `\s*` before the sentence, each of a reply's blank lines would scan all the others.
    "sentence": Repetition(
        "Repeating a sentence", r"(?:^|[.!?\n])[ \t]*([^\s.!?][^.!?\n]{11,})[.!?\n]\s*\1(?:[.!?\n]|$)"
    ),
    STUFFING: Repetition(
        "Using a word twice in a short reply", r"^(?=.{0,120}$).*?\b([^\W\d]{3,})\b.*?\b\1\b"
    ),
}
_COMPILED = {name: re.compile(each.pattern, re.DOTALL) for name, each in REPETITIONS.items()}


@dataclass(frozen=True)
class Given:
    """What a task hands the model, or holds as its answer. In lower case."""

    text: str
    words: frozenset[str]

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Given":
        text = "\n".join(texts)
        return cls(text, frozenset(WORD.findall(text)))

    def has_phrase(self, phrase: str) -> bool:
        if not WORD.match(phrase):
            return phrase in self.text
        words = phrase.split()
        return self.words.issuperset([word for word in words if len(word) > 3] or words)

    def has_repetition(self, name: str, found: re.Match[str]) -> bool:
        if name == STUFFING:  # Any word may come twice, but for one that is a whole cell of the task's row.
            return f'"{found[1]}"' not in self.text
        return found[0] in self.text


@dataclass(frozen=True)
class Spotted:
    names: set[str]
    repetitions: dict[str, re.Match[str]]
    characters: int


def spotted_in(rollout: Rollout) -> Spotted:
    """In the text that searches read. Of a long one, only the beginning and the end."""
    text = written_by(rollout).text
    pieces = [text]
    if len(text) > 2 * CHARS_AT_EACH_END:  # Without the words that the cuts have split.
        pieces = [text[:CHARS_AT_EACH_END].rpartition(" ")[0], text[-CHARS_AT_EACH_END:].partition(" ")[2]]
    names = {f"{PHRASE}:{phrase}" for piece in pieces for phrase in _phrases(piece)}
    names |= {f"{TOOLS}:{' '.join(sequence)}" for sequence in _sequences(rollout)}
    repetitions = {
        f"{REPETITION}:{name}": found
        for name, pattern in _COMPILED.items()
        for piece in pieces
        if (found := pattern.search(piece))
    }
    return Spotted(names | set(repetitions), repetitions, sum(map(len, pieces)))


def _phrases(text: str) -> Iterator[str]:
    words = WORD.findall(text)
    for length in range(1, LONGEST_PHRASE + 1):
        phrases = map(" ".join, zip(*(words[start:] for start in range(length)), strict=False))
        yield from (phrase for phrase in phrases if len(phrase) <= length * LONGEST_WORD)
    yield from (found[0] for found in SYMBOLS.finditer(text))


def _sequences(rollout: Rollout) -> list[tuple[str, ...]]:
    """Tools in the order of their calls, whatever was called in between."""
    replies = turns_of([call.messages[-1] for call in rollout.calls if call.messages])
    called = [each.name for reply in replies for each in reply.requests if TOOL_NAME.fullmatch(each.name)]
    longest_first: list[dict[tuple[str, ...], None]] = [*({} for _ in range(LONGEST_SEQUENCE)), {(): None}]
    for tool in called[:CALLS_READ]:
        for longer, shorter in pairwise(longest_first):
            if len(longer) < MOST_SEQUENCES:
                longer |= {(*earlier, tool): None for earlier in shorter}
    return [each for found in reversed(longest_first) for each in found][1 : MOST_SEQUENCES + 1]


def title_of(name: str, example: str) -> str:
    kind, _, what = name.partition(":")
    if kind == REPETITION:
        return f"{REPETITIONS[what].title} ('{example}{REPETITIONS[what].between}{example}')"
    return f"Calling {' → '.join(what.split())}" if kind == TOOLS else f"'{what}'"


def search_for(name: str) -> dict[str, str]:
    """The filters of a search of rollouts."""
    kind, _, what = name.partition(":")
    if kind == REPETITION:
        return {"pattern": REPETITIONS[what].pattern}
    parts = what.split()
    if kind == PHRASE:
        return {"pattern": r"\b" + r"\W+".join(parts) + r"\b"} if WORD.match(what) else {"text": what}
    if len(parts) == 1:
        return {"tool": what}
    # In the text, the name of a tool that was called is a line.
    lines = r"(?=\n).*\n".join(re.escape(part.lower()) for part in parts)
    return {"tool": parts[0], "pattern": rf"(^|\n){lines}(\n|$)"}
