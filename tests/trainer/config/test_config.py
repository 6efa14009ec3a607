import pytest

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.config.sections import OptimizerConfig
from trainer.learner.optimizer import learning_rate

DISTILL = {"name": "distill", "teacher": "big"}


@pytest.mark.parametrize(
    ("settings", "field", "message"),
    [
        ({"stpes": 3}, "stpes", "Did you mean 'steps'?"),
        ({"optimizer": {"lr": 1e-5}}, "optimizer.lr", "learning_rate"),
        ({"lora": {"rnk": 8}}, "lora.rnk", "Did you mean 'rank'?"),
        ({"loss": {"name": "ppo"}}, "loss.name", "Unknown value 'ppo'"),
        ({"loss": {"name": "cispo", "delta": 2}}, "loss.delta", "Unknown setting"),
        ({"loss": "dapo"}, "loss", "mapping"),
        ({"loss": {"name": "distill"}}, "loss.teacher", "required"),
        ({"optimizer": {"learning_rate": float("nan")}}, "optimizer.learning_rate", "finite"),
        ({"sampling": {"top_p": 0.8}}, "sampling.top_p", "whole distribution"),
        ({"sampling": {"top_k": 20}}, "sampling.top_k", "whole distribution"),
        ({"sampling": {"temperature": 0}}, "sampling.temperature", "above 0"),
        ({"steps": 5, "epochs": 1}, "epochs", "steps"),
        ({"max_minutes": 5, "optimizer": {"schedule": "cosine"}}, "optimizer.schedule", "max_minutes"),
        ({"steps": 5, "optimizer": {"warmup_steps": 6}}, "optimizer.warmup_steps", "5 steps"),
        ({"optimizer": {"final_ratio": 0.1}}, "optimizer.final_ratio", "optimizer.schedule"),
        ({"loss": {"length": 8}}, "loss.length", "loss.reduction"),
        ({"loss": {"name": "dapo", "delta": 1.1}}, "loss.delta", "loss.epsilon_high"),
        ({"eval": {"top_p": 0.5}}, "eval.top_p", "eval.temperature"),
        ({"loss": {"top_k": 5}}, "loss.top_k", "loss.divergence"),
        ({"max_refills": 5}, "max_refills", "flat_groups"),
        ({"group_size": 1}, "group_size", "no advantage"),
        ({"loss": DISTILL, "flat_groups": "refill"}, "flat_groups", "distill"),
        ({"engine": {"context_length": 100}}, "sampling.max_tokens", "engine.context_length"),
        ({"deterministic": True, "max_staleness": 1}, "max_staleness", "deterministic: true needs 0"),
        ({"deterministic": True, "device": "cuda"}, "device", "deterministic: true needs cpu"),
        (
            {"deterministic": True, "engine": {"kind": "vllm"}},
            "engine.kind",
            "deterministic: true needs torch",
        ),
        (
            {"deterministic": True, "placement": "separate"},
            "placement",
            "deterministic: true needs colocated",
        ),
        ({"deterministic": True, "max_minutes": 5}, "max_minutes", "the clock"),
        ({"groups_per_step": 4096, "group_size": 1024}, "groups_per_step", "at most 1,048,576"),
        ({"token_budget": 10**9}, "token_budget", "100000000"),
        ({"eval": {"samples": 4}}, "eval.samples", "temperature"),
    ],
)
def test_a_wrong_or_contradictory_setting_is_named(settings, field, message):
    with pytest.raises(InvalidInput) as caught:
        parse(RunConfig, {"model": "any", **settings}, under="config")
    assert message in caught.value.problems[f"config.{field}"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"loss": {"name": "dr_grpo"}},
        {"epochs": 2},
        {"deterministic": True},
        {"loss": DISTILL, "lora": {}},
    ],
)
def test_stored_settings_read_back_the_same(settings):
    config = parse(RunConfig, {"model": "any", **settings})
    assert parse(RunConfig, config.model_dump(mode="json")) == config


def test_defaults():
    config = parse(RunConfig, {"model": "any"})
    assert (config.steps, config.loss.name, config.max_staleness, config.advantage.scale) == (
        40,
        "dppo",
        1,
        "group",
    )
    assert parse(RunConfig, {"model": "any", "loss": {"name": "dr_grpo"}}).advantage.scale == "none"
    assert parse(RunConfig, {"model": "any", "epochs": 1.5}).total_steps(tasks=10) == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "final_ratio": 0.5}, [0.5, 1, 1, 0.92678, 0.75, 0.57322]),
    ],
)
def test_schedules(settings, expected):
    config = OptimizerConfig(learning_rate=1, warmup_steps=2, **settings)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-5)
