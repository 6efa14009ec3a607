"""What is kept of a rollout for searching."""

from typing import NamedTuple

from rollouts import types
from webapp.fields import storable
from webapp.trajectories.reading import turns_of

MAX_TOOL_NAME = 200  # A model can make up a name that is too long for an index.


class Written(NamedTuple):
    text: str
    tools: list[str]


def folded(text: str) -> str:
    """Case is folded once, when text is stored: doing so in a search would take most of its time."""
    # Python lowers a sigma by its place in the word, so a part of a word might not match the whole.
    return (
        storable(text).lower().replace("\N{GREEK SMALL LETTER FINAL SIGMA}", "\N{GREEK SMALL LETTER SIGMA}")
    )


def written_by(rollout: types.Rollout) -> Written:
    """The replies of every trace, with their reasoning and tool calls. A prompt's worked examples are not."""
    turns = turns_of([call.messages[-1] for call in rollout.calls if call.messages])
    parts, tools = [], set()
    for turn in turns:
        parts += [turn.thinking, turn.text]
        for request in turn.requests:
            parts += [request.name, *(f"{name}: {value}" for name, value in request.arguments)]
            tools.add(request.name[:MAX_TOOL_NAME])
    # The last reply is also kept as it was sampled, with its tags, in place of its parts.
    last = (turns[-1].thinking, turns[-1].text) if turns else ()
    parts = [part for part in parts if not (part in last and part in rollout.completion)]
    parts += [rollout.completion, rollout.error or ""]
    parts += [f"{cause}\n{message}" for cause, message in rollout.crashes.items()]
    return Written(folded("\n".join(filter(None, parts))), sorted(tools - {""}))
