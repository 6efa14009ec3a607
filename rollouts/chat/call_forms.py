"""Which form of tool call a template uses."""

from typing import Any, NamedTuple

from rollouts.chat import tool_calls as forms
from rollouts.chat.call_ids import with_call_ids
from rollouts.chat.spelling import Spelling
from rollouts.chat.template import CALL, QUESTION, RESULT, TOOLS, Template

_JSON_CALL = ('{"name": "', '", "arguments": ', "}")
_DEEPSEEK_CALLS = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
HERMES = Spelling(
    ('<tool_call>{"name": "', '", "arguments": ', "}</tool_call>"),
    ("", "\n", ""),
    after_prose="\n",
    results_as_user=True,
)
# These templates have a part of their family's form, by which they are known. The rest is written for them.
_PARTIAL: list[tuple[str, type[forms.CallForm], Spelling]] = [
    (
        "<｜tool▁outputs▁begin｜>",
        forms.DeepSeek,
        Spelling(
            ("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"),
            (_DEEPSEEK_CALLS[0], "\n", _DEEPSEEK_CALLS[1]),
        ),
    ),
    (
        "<｜tool▁output▁begin｜>",
        forms.DeepSeek,
        Spelling(
            ("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
            (_DEEPSEEK_CALLS[0], "", _DEEPSEEK_CALLS[1]),
        ),
    ),
    (
        "<|tool_response_start|>",
        forms.Pythonic,
        Spelling(
            ("", "(", ")"),
            ("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
            keywords=True,
            listing="template",
        ),
    ),
    (
        "<|/tool|>",
        forms.Phi,
        Spelling(_JSON_CALL, ("<|tool_call|>[", ", ", "]<|/tool_call|>"), listing="system_field"),
    ),
]
_GENERIC: list[type[forms.CallForm]] = [forms.Hermes, forms.QwenXml, forms.Llama3]
_WHOLE: list[type[forms.CallForm]] = [
    *_GENERIC,
    forms.Glm,
    forms.Gemma4,
    forms.Harmony,
    forms.Mistral,
    forms.Pythonic,
]


class Found(NamedTuple):
    form: forms.CallForm
    spelling: Spelling | None
    """None if the template lists tools and writes calls itself."""
    after_call: str = ""
    """What it then writes between a call and the text of its result."""


def call_form(template: Template, tokenizer: Any, *, generic: bool) -> Found:
    messages = [QUESTION, CALL, RESULT]
    plain, paired = (template.probe(*each, tools=TOOLS) for each in (messages, with_call_ids(messages)))
    for form in _GENERIC if generic else _WHOLE:
        text = paired if form.needs_ids else plain
        if "Listed." in text and (call := form.signature.search(text)):
            return Found(form(tokenizer), None, text[call.end() :].partition("Done.")[0])
    written = template.probe({"role": "system", "content": "", "tools": "[]"}, QUESTION)
    written += template.probe(QUESTION, {"role": "assistant", "content": "Gone."}, RESULT)
    for mark, form, spelling in _PARTIAL:
        if mark in written and not generic:
            return Found(form(tokenizer), spelling)
    return Found(forms.Hermes(tokenizer), HERMES)
