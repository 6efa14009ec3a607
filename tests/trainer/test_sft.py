"""Supervised training through the real loop."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts import CoppiceError
from rollouts.collection.mixture import Source
from rollouts.prompts.demonstrations import for_demonstrations
from rollouts.prompts.tasks import Tasks
from tests.support.chat_templates import HERMES
from tests.support.scripted import TOKENIZER, play
from tests.support.training import ROWS, environment, series, train
from trainer.config import RunConfig
from trainer.preflight.run import preflight
from webapp.curation.conversations import rows_of

SFT = {"loss": {"name": "sft"}, "sampling": {"max_tokens": 6, "temperature": 0.5}}
ECHO = {"user": "{{ word }}", "assistant": "{{ word }}"}
TOOLS = {"kind": "tools", "code": "def save(text: str):\n    'Saves.'\n    return 'saved'"}
CALL = {"id": "1", "type": "function", "function": {"name": "save", "arguments": json.dumps({"text": "a"})}}
WITH_A_CALL = [
    {"role": "user", "content": "hello"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "saved"},
    {"role": "assistant", "content": "done"},
]


def sources(rows, **spec):
    spec = environment(**{"prompt": None, **spec})
    return [Source("shown", spec, Tasks("shown", rows, spec))]


def calls_of(run):
    return [call for group in run.store.steps[0].groups for each in group.rollouts for call in each.calls]


async def test_the_loss_is_transformers_own_and_the_model_learns_the_column(tiny_model, tmp_path):
    spec = environment("def reward(completion, word):\n    return completion == word", prompt=ECHO)
    settings = {**SFT, "steps": 40, "groups_per_step": len(ROWS), "eval": {"every": None}}
    run = await train(tiny_model, tmp_path, spec, held_out=True, **settings)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tiny_model),
        AutoTokenizer.from_pretrained(tiny_model),
    )
    losses = []
    for row in ROWS:
        asked = [{"role": "user", "content": row["word"]}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(row["word"], add_special_tokens=False), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + reply])
        losses += [model(torch.tensor([prompt + reply]), labels=labels).loss.item()] * len(reply)
    assert series(run, "loss")[0] == pytest.approx(sum(losses) / len(losses), rel=1e-4)
    assert [each.reward_mean for each in run.store.evaluations] == [0, 1]
    first = run.store.steps[0].metrics
    assert (first["rollouts"], first["unscored"], first["logprob_gap"]) == (len(ROWS), 0, None)
    assert first["tokens_computed"] < first["tokens_dense"]


async def test_a_conversation_with_tools_trains_under_the_ids_that_a_rollout_would_have(tiny_model, tmp_path):
    shown = sources([{"messages": WITH_A_CALL}], provider=TOOLS)
    run = await train(tiny_model, tmp_path, shown, steps=1, groups_per_step=1, **SFT)
    (rollout,) = await play([HERMES.replace(",  ", ", ").replace("\n", ""), "done"], size=1, provider=TOOLS)
    for shown, sampled in zip(calls_of(run), rollout.calls, strict=True):
        assert TOKENIZER.decode(shown.ids) == TOKENIZER.decode(sampled.ids)
        assert (shown.prompt_ids, shown.output_ids, shown.parent) == (
            sampled.prompt_ids,
            sampled.output_ids,
            sampled.parent,
        )


async def test_a_saved_rollout_trains_under_the_ids_that_it_was_sampled_with(tiny_model, tmp_path):
    replies = ["<tool_call>{", HERMES.replace(",  ", ", ").replace("\n", ""), "done"]
    (rollout,) = await play(replies, size=1, provider=TOOLS)
    rows = json.loads(json.dumps(list(rows_of({}, rollout.calls))))
    run = await train(tiny_model, tmp_path, sources(rows), steps=1, groups_per_step=1, **SFT)
    assert [(call.prompt_ids, call.output_ids) for call in calls_of(run)] == [
        (call.prompt_ids, call.output_ids) for call in rollout.calls[1:]
    ]


async def test_a_turn_of_weight_0_is_only_context(tiny_model, tmp_path):
    turns = [
        ("user", "a", 1),
        ("assistant", "red", 0),
        ("user", "b", 1),
        ("assistant", "blue", 1),
        ("user", "c", 1),
    ]
    messages = [{"role": role, "content": text, "weight": weight} for role, text, weight in turns]
    run = await train(
        tiny_model, tmp_path, sources([{"messages": messages}]), steps=1, groups_per_step=1, **SFT
    )
    assert [[each["content"] for each in call.messages] for call in calls_of(run)] == [
        ["a", "red", "b", "blue"]
    ]


@pytest.mark.parametrize(
    ("rows", "spec", "cause"),
    [
        (
            [{"word": "red", "said": "x"}, {"word": "a"}],
            {"prompt": ECHO | {"assistant": "It is {{ said }}"}},
            "Task 1 .* 'said'",
        ),
        ([{"messages": WITH_A_CALL[:1]}], {}, "no assistant turn"),
        ([{"messages": WITH_A_CALL}], {}, "'tools' column"),
        ([{"word": "red " * 9000}], {"prompt": ECHO}, "max_trace_tokens"),
    ],
)
async def test_a_row_that_is_no_demonstration_fails_the_run_at_its_start(
    tiny_model, tmp_path, rows, spec, cause
):
    with pytest.raises(CoppiceError, match=cause):
        await train(tiny_model, tmp_path, sources(rows, **spec), **SFT)


async def test_the_preflight_trains_on_demonstrations(tiny_model, tmp_path):
    config = RunConfig.model_validate({"model": str(tiny_model), **SFT})
    verdicts = {
        each.name: each.verdict for each in await preflight(config, sources(ROWS, prompt=ECHO), tmp_path)
    }
    assert "failed" not in verdicts.values()
    assert (verdicts["memory"], verdicts["logprobs"]) == ("passed", "skipped")


async def test_a_reply_follows_the_opening_text_and_schemas_that_a_rollout_gets(tiny_model, tmp_path):
    code = "class Desk:\n  def reset(self, task):\n    return f'Use {sorted(task)}.'\n  def save(self):\n    pass"
    spec = environment(prompt=ECHO, provider={"kind": "tools", "code": code}, hidden_columns=["key"])
    row = {"word": "red", "key": 1, "tools": [{"name": "outdated", "parameters": {}}]}
    shown = [Source("shown", spec, Tasks("shown", [row], for_demonstrations(spec, list(row))))]
    (call,) = calls_of(await train(tiny_model, tmp_path, shown, steps=1, groups_per_step=1, **SFT))
    assert [each["content"] for each in call.messages] == ["red\n\nUse ['tools', 'word'].", "red"]
    assert [each["function"]["name"] for each in call.tools] == ["save"]


async def test_named_conversations_get_the_system_prompt_unless_an_agent_wrote_them(tiny_model, tmp_path):
    prompt, rows = {"system": "Be brief.", "user": "{{ word }}"}, [{"messages": WITH_A_CALL[::3]}]
    spec = environment(prompt=prompt)
    shown = [Source("shown", spec, Tasks("shown", rows, for_demonstrations(spec, ["messages"])))]
    (call,) = calls_of(await train(tiny_model, tmp_path, shown, steps=1, groups_per_step=1, **SFT))
    assert [each["content"] for each in call.messages] == ["Be brief.", "hello", "done"]
    of_an_agent = environment(prompt=prompt, provider={"kind": "external"})
    assert for_demonstrations(of_an_agent, ["messages"]).prompt is None


async def test_a_run_says_that_an_agents_prompt_is_missing(tiny_model, tmp_path):
    shown = sources(ROWS, prompt=ECHO, provider={"kind": "external"})
    run = await train(tiny_model, tmp_path, shown, steps=1, groups_per_step=1, **SFT)
    assert any("external provider adds" in notice for notice in run.store.notices)
