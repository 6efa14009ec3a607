"""An exported template, in transformers' hands alone, renders the prompts that were trained on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts.chat.format import ChatFormat
from rollouts.chat.portable import portable_template
from rollouts.chat.template import TemplateRefusal
from tests.rollouts.chat.test_templates import HELLO, TOOLS
from tests.support.chat_templates import CALLS, templated
from tests.support.models import CHATML
from tests.support.scripted import TOKENIZER

texts = st.sampled_from(["", "red", " a\n", 'é "<b>" \\ {{ x }}'])
values = st.recursive(
    texts
    | st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.sampled_from([0.5, 1e-7, "\r\b\N{GRINNING FACE}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
arguments = st.dictionaries(st.sampled_from(["text", "tags"]), values, max_size=2)


def calling(content, given):
    ids = [f"abcdefgh{number}" for number in range(len(given))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": "save", "arguments": each}}
        for id_, each in zip(ids, given, strict=True)
    ]
    results = [{"role": "tool", "name": "save", "tool_call_id": id_, "content": content} for id_ in ids]
    return [{"role": "assistant", "content": content, "tool_calls": calls}, *results]


roles = st.sampled_from(["system", "user", "user", "assistant", "tool"])
said = st.builds(lambda role, content: [{"role": role, "content": content}], roles, texts)
turns = said | st.builds(calling, texts, st.lists(arguments, min_size=1, max_size=2))
conversations = st.builds(
    lambda opening, later: [*opening, *HELLO, *(message for turn in later for message in turn)],
    st.just([]) | st.builds(lambda text: [{"role": "system", "content": text}], texts),
    st.lists(turns, max_size=4),
)
QUICK = ["smollm2", "gemma3", "phi4_mini", "lfm2"]


def rendered(tokenizer, template, messages, tools=None, **kwargs):
    return tokenizer.apply_chat_template(
        messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False, **kwargs
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in CALLS]
)
def test_it_renders_what_was_trained_on(name):
    tokenizer = templated(name)
    chat = ChatFormat(tokenizer, template_kwargs={"enable_thinking": False})
    portable, compared = portable_template(chat), []

    @settings(max_examples=40, deadline=None)
    @given(conversations, st.sampled_from([[], TOOLS, TOOLS * 2]))
    def check(messages, tools):
        try:
            trained = chat.decode(chat.render(messages, tools))
        except TemplateRefusal:
            return
        compared.append(messages)
        assert rendered(tokenizer, portable, messages, tools or None) == trained

    check()
    assert len(compared) >= 10


@settings(max_examples=30, deadline=None)
@given(values)
def test_variables_become_defaults_that_a_caller_may_change(value):
    template = "\n  {% macro shown() %}{{ mood | tojson }}{% endmacro %}{{ shown() }}" + CHATML
    chat = ChatFormat(TOKENIZER, template=template, template_kwargs={"mood": value})
    portable = portable_template(chat)
    assert rendered(TOKENIZER, portable, HELLO) == chat.decode(chat.render(HELLO, []))
    assert rendered(TOKENIZER, portable, HELLO, mood=77).startswith("\n77<|im_start|>")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_template_that_needs_nothing_is_left_as_it_is(name):
    assert portable_template(ChatFormat(templated(name))) == templated(name).chat_template
