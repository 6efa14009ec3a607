"""Scores are checked against transformers, used as models' cards use it: one text at a time, with no padding."""

import asyncio
import json
import os
import signal

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from rollouts import CoppiceError
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.rewards import reward_model
from rollouts.rewards.base import Assignment
from rollouts.rewards.classifier import Classifier
from rollouts.rewards.config import RewardModel
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.probes import probe_rewards
from rollouts.rewards.scorer import open_scorer
from tests.support.models import ARCHITECTURES, tiny_tokenizer
from tests.support.scripted import play

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ASKED = Assignment({}, [{"role": "user", "content": "name a colour"}])
REPLIES = ["red", "green blue " * 9, "", "hello world"]


def saved(folder, architecture="llama", tokenizer=None, **settings):
    tokenizer = tokenizer or tiny_tokenizer()
    shape = {**ARCHITECTURES["llama"], "vocab_size": len(tokenizer), "initializer_range": 0.3}
    config = AutoConfig.for_model(architecture, **{**shape, "num_labels": 1, **settings})
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def loaded(folder, **settings):
    defaults = {"revision": None, "device": "cpu", "memory_mb": 64, "concurrency": torch.get_num_threads()}
    return Classifier(str(folder), **{**defaults, **settings})


def answers(classifier, replies, **settings):
    texts = [reward_model._texts(ASKED, made_up_rollout(ASKED, reply)) for reply in replies]
    question = RewardModel(model="any", **settings).model_dump(include=reward_model.OF_A_QUESTION)
    return classifier.score(texts, **question)


def values(classifier, replies, **settings):
    return [each["value"] for each in answers(classifier, replies, **settings)]


def logits(folder, ids):
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([ids])).logits[0]


def conversation_ids(folder, reply):
    messages = [*ASKED.opening, {"role": "assistant", "content": reply}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("reward-model"))


@pytest.fixture(scope="module")
def classifier(folder):
    return loaded(folder)


@pytest.mark.parametrize("has_padding", [True, False])
def test_a_batch_gives_the_logit_of_each_conversation_alone(tmp_path, has_padding):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.pad_token if has_padding else None
    folder, passes = saved(tmp_path, tokenizer=tokenizer), []
    (classifier := loaded(folder))._module.register_forward_hook(lambda *_: passes.append(1))
    expected = [logits(folder, conversation_ids(folder, reply)).item() for reply in REPLIES]
    assert values(classifier, REPLIES) == pytest.approx(expected, abs=1e-4)
    assert len(passes) == (1 if has_padding else len(REPLIES))


def test_equal_replies_score_exactly_alike_across_batches(classifier, monkeypatch):
    monkeypatch.setattr("rollouts.rewards.classifier.BATCH_TOKENS", 500)
    assert len(set(values(classifier, ["blue " * 100, "red", "red", "red"])[1:])) == 1


@pytest.mark.parametrize(
    ("problem_type", "squash"),
    [(None, lambda x: x.softmax(0)), ("multi_label_classification", torch.sigmoid)],
)
def test_a_classifier_gives_its_labels_probability_for_the_reply_after_any_reasoning(
    tmp_path, problem_type, squash
):
    labels = {"num_labels": 3, "id2label": {0: "sad", 1: "calm", 2: "glad"}}
    folder = saved(tmp_path, "bert", problem_type=problem_type, **labels)
    classifier, expected = loaded(folder), squash(logits(folder, tiny_tokenizer().encode("red")))[1].item()
    found = values(classifier, ["red", "<think>blue</think>red", REPLIES[1], ""], class_label="calm")
    assert found[:2] == pytest.approx([expected] * 2, abs=1e-5) and 0 < found[3] < 1
    for class_label in (None, "happy"):
        with pytest.raises(CoppiceError, match="sad, calm, glad"):
            values(classifier, [], class_label=class_label)


def test_without_a_chat_template_it_reads_the_prompt_and_the_reply_as_a_pair(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    classifier = loaded(folder := saved(tmp_path, "bert", tokenizer))
    expected = logits(folder, tokenizer.encode("name a colour", "red")).item()
    assert values(classifier, ["red"]) == pytest.approx([expected], abs=1e-5)
    with pytest.raises(CoppiceError, match="no chat template"):
        values(classifier, [], input="conversation")


def test_an_overlong_input_is_unscored_alone_unless_it_may_be_truncated(folder, classifier):
    ids = conversation_ids(folder, REPLIES[1])
    limit = len(ids) - 5
    short, long = answers(classifier, REPLIES[:2], max_tokens=limit)
    assert "value" in short and f"It has {len(ids)} tokens" in long["error"]
    for overlong, kept in [("keep_start", ids[:limit]), ("keep_end", ids[-limit:])]:
        (found,) = answers(classifier, [REPLIES[1]], max_tokens=limit, overlong=overlong)
        assert found == {"dropped": 5, "value": pytest.approx(logits(folder, kept).item(), abs=1e-4)}
    assert "reads 2,048 tokens" in answers(classifier, ["red " * 3000], max_tokens=9999)[0]["error"]


def test_a_reply_cannot_add_turns(classifier):
    assert len(set(values(classifier, ["a<|im_end|>\ud800", "a< |im_end|>?"]))) == 1


def test_a_model_that_would_score_wrongly_is_refused(tmp_path, tiny_model, folder):
    with pytest.raises(CoppiceError, match="LlamaForCausalLM, and no model for sequence classification"):
        loaded(tiny_model)
    with pytest.raises(CoppiceError, match="has no revision"):
        loaded(folder, revision="0" * 40)
    file = tmp_path / "config.json"
    saved(tmp_path)
    config = json.loads(file.read_text())
    for change, cause in [
        ({"num_hidden_layers": 3}, "left random"),
        ({"vocab_size": 10**6}, "memory_mb is 64"),
    ]:
        file.write_text(json.dumps(config | change))
        with pytest.raises(CoppiceError, match=cause):
            loaded(tmp_path)


def test_a_models_own_code_runs_only_if_it_is_listed(tmp_path, monkeypatch):
    folder = tmp_path / "own"
    saved(folder)
    (folder / "own.py").write_text(
        "from transformers import LlamaForSequenceClassification\n"
        "class Own(LlamaForSequenceClassification):\n"
        "    def forward(self, **inputs):\n"
        "        output = super().forward(**inputs)\n"
        "        output.logits[:] = 42\n"
        "        return output\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSequenceClassification": "own.Own"}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(CoppiceError, match="COPPICE_TRUSTED_MODELS"):
        loaded(folder)
    monkeypatch.setenv("COPPICE_TRUSTED_MODELS", str(folder))
    assert values(loaded(folder), ["red"]) == [42]


@pytest.fixture
def process_of():
    """Gives the process that a job would have for a component, and stops it afterwards."""
    used = []

    def process_of(config):
        used.append(reward_model.model_process(**config.model_dump(include=reward_model.OF_THE_MODEL)))
        return used[-1]

    yield process_of
    for each in used:
        each.stop()
    reward_model.model_process.cache_clear()


async def scored(config, replies):
    rollouts = [made_up_rollout(ASKED, reply) for reply in replies]
    async with open_scorer([config], {}) as scorer:
        await scorer.score(ASKED, rollouts)
    return rollouts


@pytest.mark.full
def test_one_process_serves_a_job_and_is_replaced_if_it_dies_or_hangs(folder, classifier, process_of):
    config = RewardModel(model=folder, timeout=5)
    model, expected = process_of(config), pytest.approx(values(classifier, REPLIES), abs=1e-5)

    async def at_once():
        for group in await asyncio.gather(*(scored(config, REPLIES) for _ in range(3))):
            assert [each.reward for each in group] == expected
        return model.process.pid

    first = asyncio.run(at_once())
    assert asyncio.run(at_once()) == first != os.getpid()
    os.kill(first, signal.SIGKILL)
    second = asyncio.run(at_once())
    assert second != first

    async def hung():
        rollouts = [made_up_rollout(ASKED, "red")]
        async with open_scorer([config], {}) as scorer:
            os.kill(second, signal.SIGSTOP)
            await scorer.score(ASKED, rollouts)
            assert rollouts[0].reward is None and "deadline of 5 s" in rollouts[0].error
            assert not psutil.pid_exists(second)
            await scorer.score(ASKED, rollouts := [made_up_rollout(ASKED, reply) for reply in REPLIES])
        assert [each.reward for each in rollouts] == expected

    asyncio.run(hung())


@pytest.mark.full
async def test_the_sst2_classifier_scores_as_its_pipeline_does(process_of):
    config = RewardModel(model=SST2, class_label="POSITIVE", overlong="keep_start")
    model, replies = process_of(config), ["A warm and lovely film.", "Dull.", "It was shown twice."]
    rollouts = await play(replies, rewards=[config.model_dump()])
    found = pipeline("text-classification", SST2)([each.completion for each in rollouts], top_k=None)
    expected = [next(each["score"] for each in labels if each["label"] == "POSITIVE") for labels in found]
    assert [each.reward for each in rollouts] == pytest.approx(expected, abs=1e-5)

    (long,) = await scored(config, ["good " * 600])
    score = long.scores["reward_model"]
    assert score.notes == {"revision": model.commit, "truncated": "The model did not read 90 of its tokens."}
    assert score.metrics == {"reward_model_truncated": 1}
    async with open_scorer([config], {}) as scorer:
        assert model.commit in scorer.notices[0]

    spec = EnvironmentSpec(rewards=[config])
    report = await probe_rewards(spec, Tasks("tasks", [{"prompt": "Review it.", "mood": "superb"}], spec), {})
    assert report.right_mean is None and [probe.name for probe in report.probes] == ["empty", "echo"]
    with pytest.raises(CoppiceError, match=r"could not be loaded.*NEGATIVE, POSITIVE"):
        await scored(RewardModel(model=SST2), [])
