"""Supervised training through the real loop."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollouts import CoppiceError
from rollouts.collection.mixture import Source
from rollouts.prompts.tasks import Tasks
from tests.support.chat_templates import HERMES
from tests.support.scripted import TOKENIZER, play
from tests.support.training import ROWS, environment, series, train
from trainer.config import RunConfig
from trainer.preflight.run import preflight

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
