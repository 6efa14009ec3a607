"""What sets the families' conversations apart: where turns end, their calls' syntax, and what they refuse."""

import copy
import inspect
import itertools
import json
from datetime import datetime, timedelta

import pytest

from rollouts import Outcome, Policy
from rollouts.chat.format import ChatFormat
from rollouts.chat.settings import RESERVED_NAMES
from rollouts.errors import InvalidInput
from rollouts.policy import recorded_rollout
from rollouts.rewards.builtin import exact_match
from rollouts.schema import parse
from tests.rollouts.chat.test_templates import HELLO, RESULT, TOOLS, policy_for, reply_to, two_turns
from tests.support.chat_templates import CALLS, DEEPSEEK, DEEPSEEK_EOS, GEMMA4, GLM, templated
from tests.support.families import FAMILIES
from tests.support.scripted import TOKENIZER, scripted_sampler
from trainer.config import RunConfig

ANSWERS = {
    "gptoss": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>red",
    "gemma4": "<|channel>thought\nhm\n<channel|>red<turn|>",
    "mistral_large_4": "[THINK]hm[/THINK]red",
    "glm4moe": "\n<think>hm</think>\nred<|user|>",
    "deepseek_r1_distill": "hm\n</think>\n\nred",
}


def prompt(template, messages, tools=(), **kwargs):
    chat = ChatFormat(templated(template), template_kwargs=kwargs)
    return chat.decode(chat.render(messages, list(tools)))


def test_every_family_has_a_call_to_test_with():
    assert {family.template for family in FAMILIES.values()} <= set(CALLS)


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen3", "<|im_end|>"),
        ("gemma3", "<eos> <end_of_turn>"),
        ("gemma4", "<eos> <turn|> <|tool_response>"),
        ("gptoss", "<|return|> <|call|>"),
        ("phi4_mini", "<|endoftext|> <|end|>"),
        ("glm4moe", "<|endoftext|> <|user|> <|observation|>"),
        ("mistral_large_4", "</s>"),
        ("deepseekv3", DEEPSEEK_EOS),
    ],
)
def test_replies_stop_where_the_template_ends_a_turn_and_nowhere_within_one(template, stops):
    chat = ChatFormat(templated(template))
    assert {chat.decode([token]) for token in chat.stop_ids} == set(stops.split())
    assert not chat.warnings()


def test_a_template_whose_turns_end_in_plain_text_is_warned_of():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    [(problem, _)] = ChatFormat(TOKENIZER, template=template).warnings()
    assert "no special token" in problem


@pytest.mark.parametrize("template", ANSWERS)
async def test_reasoning_is_set_apart_from_an_answer_and_the_conversation_goes_on(template):
    reply, first, second = await two_turns(template, ANSWERS[template], {"role": "user", "content": "More."})
    assert reply.message == {"role": "assistant", "content": "red", "reasoning_content": "hm"}
    assert exact_match(reply.text, [reply.message], {"answer": "red"}, "answer", False) == 1
    shown = templated(template).decode(second.prompt_ids)
    assert first.finish_reason == "stop" and "red" in shown and "More." in shown
    # Only Mistral's keeps the reasoning of earlier answers.
    assert (second.parent == 0) == ("hm" in shown) == (template == "mistral_large_4")


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "glm4moe", "mistral_large_4", "deepseekv3_v4"])
async def test_call_after_call_is_one_trace(template):
    policy, messages = policy_for(template, [CALLS[template]] * 3), [*HELLO]
    for _ in range(3):
        messages += [(await policy.chat(messages, TOOLS)).message, RESULT]
    assert [call.parent for call in recorded_rollout(policy, Outcome([])).calls] == [None, 0, 1]


GIVEN = {"text": 'a, b: "c"\n', "force": True, "count": 7, "tags": ["x", {"y": 1.5}]}
AS_JSON = json.dumps(GIVEN)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (
            "gemma4",
            '<|tool_call>call:save{text:<|"|>a, b: "c"\n<|"|>,force:true,count:7,tags:[<|"|>x<|"|>,{y:1.5}]}'
            "<tool_call|><|tool_call>call:load{}<tool_call|>",
        ),
        (
            "glm4moe",
            '<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>a, b: "c"\n</arg_value><arg_key>force</arg_key>'
            "<arg_value>true</arg_value><arg_key>count</arg_key><arg_value>7</arg_value><arg_key>tags</arg_key>"
            '<arg_value>["x", {"y": 1.5}]</arg_value>\n</tool_call>\n<tool_call>load\n</tool_call>',
        ),
        (
            "lfm2_v2",
            """<|tool_call_start|>[save(text='a, b: "c"\\n', force=True, count=7, tags=["x", {"y": 1.5}]), load()]"""
            "<|tool_call_end|>",
        ),
        ("mistral_large_4", f"[TOOL_CALLS]save[ARGS]{AS_JSON}[TOOL_CALLS]load[ARGS]{{}}"),
        (
            "phi4_mini",
            f'<|tool_call|>[{{"name": "save", "arguments": {AS_JSON}}}, {{"name": "load"}}]<|/tool_call|>',
        ),
        (
            "deepseekv3_v5",
            DEEPSEEK(
                f"save<｜tool▁sep｜>{AS_JSON}<｜tool▁call▁end｜><｜tool▁call▁begin｜>load<｜tool▁sep｜>{{}}"
            ),
        ),
    ],
)
async def test_prose_and_several_typed_calls_are_read(template, text):
    reply = await reply_to(template, f"Saving.{text}")
    assert reply.message["content"] == "Saving."
    assert json.dumps([(call.name, call.arguments) for call in reply.tool_calls]) == json.dumps(
        [("save", GIVEN), ("load", {})]
    )


@pytest.mark.parametrize(
    "template", ["gptoss", "gemma4", "glm4moe", "mistral_large_4", "lfm2_v2", "deepseekv3_v4"]
)
async def test_the_answer_to_a_malformed_call_reaches_the_model(template):
    text = CALLS[template].replace('"a"', '"a').replace('a<|"|>', "a").replace("</arg_value>", "")
    reply, _, second = await two_turns(template, text, {**RESULT, "content": "Error: unreadable"})
    assert reply.tool_calls[0].error and "tool_calls" not in reply.message
    assert "Error: unreadable" in templated(template).decode(second.prompt_ids)


async def test_gemma_4_goes_on_after_prose_and_names_each_result_for_its_own_call():
    text = f"Saving.<|tool_call>call:load{{}}<tool_call|>{GEMMA4}"
    policy = policy_for("gemma4", [text, "done"])
    reply = await policy.chat(HELLO, TOOLS)
    await policy.chat([*HELLO, reply.message, {**RESULT, "name": "load", "content": "7"}, RESULT], TOOLS)
    assert (
        templated("gemma4")
        .decode(recorded_rollout(policy, Outcome([])).calls[1].prompt_ids)
        .endswith(
            f'{text}response:load{{value:<|"|>7<|"|>}}<tool_response|>'
            '<|tool_response>response:save{value:<|"|>42<|"|>}<tool_response|>'
        )
    )


@pytest.mark.parametrize(
    ("text", "following"),
    [
        (GLM.replace("<|observation|>", "<|user|>"), [RESULT]),
        ("red<|user|>", [{"role": "system", "content": "42"}, *HELLO]),
    ],
)
async def test_glm_starts_afresh_where_another_speaks_than_its_stop_token_announced(text, following):
    policy = policy_for("glm4moe", [text, "done"])
    messages = [*HELLO, (await policy.chat(HELLO, TOOLS)).message, *following]
    await policy.chat(messages, TOOLS)
    second = recorded_rollout(policy, Outcome([])).calls[1]
    assert templated("glm4moe").decode(second.prompt_ids) == prompt("glm4moe", messages, TOOLS)


# In the manner of Mistral 7B v0.3 and Nemo, whose templates the trl wheel lacks.
WANTS_IDS = (
    "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{{ raise_exception('Bad id') if c.id | length != 9 }}{{ dict(c.function, id=c.id) | tojson }}{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}{{ raise_exception('Bad id') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.content }} for {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ m.content }}</s>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(("written", "id_"), [(', "id": "Ab3dEf6h9"', "Ab3dEf6h9"), ("", "call00001")])
async def test_a_mistral_result_bears_the_id_that_was_sampled_or_else_a_valid_one(written, id_):
    tokenizer = copy.deepcopy(templated("mistral_v3"))
    tokenizer.chat_template = WANTS_IDS
    text = f'[TOOL_CALLS] [{{"name": "save", "arguments": {{}}{written}}}]'
    policy = Policy(scripted_sampler([text, "done"], tokenizer), seed=0)
    reply = await policy.chat(HELLO, TOOLS)
    await policy.chat([*HELLO, reply.message, {**RESULT, "tool_call_id": "call_of_a_client"}], TOOLS)
    shown = tokenizer.decode(recorded_rollout(policy, Outcome([])).calls[1].prompt_ids)
    assert shown.endswith(f"{text}</s>[TOOL_RESULTS]42 for {id_}[/TOOL_RESULTS]")


def test_user_turns_in_a_row_are_joined_only_where_roles_must_alternate():
    messages = [*HELLO, {"role": "user", "content": "again"}]
    assert "<start_of_turn>user\nhello\n\nagain<end_of_turn>" in prompt("gemma3", messages)
    assert "hello<|im_end|>\n<|im_start|>user\nagain" in prompt("qwen3", messages)


def test_a_system_message_that_is_refused_begins_the_users_turn():
    messages = [{"role": "system", "content": "Hurry."}, *HELLO]
    assert prompt("mistral_v3", messages) == "<s>[INST] Hurry.\n\nhello [/INST]"


@pytest.mark.parametrize("calls_before_midnight", [1, 2])
async def test_a_conversation_goes_on_past_midnight(monkeypatch, calls_before_midnight):
    policy, readings = policy_for("gptoss", [CALLS["gptoss"], "done"]), itertools.count()

    class Clock:
        def now():
            return datetime(2030, 1, 1) + timedelta(days=next(readings) >= calls_before_midnight)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
    monkeypatch.setattr("rollouts.policy.check_turn_shown", lambda *_: None)  # It would read the clock too.
    await policy.chat([*HELLO, (await policy.chat(HELLO, TOOLS)).message, RESULT], TOOLS)
    second = recorded_rollout(policy, Outcome([])).calls[1]
    assert next(readings) > 2 and second.parent == 0
    assert "2030-01-01" in templated("gptoss").decode(second.prompt_ids)


def test_thinking_can_be_turned_off_and_a_misspelt_variable_is_warned_of():
    assert prompt("qwen3", HELLO, enable_thinking=False).endswith("<think>\n\n</think>\n\n")
    chat = ChatFormat(templated("qwen3"), template_kwargs={"enable_thinking": False, "thinking": False})
    assert [problem for problem, _ in chat.warnings()] == [
        "The chat template never reads `thinking`, so it has no effect."
    ]


def test_every_argument_of_apply_chat_template_is_reserved():
    assert set(inspect.signature(type(TOKENIZER).apply_chat_template).parameters) <= RESERVED_NAMES


@pytest.mark.parametrize(
    ("setting", "value", "why"),
    [
        ("chat_template_kwargs", {"add_generation_prompt": False}, "belongs to apply_chat_template"),
        ("chat_template_kwargs", {"a b": 1}, "cannot be the name"),
        ("chat_template_kwargs", {"a": float("nan")}, "finite"),
        ("chat_template_kwargs", {"a": "x" * 20_000}, "at most 20,000"),
        ("chat_template", "{% for m in messages %}", "not valid: line 1"),
        ("chat_template", "templates/chatml.jinja", "not a name or a path"),
    ],
)
def test_bad_chat_settings_are_refused_by_name(setting, value, why):
    with pytest.raises(InvalidInput) as refusal:
        parse(RunConfig, {"model": "m", setting: value})
    assert why in refusal.value.problems[setting]


def test_a_template_with_transformers_generation_tag_is_taken():
    template = templated("qwen3_training").chat_template
    assert "endgeneration" in template
    assert parse(RunConfig, {"model": "m", "chat_template": template}).chat_template == template
