"""The tokens with which a template ends an assistant's turn. A model's config files do not always list them."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from rollouts.chat.template import ANSWER, FOLLOW_UP, QUESTION, Template


@dataclass(frozen=True)
class TurnEnds:
    ids: frozenset[int]
    kept_in_history: bool
    """Whether an answer still ends with a stop token once the conversation goes on. gpt-oss's does not."""
    name_the_speaker: bool
    """Whether a stop token says who speaks next, so that one cannot stand in for another."""

    @classmethod
    def of(cls, template: Template, tokenizer: Any, declared: set[int], after_call: str) -> Self:
        """`after_call` is what the template writes between a tool call and the text of its result."""
        added = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip()}

        def tokens_in(text: str) -> list[int]:
            """None unless the text begins with one: a turn that ends in plain text has no token to stop at."""
            present = sorted((token for token in added if token in text), key=len, reverse=True)
            pattern = re.compile("|".join(map(re.escape, present)) or "(?!)")
            found = [added[token] for token in pattern.findall(text)]
            return found if pattern.match(text) or declared.intersection(found) else []

        last = tokens_in(template.probe(QUESTION, ANSWER, prompts=False).partition("Gone.")[2])
        later = template.probe(QUESTION, ANSWER, FOLLOW_UP).partition("Gone.")[2]
        earlier = tokens_in(later.partition("Again.")[0])
        both = [
            pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))
        ]
        # GLM has no closing token: the next speaker's own ends the turn.
        ends = {*([id_ for id_ in both if id_ in declared] or both or last or earlier)[:1]}
        closing = tokens_in(after_call)
        ends.update(([id_ for id_ in closing if id_ in declared | ends] or closing)[:1])
        is_kept = not earlier or bool((declared | ends).intersection(earlier))
        return cls(frozenset(ends), is_kept, len(ends) > 1 or bool(earlier and not last))
