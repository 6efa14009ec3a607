import asyncio
import json
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollouts import CoppiceError
from rollouts.collection.mixture import Source
from rollouts.engines.torch_engine import TorchEngine
from rollouts.prompts.tasks import Tasks
from rollouts.providers.single_turn import SingleTurn
from tests.support.models import save_tiny_model
from tests.support.scripted import TOKENIZER, python_reward
from tests.support.training import LOWER_CASE, ROWS, environment, series, train, training
from trainer.metrics.names import STEP_METRICS
from trainer.store.manifest import read_manifest
from trainer.store.memory import MemoryStore


def same_weights(first, second):
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return all(torch.equal(one.cpu(), other.cpu()) for one, other in pairs)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_staleness": 0},
        {"max_staleness": 2, "loss": {"name": "dapo"}, "group_size": 2, "groups_per_step": 16},
        {"lora": {"rank": 16}, "steps": 40, "loss": {"divergence": "topk_kl", "kl_beta": 0.01}},
        {"precision": "bfloat16", "gradient_checkpointing": True, "loss": {"name": "score_centering"}},
    ],
    ids=["synchronous", "stale", "lora", "bfloat16"],
)
async def test_a_tiny_model_learns(tiny_model, tmp_path, settings):
    run = await train(
        tiny_model, tmp_path, **{"steps": 20, "group_size": 8, "groups_per_step": 4, **settings}
    )
    rewards = series(run, "reward_mean")
    assert fmean(rewards[-4:]) > 1.5 * fmean(rewards[:3])
    assert max(series(run, "staleness_max")) == run.config.max_staleness
    assert {parameter.dtype for parameter in run.learner.parameters} == {torch.float32}
    assert sorted(run.store.checkpoints)[:2] == [10, 20] and not run.store.notices


@pytest.mark.parametrize("settings", [{}, {"lora": {}, "loss": {"kl_beta": 0.1}}], ids=["full", "lora"])
async def test_sampler_and_learner_agree_at_any_temperature_while_the_weights_move(
    tiny_model, tmp_path, settings
):
    sampling = {"max_tokens": 6, "temperature": 0.6}
    run = await train(tiny_model, tmp_path, max_staleness=0, sampling=sampling, **settings)
    assert max(series(run, "logprob_gap")) < 1e-5 and series(run, "clipped_share") == [0, 0, 0]
    for record in run.store.steps:
        calls = [call for group in record.groups for each in group.rollouts for call in each.calls]
        assert {version for call in calls for version in call.versions} == {record.step - 1}
    if settings:  # The reference is the model without its adapter, which starts as no change.
        assert series(run, "kl")[0] == pytest.approx(0, abs=1e-8) and series(run, "kl")[2] > 1e-4


async def test_a_tool_rollout_trains_exactly_its_sampled_tokens(tiny_model, tmp_path, monkeypatch):
    """The first reply is forced to be a tool call; the second is the model's own."""
    sample = TorchEngine.generate
    forced = TOKENIZER.encode('<tool_call>{"name":  "look", "arguments": {}}</tool_call><|im_end|>')
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)

    def logprobs(call):
        logits = plain(torch.tensor([call.ids])).logits[0, len(call.prompt_ids) - 1 : -1]
        return logits.log_softmax(-1)[range(len(logits)), call.output_ids]

    async def generate(engine, request):
        call = await sample(engine, request)
        if "tool_response" not in TOKENIZER.decode(request.prompt_ids):
            call.output_ids, call.versions, call.finish_reason = forced, [0] * len(forced), "stop"
            call.logprobs = logprobs(call).tolist()
        return call

    monkeypatch.setattr(TorchEngine, "generate", generate)
    spec = environment(provider={"kind": "tools", "code": "def look(): return 'a long result ' * 5"})
    (record,) = (await train(tiny_model, tmp_path, spec, steps=1, groups_per_step=1)).store.steps
    rollouts = record.groups[0].rollouts
    assert all([call.parent for call in each.calls] == [None, 0] for each in rollouts)
    tokens = sum(each.output_tokens for each in rollouts)
    loss = -sum(each.advantage * logprobs(call).sum() for each in rollouts for call in each.calls) / tokens
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(plain.parameters())))
    assert (record.metrics["loss"], record.metrics["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-3
    )
    assert record.metrics["tokens_trained"] == tokens and record.metrics["packing_saved_share"] > 0.8


async def test_metrics_are_those_documented_and_add_up(tiny_model, tmp_path):
    metrics = (await train(tiny_model, tmp_path, steps=1)).store.steps[0].metrics
    assert set(metrics) == set(STEP_METRICS)
    missing = [
        name for name, value in json.loads(json.dumps(metrics, allow_nan=False)).items() if value is None
    ]
    assert [name for name in missing if not name.startswith("environment_")] == [
        "partnered_share",
        "kl",
        "collectors",
        "groups_lost",
        "images_encoded",
    ]
    assert sum(metrics["phase_seconds"].values()) == pytest.approx(metrics["step_seconds"])
    assert metrics["components"] == {"python": pytest.approx(metrics["reward_mean"])}
    assert 0 < metrics["flops"] < metrics["flops_dense"] and 0 < metrics["entropy"] < 6


async def test_an_evaluation_sees_one_version_however_slow_it_is(tiny_model, tmp_path):
    spec = environment(f"import time\n{LOWER_CASE} + (time.sleep(0.02) or 0)", max_concurrency=2)
    run = await train(tiny_model, tmp_path, spec, held_out=True, steps=3, max_staleness=2, eval={"every": 2})
    assert [(record.step, record.tasks) for record in run.store.evaluations] == [(0, 7), (2, 7), (3, 7)]
    for record in run.store.evaluations:
        calls = [call for group in record.groups for each in group.rollouts for call in each.calls]
        assert {version for call in calls for version in call.versions} == {record.step}
    trained = AutoModelForCausalLM.from_pretrained(run.store.checkpoints[3])
    assert same_weights(trained, run.learner.models.policy.module)
    assert not same_weights(trained, AutoModelForCausalLM.from_pretrained(tiny_model))


async def test_an_epoch_trains_each_task_once(tiny_model, tmp_path):
    run = await train(tiny_model, tmp_path, steps=None, epochs=2, groups_per_step=1, max_staleness=0)
    tasks = [record.groups[0].task for record in run.store.steps]
    assert sorted(tasks[:7]) == sorted(tasks[7:]) == list(range(len(ROWS)))


async def test_the_clock_can_end_a_run(tiny_model, tmp_path):
    run = await train(tiny_model, tmp_path, steps=None, max_minutes=0.005, max_flat_steps=10_000)
    times = [0, *series(run, "train_seconds")]
    assert times[-2] < 0.3 <= times[-1] and run.version in run.store.checkpoints


async def test_one_nan_touches_only_its_rollout(tiny_model, tmp_path):
    once = "seen = []\ndef reward():\n    seen.append(1)\n    return float('nan') if len(seen) == 2 else 1"
    spec = environment(rewards=[python_reward(LOWER_CASE), python_reward(once, name="once", concurrency=1)])
    run = await train(tiny_model, tmp_path, spec, steps=1)
    assert series(run, "unscored") == [1] and series(run, "component_errors") == [{"python": 0, "once": 1}]
    assert 0 < series(run, "grad_norm")[0] < 1e3


async def test_refill_replaces_flat_groups_with_other_tasks(tiny_model, tmp_path):
    spec = environment("def reward(completion, word): return hash(completion) % 97 if len(word) == 5 else 0")
    run = await train(tiny_model, tmp_path, spec, flat_groups="refill")
    for record in run.store.steps:
        assert [len(ROWS[group.task]["word"]) for group in record.groups] == [5, 5]
    assert sum(series(run, "groups_replaced")) > 0


async def test_a_constant_reward_resamples_within_bounds_changes_nothing_and_says_why(tiny_model, tmp_path):
    spec = environment("def reward(): return 0.5")
    async with training(tiny_model, tmp_path, spec, steps=100, flat_groups="refill") as run:
        with pytest.raises(CoppiceError, match=r"reward is constant, 0\.5"):
            await run.run()
    assert series(run, "groups_replaced") == [6] * 5 and series(run, "logprob_gap") == [None] * 5
    assert same_weights(run.learner.models.policy.module, AutoModelForCausalLM.from_pretrained(tiny_model))


@pytest.mark.parametrize("later", [1, 0])
async def test_a_flat_streak_says_whether_tasks_are_solved_or_failed(tiny_model, tmp_path, later):
    code = f"def f(completions, trainer_state): return [{later}] * 4 if trainer_state.global_step else [0, 1, 0, 1]"
    running = train(tiny_model, tmp_path, environment(code), steps=50, max_staleness=0, max_flat_steps=2)
    if later:
        assert "ended at step 3" in (notice := (await running).store.notices[0]) and "all solved" in notice
    else:
        with pytest.raises(CoppiceError, match="all failed"):
            await running


@pytest.mark.parametrize("settings", [{"steps": 1}, {"steps": 50}, {"steps": 50, "max_flat_steps": 1}])
async def test_a_reward_that_always_fails_ends_the_run_with_its_error(tiny_model, tmp_path, settings):
    with pytest.raises(CoppiceError, match=r"commonest cause.*ZeroDivisionError"):
        await train(tiny_model, tmp_path, environment("def reward(): return 1 / 0"), **settings)


async def test_a_collector_that_raises_fails_the_run_at_once(tiny_model, tmp_path, monkeypatch):
    async def play(*_):
        raise LookupError("a bug")

    monkeypatch.setattr(SingleTurn, "play", play)
    with pytest.raises(ExceptionGroup) as caught:
        await train(tiny_model, tmp_path)
    assert caught.group_contains(LookupError, match="a bug")


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
async def test_an_interrupted_run_saves_all_that_resuming_needs(tiny_model, tmp_path, lora):
    async with training(tiny_model, tmp_path, steps=500, lora=lora) as first:
        running = asyncio.create_task(first.run())
        while first.version < 2:
            await asyncio.sleep(0.001)
        running.cancel()
        await asyncio.wait([running])
        await first.save()
    assert first.version == first.store.steps[-1].step
    async with training(
        tiny_model, tmp_path, lora=lora, resume_from=first.store.checkpoints[first.version]
    ) as second:
        assert second.version == first.version
        assert same_weights(first.learner.models.policy.module, second.learner.models.policy.module)
        states = [run.learner.optimizer.state_dict()["state"] for run in (first, second)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


async def test_a_model_that_takes_no_tree_trains_and_says_so(tmp_path):
    run = await train(save_tiny_model(tmp_path / "model", "mamba"), tmp_path, max_staleness=0, steps=2)
    assert "cannot take a prefix tree" in run.store.notices[0] and max(series(run, "logprob_gap")) < 1e-4


async def test_a_student_approaches_its_teacher_without_any_reward(tiny_model, tmp_path):
    loss = {"name": "distill", "teacher": str(save_tiny_model(tmp_path / "teacher", "qwen3", seed=1))}
    run = await train(
        tiny_model, tmp_path, environment(rewards=[]), steps=15, loss=loss, group_size=1, groups_per_step=8
    )
    assert series(run, "loss")[-1] < 0.7 * series(run, "loss")[0] and set(series(run, "flat_share")) == {0}


async def test_settings_that_only_the_worker_can_check_are_named(tiny_model, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher")
    tokenizer = type(TOKENIZER).from_pretrained(teacher)
    tokenizer.add_tokens(["extra"])
    tokenizer.save_pretrained(teacher)
    with pytest.raises(CoppiceError, match=r"loss\.teacher.*another tokenizer"):
        await train(tiny_model, tmp_path, loss={"name": "distill", "teacher": str(teacher)})
    with pytest.raises(CoppiceError, match=r"lora\.target_modules.*'query'"):
        await train(tiny_model, tmp_path, lora={"target_modules": ["q_proj", "query"]})


async def test_environments_are_mixed_by_weight_with_metrics_for_each(tiny_model, tmp_path):
    specs = {"letters": environment(), "constant": environment("def reward(): return 7")}
    tasks = {name: Tasks(name, ROWS, spec) for name, spec in specs.items()}
    sources = [
        Source(name, specs[name], tasks[name], tasks[name], weight)
        for name, weight in zip(specs, (3, 1), strict=True)
    ]
    run = await train(tiny_model, tmp_path, sources, steps=2, groups_per_step=4, max_staleness=0)
    assert series(run, "environment_groups") == [{"letters": 3, "constant": 1}] * 2
    assert [rewards["constant"] for rewards in series(run, "environment_reward")] == [7, 7]
    results = run.store.evaluations[-1].metrics["environments"]
    assert results["constant"]["reward_mean"] == 7 > results["letters"]["reward_mean"]


async def test_an_adapter_that_could_not_be_merged_is_refused(tiny_model, tmp_path):
    with pytest.raises(CoppiceError, match="'lm_head' shares its weights"):
        await train(tiny_model, tmp_path, lora={"target_modules": ["lm_head"]})


async def test_a_task_that_the_template_refuses_is_named_before_any_step(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{{ raise_exception('No system role') if messages[0].role == 'system' }}x"
    )
    with pytest.raises(CoppiceError, match=r"Task \d of dataset 'words'.*No system role"):
        await train(model, tmp_path)


async def test_a_base_model_trains_with_the_template_that_it_is_given(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    with pytest.raises(CoppiceError, match=r"no chat template.*`chat_template`"):
        await train(model, tmp_path)
    template = "{{ raise_exception('No mood') if mood != 'calm' }}{{ messages[-1].content }}{{ eos_token }}"
    kwargs = {"mood": "calm", "mod": 1}
    store = (await train(model, tmp_path, steps=1, chat_template=template, chat_template_kwargs=kwargs)).store
    assert 1 in store.checkpoints and any("never reads `mod`" in notice for notice in store.notices)


async def test_a_resumed_run_remembers_its_rewards_and_its_flat_steps(tiny_model, tmp_path):
    spec = environment(
        "def f(completions, trainer_state): return [1, 1, 1, int(trainer_state.global_step > 0)]"
    )
    saved = (await train(tiny_model, tmp_path, spec, steps=2, max_staleness=0)).store.checkpoints[2]
    resumed = {"resume_from": saved, "store": MemoryStore(read_manifest(saved), groups_per_step=2)}
    second = await train(tiny_model, tmp_path, spec, steps=50, max_flat_steps=2, **resumed)
    assert second.version == 3 and "all solved" in second.store.notices[0]


async def test_training_waits_for_a_group_that_is_slower_than_three_steps(tiny_model, tmp_path, monkeypatch):
    play, store, held_at = SingleTurn.play, MemoryStore(), []

    async def slow_once(provider, task, policy):
        outcome = await play(provider, task, policy)
        if task.index == 0 and not held_at:
            held_at.append(None)
            while not store.steps:
                await asyncio.sleep(0.01)
            await asyncio.sleep(1)
            held_at.append(len(store.steps))
        return outcome

    monkeypatch.setattr(SingleTurn, "play", slow_once)
    run = await train(tiny_model, tmp_path, store=store, steps=3, shuffle=False, max_staleness=1)
    assert held_at == [None, 1] and max(series(run, "staleness_max")) == 1
    assert sorted(group.task for step in store.steps for group in step.groups) == list(range(6))
    assert series(run, "phase_seconds")[1]["waiting"] > 0


async def test_the_weights_before_a_gradient_that_is_not_finite_can_be_saved(tiny_model, tmp_path):
    async with training(tiny_model, tmp_path) as run:
        run.learner.parameters[0].register_hook(
            lambda gradient: gradient * torch.nan if run.version else gradient
        )
        with pytest.raises(ExceptionGroup) as caught:
            await run.run()
        await run.save()
    assert caught.group_contains(CoppiceError, match="step 2 is not finite")
    assert all(
        each.isfinite().all()
        for each in AutoModelForCausalLM.from_pretrained(run.store.checkpoints[1]).parameters()
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
async def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(CoppiceError, match="was given a GPU"):
        await train(tiny_model, tmp_path)
