"""`base_weights`, `precision` and the 8-bit optimizer, through checkpoints and over several ranks."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.families import save_family
from tests.support.ranks import (
    FSDP,
    LORA_WITH_KL,
    alone,
    assert_close,
    assert_same_step,
    configured,
    random_samples,
    save,
    step,
    together,
)
from trainer.learner.checkpoints import read_optimizer


async def test_the_8_bit_optimizer_follows_adamw_in_a_quarter_of_its_state_and_resumes(tmp_path):
    model, moved, sizes = save_family(tmp_path / "model", "llama3"), [], []

    async def update(learner, *seeds):
        for seed in seeds:
            await learner.compute_gradients(random_samples(seed))
            await learner.update(1e-3)
        return await learner.whole_weights()

    for name in ("adamw", "adamw_8bit"):
        config = configured(model, {}, optimizer={"name": name, "beta1": 0.9})
        async with alone(config) as learner:
            before = {key: each.clone() for key, each in (await learner.whole_weights()).items()}
            await update(learner, 0, 1)
            saved = await save(learner, tmp_path / name)
            async with alone(config, saved) as resumed:
                torch.testing.assert_close(
                    await update(resumed, 2), after := await update(learner, 2), rtol=0, atol=1e-6
                )
        moved.append({key: after[key] - before[key] for key in after})
        sizes.append((saved / "optimizer.pt").stat().st_size)
    assert_close(*moved, tolerance=0.05)
    assert sizes[1] < 0.3 * sizes[0]


async def test_auto_keeps_the_format_that_the_checkpoint_was_trained_on(tmp_path, monkeypatch):
    config = configured(save_family(tmp_path / "model", "llama3"), {}, lora={"rank": 2}, precision="auto")
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr("trainer.learner.models.prefers_bfloat16", lambda _: True)
        async with alone(config) as learner:
            assert learner.models.policy.bfloat16 and learner.models.policy.module.dtype == torch.bfloat16
            await step(learner, random_samples(0))
            saved, canary = await save(learner, tmp_path / "saved"), await learner.canary()
    async with alone(config, saved) as resumed:
        assert not resumed.models.policy.bfloat16
        assert await resumed.canary() == pytest.approx(canary, abs=1e-5)


async def test_a_checkpoint_under_the_text_classes_names_resumes(tmp_path):
    """As the first release saved LoRA on Qwen3.5."""
    config = configured(
        save_family(tmp_path / "model", "qwen3_5"), {}, lora={"rank": 2}, optimizer={"beta1": 0.5}
    )

    def renamed(named):
        return {key.replace(".language_model", ""): each for key, each in named.items()}

    async with alone(config) as learner:
        await step(learner, random_samples(0))
        saved = await save(learner, tmp_path / "saved")
        weights, settings = saved / "adapter_model.safetensors", saved / "adapter_config.json"
        save_file(renamed({key: each.clone() for key, each in load_file(weights).items()}), weights)
        torch.save(renamed(torch.load(saved / "optimizer.pt")), saved / "optimizer.pt")
        settings.write_text(json.dumps(json.loads(settings.read_text().replace(".language_model", ""))))
        assert not any("language_model" in name for name in read_optimizer(saved))
        async with alone(config, saved) as resumed:
            await assert_same_step(resumed, learner, random_samples(1))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("qwen3_5_moe", {**LORA_WITH_KL, "base_weights": "nf4"}, 1e-4),
        ("gemma4", {**LORA_WITH_KL, "base_weights": "bfloat16", "gradient_checkpointing": True}, 1e-4),
        ("gpt_oss", {"precision": "bfloat16", "loss": {"name": "cispo"}}, 0.05),
        ("gemma3", {}, 1e-4),
    ],
)
async def test_fsdp_gives_the_step_of_one_process(family, settings, tolerance, tmp_path):
    config = configured(save_family(tmp_path, family), FSDP, **settings)
    async with alone(config) as one, together(config) as two:
        assert two.models.policy.why_no_trees is None
        await assert_same_step(two, one, random_samples(0), tolerance=tolerance)
