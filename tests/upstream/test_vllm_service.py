"""Runs through the whole service, sampled by a real vLLM server."""

import pytest

from rollouts.engines.vllm.command import ENTRY_POINT
from tests.support.families import save_family
from tests.support.instance import Instance
from tests.support.waiting import is_alive, wait_until
from tests.upstream.vllm import QUICK_START, WIDE_HEADS, save_vllm_model, vllm_test_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
SETTINGS = {"max_staleness": 0, "optimizer": {"learning_rate": 5e-3}, "checkpoints": {"every": None}}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    variables = {"COPPICE_VLLM_PYTHON": str(vllm_test_python()), "OMP_NUM_THREADS": "1", **QUICK_START}
    with Instance(tmp_path_factory.mktemp("vllm") / "home", **variables) as running:
        yield running


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vllm_model(tmp_path_factory.mktemp("model"))


def checked_gaps(service, run, limit=1e-3):
    steps = service.results(f"runs/{run}/metrics/")
    gaps = [step["logprob_gap"] for step in steps if step["logprob_gap"] is not None]
    assert len(gaps) >= 3 and max(gaps) < limit
    wait_until(lambda: not service.processes(ENTRY_POINT), 30, "the server outlives its run")
    print(f"Largest logprob gap: {max(gaps):.1e}")
    return steps


def checked_steps(service, run):
    """The gap alone could be small because nothing has moved, so the held-out result must have."""
    first, *_, last = service.results(f"runs/{run}/evals/")
    assert first["reward_mean"] != last["reward_mean"]
    return checked_gaps(service, run)


def test_lora_on_a_separate_collector_agrees_with_the_learner(service, model):
    settings = {"engine": {"kind": "vllm"}, "lora": {"rank": 8}, "placement": "separate", **SETTINGS}
    run = service.launch(service.create_environment(), model, **settings)
    assert service.wait_for(run, "succeeded", seconds=400)["notices"] == []
    assert len(checked_steps(service, run)) == 3


@pytest.mark.parametrize(
    ("family", "overrides", "dtype", "limit"),
    [
        ("gemma3", {}, "float32", 1e-3),
        ("qwen3_moe", {}, "float32", 1e-3),
        # The CPU build computes the gated delta rule in bfloat16 alone, which rounds by about 0.01.
        ("qwen3_5", WIDE_HEADS, "bfloat16", 0.03),
    ],
    ids=["gemma3", "qwen3_moe", "qwen3_5"],
)
def test_lora_steps_of_other_families_agree_with_the_learner(
    service, tmp_path, family, overrides, dtype, limit
):
    settings = {**SETTINGS, "engine": {"kind": "vllm", "vllm": {"dtype": dtype}}, "lora": {"rank": 8}}
    settings |= {"optimizer": {"learning_rate": 2e-2}, "loss": {"kl_beta": 1e-6}}
    run = service.launch(service.create_environment(), save_family(tmp_path, family, **overrides), **settings)
    assert service.wait_for(run, "succeeded", seconds=400)["notices"] == []
    # So far is the learner from the base model, which a server that ignored the adapter would sample from.
    assert checked_gaps(service, run, limit)[-1]["kl"] > 0.1


def test_full_weights_agree_with_the_learner_before_and_after_the_server_is_killed(service, model):
    settings = {**SETTINGS, "engine": {"kind": "vllm"}, "steps": 100_000, "max_flat_steps": 100_000}
    settings["optimizer"] = {"learning_rate": 1e-3}  # Or the groups might all be flat by the end.
    run = service.launch(service.create_environment(), model, **settings, eval={"every": 3})
    service.wait_for(run, step=3, seconds=400)
    [server] = [each for each in service.processes(ENTRY_POINT) if each.cmdline()[1] == "-m"]
    doomed = [server, *server.children(recursive=True)]
    server.kill()
    killed_at = service.get(f"runs/{run}/")["step"]
    service.wait_for(run, step=killed_at + 4, seconds=400)
    service.post(f"runs/{run}/stop/")
    [notice] = service.wait_for(run, "stopped")["notices"]
    assert "It is started again" in notice
    assert any(step["logprob_gap"] for step in checked_steps(service, run)[killed_at + 1 :])
    assert not any(map(is_alive, doomed))


def test_full_weights_by_broadcast_agree_with_the_learner(service, model):
    engine = {"vllm": {"own_devices": True, "weight_transfer": "nccl"}}
    run = service.launch(service.create_environment(), model, engine=engine, **SETTINGS)
    service.wait_for(run, step=1, seconds=400)
    assert not list((service.home / "runs" / str(run)).glob("weights/*/*"))
    service.wait_for(run, "succeeded")
    checked_steps(service, run)
