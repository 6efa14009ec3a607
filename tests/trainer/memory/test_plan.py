"""Plans for the shapes of real models, on GPUs that are made up. Expected sizes are worked out by hand."""

from pathlib import Path

import pytest
from transformers import AutoConfig

from rollouts.schema import parse
from tests.support.real_shapes import real_config, real_shape
from trainer.config import RunConfig
from trainer.memory.needs import GIB, Device, Workload, learner_needs, server_needs
from trainer.memory.plan import plan_memory, split_memory
from trainer.memory.reading import shape_of
from trainer.memory.report import memory_report

GPU, CPU = Device("cuda", 80 * GIB), Device("cpu", 80 * GIB)
THRIFTY = {"gradient_checkpointing": True, "engine.cache_tokens": 16_384}


def run(changes=None, **settings):
    for name, value in (changes or {}).items():
        section, _, key = name.rpartition(".")
        settings |= {section: {**settings.get(section, {}), key: value}} if section else {key: value}
    return parse(RunConfig, {"model": "m", **settings})


@pytest.mark.parametrize(
    ("name", "billions"), [("Llama-3.1-8B", 8.03), ("Qwen3-32B", 32.76), ("gpt-oss-20b", 20.91)]
)
def test_shapes_have_the_published_sizes(name, billions):
    assert round(real_shape(name).parameters / 1e9, 2) == billions


@pytest.mark.parametrize(("name", "gigabytes"), [("Llama-3.1-8B", 24), ("Qwen3-32B", 80)])
def test_lora_fits_the_usual_cards_with_two_settings(name, gigabytes):
    model, card = real_shape(name), Device("cuda", gigabytes * 10**9, has_vllm=True)
    report = memory_report(run(lora={}), model, card)
    assert not report["fits"] and report["weights_fit"] and report["remedies"][0]["settings"] == THRIFTY
    plan = plan_memory(run(THRIFTY, lora={}), model, card)
    assert plan.fits and plan.engine == "torch"
    assert not plan_memory(run(THRIFTY, lora={}, base_weights="float32"), model, card).fits


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("Llama-3.1-8B", Device("cuda", 80 * GIB, count=8), "learner.strategy"),
        ("Qwen3-4B", Device("cuda", 64 * GIB), "optimizer.name"),
        ("Qwen3-32B", Device("cuda", 48 * GIB, has_vllm=True), "base_weights"),
        ("Qwen3.5-9B", Device("cuda", 32 * GIB), "engine.max_batch"),
        ("Qwen3-8B", Device("cpu", 32 * GIB), "base_weights"),
    ],
)
def test_each_remedy_fits_and_needs_all_its_settings(name, device, expected):
    remedies = [each["settings"] for each in memory_report(run(), real_shape(name), device)["remedies"]]
    assert any(expected in each for each in remedies)
    for changes in remedies:
        assert plan_memory(run(changes), real_shape(name), device).fits
        # Without these, the others would not be valid settings.
        for left_out in changes.keys() - {"lora", "placement", "learner.processes"}:
            others = {key: value for key, value in changes.items() if key != left_out}
            assert not plan_memory(run(others), real_shape(name), device).fits, left_out


def test_nothing_is_offered_where_nothing_helps():
    report = memory_report(run(), real_shape("Qwen3-32B"), Device("cuda", 16 * GIB))
    assert (report["fits"], report["weights_fit"], report["remedies"]) == (False, False, [])


# The bytes of a token's keys and values in bfloat16: 2 x 2 x key heads x head width, times the layers that store them.
@pytest.mark.parametrize(
    ("name", "full", "sliding", "window"),
    [
        ("Qwen3-8B", 36 * 4 * 8 * 128, 0, 0),
        ("gpt-oss-20b", 12 * 4 * 8 * 64, 12 * 4 * 8 * 64, 128),
        ("Gemma-3-12B", 8 * 4 * 8 * 256, 40 * 4 * 8 * 256, 1024),
        ("Gemma-4-E2B", 3 * 4 * 512, 12 * 4 * 256, 512),  # Only its first 15 layers have keys of their own.
        ("Qwen3.5-9B", 8 * 4 * 4 * 256, 0, 0),
    ],
)
def test_only_vllm_drops_what_a_window_has_passed(name, full, sliding, window):
    config, model = run(engine={"context_length": 32_768}), real_shape(name)
    assert learner_needs(config, model, GPU, samples=True)["KV cache"] == 65_536 * (full + sliding)
    assert learner_needs(config, model, CPU, samples=True)["KV cache"] == 2 * 65_536 * (full + sliding)
    assert server_needs(config, model, GPU)["KV cache"] == 32_768 * full + (window + 2048) * sliding


def test_linear_layers_hold_a_state_for_each_sequence():
    config, model = run(engine={"max_batch": 32}), real_shape("Qwen3.5-9B")
    state = 24 * (4 * 32 * 128 * 128 + 2 * 3 * (16 + 16 + 32) * 128)
    assert server_needs(config, model, GPU)["recurrent states"] == 32 * state
    assert learner_needs(config, model, GPU, samples=True)["recurrent states"] == (1 + 32 + 16 + 8) * state


def test_tensor_parallelism_and_fp8_divide_the_servers_needs():
    model, engine = real_shape("Qwen3-8B"), {"vllm": {"kv_cache_dtype": "fp8", "tensor_parallel": 2}}
    whole, part = (server_needs(run(engine=each), model, GPU) for each in ({}, engine))
    assert (part["KV cache"], part["weights"]) == (whole["KV cache"] // 4, model.parameters)


def test_experts_get_no_adapter_and_are_widened_a_layer_at_a_time():
    needs = learner_needs(run(lora={}, base_weights="nf4"), real_shape("gpt-oss-20b"), GPU)
    assert needs["adapter"] == 4 * 16 * 24 * (2 * (2880 + 4096) + 2 * (2880 + 512))
    layer = 32 * 3 * 2880 * 2880
    assert needs["weights"] == pytest.approx(
        24 * (layer + 26.5e6) * 4.5 / 8 + 2 * 2 * 201_088 * 2880, rel=0.01
    )
    assert 2 * layer < needs["working memory"] < 3 * 2 * layer  # With a tile's scores, and not 24 layers.


def test_the_learner_is_counted_by_what_the_run_keeps():
    model, teacher = real_shape("Qwen3-0.6B"), real_shape("Qwen3-4B")
    full, lora = (
        learner_needs(run(loss={"kl_beta": 0.1}, lora=each), model, GPU, teacher) for each in (None, {})
    )
    assert sum(full[name] for name in ("weights", "gradients", "optimizer")) == 16 * model.parameters
    assert full["reference"] == lora["weights"] == pytest.approx(2 * model.parameters, rel=1e-3)
    assert full["teacher"] == lora["teacher"] == pytest.approx(2 * teacher.parameters, rel=1e-3)
    assert not {"reference", "bfloat16 copies"} & lora.keys() and lora["optimizer"] < full["optimizer"] / 50
    assert learner_needs(run(token_budget=4096), model, GPU)["activations"] == 2 * full["activations"]
    # The trace, and a quarter of the budget for its siblings.
    long = full["activations"] * (8192 + 512) / 2048
    assert learner_needs(run(max_trace_tokens=8192), model, GPU)["activations"] == long
    shared = learner_needs(run(), model, GPU, work=Workload(8192 - 256))
    assert long < shared["activations"] < 1.5 * long  # Below a trunk, tiles have masks and copies of keys.
    assert (
        shared["shared prompt"] == (8192 - 256) * 28 * 2 * 1024 * (2 + 4 + 4) and "shared prompt" not in full
    )
    thrifty = learner_needs(run({"optimizer.name": "adamw_8bit"}, gradient_checkpointing=True), model, GPU)
    assert thrifty["activations"] < full["activations"] / 8 and "bfloat16 copies" not in thrifty
    assert thrifty["optimizer"] == pytest.approx(full["optimizer"] / 4, rel=0.02)
    assert "activations" not in learner_needs(run(offload_activations=True), model, GPU)


@pytest.mark.parametrize(("name", "card"), [("Llama-3.1-8B", 24), ("Qwen3-32B", 80)])
def test_the_manual_quotes_the_plan(name, card):
    configs = (run(changes, lora={}, engine={"kind": "torch"}) for changes in ({}, THRIFTY))
    plain, thrifty = (plan_memory(each, real_shape(name), Device("cuda", card * GIB)) for each in configs)
    row = f"| {card} GB | {plain.peak / GIB:.1f} GiB | {thrifty.peak / GIB:.1f} GiB, which fits |"
    assert thrifty.fits and row in (Path(__file__).parents[3] / "docs/choosing-settings.md").read_text()


def test_fsdp_shards_the_layers_and_keeps_the_embeddings_whole():
    model, ends = real_shape("Llama-3.1-8B"), 2 * 128_256 * 4096 + 4096
    plan = plan_memory(run(placement="separate", learner={"processes": 4, "strategy": "fsdp"}), model, GPU)
    learner, collector = (each.parts for each in plan.loads)
    assert learner["weights"] == learner["gradients"] == 4 * (ends + (model.parameters - ends) // 4)
    assert collector["weights"] == 4 * model.parameters and "KV cache" not in learner
    assert "gathered layers" in learner and "bfloat16 copies" not in learner


def test_a_shared_gpu_has_two_contexts_and_a_cpus_ranks_share_its_memory():
    model = real_shape("Qwen3-0.6B")
    (shared,) = plan_memory(run(), model, Device("cuda", 80 * GIB, has_vllm=True)).loads
    assert min(shared.parts["overhead"], shared.parts["vLLM's overhead"]) > GIB
    one, two = (plan_memory(run(learner={"processes": each}), model, CPU).loads[0].parts for each in (1, 2))
    assert (two["weights"], two["KV cache"]) == (2 * one["weights"], one["KV cache"])


def test_a_quantised_checkpoint_is_planned_with_the_torch_engine():
    config, card = real_config("gpt-oss-20b"), Device("cuda", 140 * GIB, has_vllm=True)
    assert plan_memory(run(lora={}), shape_of(config), card).engine == "vllm"
    config.quantization_config = {"quant_method": "mxfp4"}
    assert plan_memory(run(lora={}), shape_of(config), card).engine == "torch"


def test_rows_under_eager_attention_keep_its_square():
    model = shape_of(AutoConfig.for_model("bloom", hidden_size=64, n_head=8, n_layer=2))
    short, long = (
        learner_needs(run(max_trace_tokens=each), model, CPU)["activations"] for each in (4096, 8192)
    )
    assert not model.takes_tree and short > 2 * 8 * 4096**2 * 4 and long > 3.5 * short


@pytest.mark.parametrize(
    ("learner", "given", "share", "fits"),
    [
        (30, None, 0.62, True),
        (1, None, 0.9, True),
        (65, None, 0.18, False),
        (99, None, 0, False),
        (30, 0.5, 0.5, True),
        (30, 0.7, 0.7, False),
        (30, 0.2, 0.2, False),
    ],
)
def test_the_server_gets_what_the_learner_leaves(learner, given, share, fits):
    split = split_memory(80 * GIB, {"all": learner * GIB}, {"all": 20 * GIB}, given)
    assert (split.share, split.fits) == (share, fits)
