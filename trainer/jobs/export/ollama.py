"""A Modelfile with the prompt that the model was trained on.

Ollama does not run Jinja. Left to itself it picks a Go template that looks alike, or none.
"""

import json
import re
from pathlib import Path

from rollouts.chat.format import ChatFormat
from rollouts.chat.template import TemplateRefusal

MARKS = {"system": "Coppicesystem", "user": "Coppiceuser", "assistant": "Coppiceassistant"}


def write_modelfile(folder: Path, chat: ChatFormat) -> None:
    """Writes none if the template does more to a plain conversation than put text around its messages."""
    try:
        start, prompt_end = _around(chat, "user")
        before_system, after_system, _ = _around(chat, "system", "user")
        _, before_reply, after_reply, _ = _around(chat, "user", "assistant", "user")
    except (TemplateRefusal, ValueError):
        return
    tokenizer = json.loads((folder / "tokenizer_config.json").read_bytes())
    if tokenizer.get("add_bos_token"):  # Then Ollama adds it too.
        bos = tokenizer.get("bos_token") or ""
        bos = bos["content"] if isinstance(bos, dict) else bos
        start, before_system = start.removeprefix(bos), before_system.removeprefix(bos)
    actions = [
        *(
            "if .System",
            _quoted(before_system),
            ".System",
            _quoted(after_system),
            "else",
            _quoted(start),
            "end",
        ),
        *("range .Messages", 'if eq .Role "user"', ".Content", 'else if eq .Role "assistant"'),
        *(_quoted(before_reply), ".Content", _quoted(after_reply), "end", "end", _quoted(prompt_end)),
    ]
    template = "\n".join(f"{{{{- {action} -}}}}" for action in actions)
    lines = [
        "FROM .",
        f'TEMPLATE """{template}"""',
        *(f"PARAMETER stop {_quoted(chat.decode([each]))}" for each in sorted(chat.stop_ids)),
        "PARAMETER repeat_penalty 1",  # It was trained without one, and Ollama's default is 1.1.
    ]
    (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _around(chat: ChatFormat, *roles: str) -> list[str]:
    """The text before, between and after such messages."""
    text = chat.decode(chat.render([{"role": role, "content": MARKS[role]} for role in roles], []))
    parts = re.split(f"({'|'.join(MARKS.values())})", text)
    if parts[1::2] != [MARKS[role] for role in roles]:
        raise ValueError("The template drops, repeats or moves a message.")
    return parts[::2]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
