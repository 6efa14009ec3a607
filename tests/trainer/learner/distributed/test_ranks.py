"""Real processes, over gloo, compute what one does. A start takes seconds, so each test asks several things."""

import asyncio
import os
import signal

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rollouts import CoppiceError
from rollouts.engines.weights import CANARY_IDS
from tests.support.models import save_tiny_model
from tests.support.ranks import (
    DDP,
    FSDP,
    GSPO,
    LORA_WITH_KL,
    WAIT_SECONDS,
    alone,
    assert_close,
    assert_same_step,
    assert_same_steps,
    configured,
    kill_during_a_pass,
    other_ranks,
    random_samples,
    save,
    step,
    stored_weights,
    together,
)
from tests.support.training import series, train
from tests.trainer.learner.test_invariant import plain
from trainer.sampling.weight_sync import WeightSync

KILLED = r"Learner process 1 was killed \(SIGKILL\)"


@pytest.fixture(autouse=True)
def nodes_meet_on_loopback(monkeypatch):
    monkeypatch.setenv("COPPICE_WORKER_ADDRESS", "127.0.0.1")


def listening(process):
    return {(each.laddr.ip, each.laddr.port) for each in process.net_connections() if each.status == "LISTEN"}


async def test_the_canary_is_in_float32_at_any_precision(tiny_model):
    logprobs = plain(tiny_model)(torch.tensor([CANARY_IDS])).logits[0, :-1].log_softmax(-1)
    config = configured(tiny_model, {}, precision="bfloat16", sampling={"temperature": 0.5})
    async with alone(config) as learner:
        assert await learner.canary() == pytest.approx(logprobs[range(64), CANARY_IDS[1:]].tolist(), abs=1e-4)
        assert learner.models.policy.bfloat16
        weights = await learner.whole_weights()
        assert all(
            weights[name].data_ptr() == each.data_ptr()
            for name, each in learner.models.policy.module.named_parameters()
        )


async def test_ddp_on_two_nodes_gives_the_gradients_of_one(tiny_model):
    config = configured(tiny_model, {"nodes": 2}, loss=GSPO)
    async with alone(config) as one, together(config) as two:
        await assert_same_steps(two, one)
        assert not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} & os.environ.keys()

        def run_out(_, arguments):  # On the leader alone.
            if arguments[0].shape[1] > 12:
                raise torch.OutOfMemoryError("CUDA")

        two.models.policy.layers[1].register_forward_pre_hook(run_out)
        await assert_same_step(two, one, random_samples(7))
        assert two.token_budget < 24


@pytest.mark.full
async def test_ddp_with_lora_and_kl_can_save_after_a_rank_is_killed(tiny_model, tmp_path):
    config, before = configured(tiny_model, DDP, **LORA_WITH_KL), listening(psutil.Process())
    async with alone(config) as one, together(config) as two:
        opened = (listening(psutil.Process()) | listening(other_ranks()[1])) - before
        assert {host for host, _ in opened} == {"127.0.0.1"}
        for meant_for_the_leader in (signal.SIGTERM, signal.SIGINT):
            other_ranks()[1].send_signal(meant_for_the_leader)
        await assert_same_steps(two, one)

        kill_during_a_pass(other_ranks()[1], two)
        with pytest.raises(CoppiceError, match=KILLED):
            await asyncio.wait_for(two.compute_gradients(random_samples(5)), WAIT_SECONDS)
        async with alone(config, await save(two, tmp_path / "saved")) as resumed:
            await assert_same_step(resumed, one, random_samples(6))


async def test_fsdp_gives_the_gradients_of_one_and_resumes_on_one(tiny_model, tmp_path):
    settings = {"loss": {**GSPO, "kl_beta": 0.1}, "gradient_checkpointing": True}
    config = configured(tiny_model, FSDP, optimizer={"beta1": 0.5, "max_grad_norm": 0.1}, **settings)
    async with alone(config) as one, together(config) as two:
        for model in two.models.all:
            assert all(each.to_local().numel() * 2 == each.numel() for each in model.layers[0].parameters())
        await assert_same_steps(two, one)

        # A pause: the weights are read during a step, both are cancelled, and a checkpoint follows.
        two.token_budget = 1
        computing = asyncio.create_task(two.compute_gradients(random_samples(4, rollouts=30)))
        for _ in range(3):
            assert await two.canary() == pytest.approx(await one.canary(), abs=1e-3)
        reading = asyncio.create_task(two.whole_weights())
        await asyncio.sleep(0)
        assert computing.cancel() and reading.cancel()
        folder = await save(two, tmp_path / "saved")
        assert_close(stored_weights(folder), await one.whole_weights())
        async with alone(config, folder) as resumed:
            assert resumed.models.policy.version == 4
            await assert_same_step(two, resumed, random_samples(5))


@pytest.mark.parametrize("settings", [{}, pytest.param(LORA_WITH_KL, marks=pytest.mark.full)])
async def test_fsdp_hands_over_and_saves_in_the_middle_of_a_layer(
    settings, tiny_model, tmp_path, monkeypatch
):
    config, samples = configured(tiny_model, FSDP, **settings), random_samples(1)
    async with alone(config) as one, together(config) as two:
        await assert_same_step(two, one, samples)

        async def at_the_worst_moment(function, *arguments, **keywords):
            """Where a thread beside the step may find the model: with a layer gathered, and half computed."""

            def interrupt(*_):
                hook.remove()
                results.append(function(*arguments, **keywords))

            results, hook = [], two.models.policy.layers[0].mlp.register_forward_pre_hook(interrupt)
            await two.compute_gradients(samples)
            return results[0]

        async def written(learner, folder):
            handed = await WeightSync(learner, config, folder, "float32").publish(changed=True)
            files = (
                *handed.folder.glob("*.safetensors"),
                *(await save(learner, folder / "saved")).glob("*.safetensors"),
            )
            return [load_file(each) for each in files]

        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "to_thread", at_the_worst_moment)
            handed, saved = await written(two, tmp_path / "two")
        for found, expected in zip((handed, saved), await written(one, tmp_path / "one"), strict=True):
            assert_close(found, expected)
        expected, _ = await step(one, samples)
        assert (await two.update(1e-2))["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)


@pytest.mark.full
async def test_fsdp_with_lora_and_kl_resumes_from_one_and_fails_at_once_without_a_peer(tiny_model, tmp_path):
    config = configured(tiny_model, FSDP, optimizer={"beta1": 0.5}, **LORA_WITH_KL)
    async with alone(config) as one:
        for seed in (8, 9):
            await step(one, random_samples(seed))
        async with together(config, await save(one, tmp_path / "saved")) as two:
            await assert_same_steps(two, one)
            for name, learner in {"one": one, "two": two}.items():
                await learner.save_adapter(tmp_path / name)
            assert sorted(each.name for each in (tmp_path / "two").iterdir()) == [
                "adapter_config.json",
                "adapter_model.safetensors",
            ]
            assert_close(
                *(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("two", "one"))
            )

            other_ranks()[1].kill()
            for attempt in (two.watch(), save(two, tmp_path / "lost"), two.canary(), two.update(1.0)):
                with pytest.raises(CoppiceError, match=KILLED):
                    await asyncio.wait_for(attempt, 10)
            assert not (tmp_path / "lost").exists()


@pytest.mark.full
async def test_fsdp_distills_over_three_ranks(tmp_path):
    """Three ranks divide no layer evenly, and the teacher, of another architecture, takes no trees."""
    teacher = save_tiny_model(tmp_path / "teacher", "lfm2", seed=1)
    loss = {"name": "distill", "teacher": str(teacher)}
    config = configured(
        save_tiny_model(tmp_path / "student", "qwen3_moe"), {**FSDP, "processes": 3}, loss=loss
    )
    async with alone(config) as one, together(config) as three:
        await assert_same_steps(three, one)
        assert_close(stored_weights(await save(three, tmp_path / "saved")), await one.whole_weights())


@pytest.mark.full
async def test_fsdp_in_bfloat16_on_two_nodes_of_two_processes(tiny_model):
    """An adapter of rank 1 leaves three ranks with empty shards."""
    settings = {"lora": {"rank": 1}, "precision": "bfloat16", "loss": {"name": "cispo"}}
    config = configured(tiny_model, {**FSDP, "nodes": 2}, **settings)
    async with alone(config) as one, together(config) as four:
        assert sorted(other_ranks()) == [1, 2, 3]
        await assert_same_steps(four, one, tolerance=0.05)


@pytest.mark.full
async def test_fsdp_trains_a_parents_adapter_against_its_frozen_copy(tiny_model, tmp_path):
    async with alone(configured(tiny_model, FSDP, **LORA_WITH_KL)) as parent:
        await step(parent, random_samples(8))
        saved = await save(parent, tmp_path / "parent")
    config = configured(saved, FSDP, **LORA_WITH_KL)
    async with alone(config) as one, together(config) as two:
        assert two.models.parent_adapter == saved
        await assert_same_steps(two, one)


@pytest.mark.full
async def test_the_loop_samples_from_the_leader_of_a_ddp_learner(tiny_model, tmp_path):
    settings = {"steps": 2, "max_staleness": 0, "device": "cpu"}
    one = await train(tiny_model, tmp_path / "one", **settings)
    two = await train(tiny_model, tmp_path / "two", learner=DDP, **settings)
    assert max(series(two, "logprob_gap")) < 1e-4
    assert series(two, "grad_norm")[0] == pytest.approx(series(one, "grad_norm")[0], rel=1e-4)
    trained = dict(two.learner.models.policy.module.named_parameters())
    assert_close(stored_weights(tmp_path / "two" / "step-2"), trained, 0)
