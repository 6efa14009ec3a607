import pytest

from rollouts.schema import parse
from trainer.config import RunConfig
from webapp.insights.history import EXACT_GAP, HALF_PRECISION_GAP, _rounding_gap
from webapp.runs.models import Run

TORCH = {"precision": "float32", "lora": {}, "engine": {"kind": "torch"}}
VLLM = {"precision": "float32", "lora": {}, "engine": {"kind": "vllm", "vllm": {"dtype": "float32"}}}


@pytest.mark.parametrize(
    ("device", "settings", "is_exact"),
    [
        ("cpu", {}, True),
        ("cpu", {"placement": "separate", "device": "cpu"}, True),
        ("gpu", {"engine": {"kind": "torch"}}, False),
        ("gpu", TORCH, True),
        ("gpu", {**TORCH, "base_weights": "nf4"}, True),
        ("gpu", {**TORCH, "placement": "separate"}, False),
        ("cpu", VLLM, True),
        ("cpu", {**VLLM, "base_weights": "bfloat16"}, False),
        ("gpu", VLLM, False),
        ("gpu", {**VLLM, "lora": None}, True),
    ],
)
def test_the_gap_that_rounding_explains_follows_the_formats(device, settings, is_exact):
    config = parse(RunConfig, {"model": "m", **settings}).model_dump(mode="json")
    run = Run(config=config, devices=[f"worker/{device}0"])
    assert _rounding_gap(run) == (EXACT_GAP if is_exact else HALF_PRECISION_GAP)
