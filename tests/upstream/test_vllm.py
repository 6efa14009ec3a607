"""The engine against the real vLLM. A server takes most of a minute to start, so the tests share two."""

import asyncio
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest
import pytest_asyncio
import torch

from rollouts import CoppiceError
from rollouts.engines.draw import draw
from rollouts.engines.vllm import inspection
from rollouts.engines.vllm.command import ENTRY_POINT, server_variables
from rollouts.engines.vllm.launch import open_vllm
from rollouts.engines.weight_check import StaleWeights
from tests.support.vllm_runs import PROMPT, WeightSync, request, serving
from tests.support.waiting import is_alive, until
from tests.upstream import environments
from tests.upstream.vllm import save_vllm_model, vllm_test_python

pytestmark = [pytest.mark.full, pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(1500)]
CLOSE = 2e-4
DOCS = Path(__file__).parents[2] / "docs" / "vllm.md"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vllm_model(tmp_path_factory.mktemp("model"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def started(model, tmp_path_factory):
    """A server of the engine's own, and the learner whose weights it holds."""
    notices = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COPPICE_VLLM_PYTHON", str(vllm_test_python()))
        async with open_vllm(serving(model, notices)) as engine:
            learner = WeightSync(model, tmp_path_factory.mktemp("weights"))
            url = f"http://127.0.0.1:{port_of(own_server())}"
            yield SimpleNamespace(engine=engine, learner=learner, notices=notices, url=url)
            processes = [own_server(), *own_server().children(recursive=True)]
    await until(lambda: not any(map(is_alive, processes)))


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    """The URL of a server started by the command in the docs."""
    python, port = vllm_test_python(), environments.free_port()
    documented = re.search(r"^vllm serve (.*?)\n```", DOCS.read_text(), re.M | re.S)[1]
    documented = documented.replace("\\\n", "")
    arguments = shlex.split(documented.replace("Qwen/Qwen3-4B", str(model)))
    arguments += f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --block-size 32".split()
    variables = server_variables(serving(model), python, tmp_path_factory.mktemp("v"))
    command = [python, "-m", ENTRY_POINT, "--model", *arguments, "--max-num-seqs=16"]
    with environments.serving(command, port, seconds=600, env=variables):
        yield f"http://127.0.0.1:{port}"


def own_server():
    return next(each for each in psutil.Process().children() if "--host=127.0.0.1" in each.cmdline())


def port_of(server):
    return next(each for each in server.cmdline() if each.startswith("--port=")).removeprefix("--port=")


def metric(url, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", httpx.get(f"{url}/metrics").text, re.M)[1])


def adapters(url):
    return [card["id"] for card in httpx.get(f"{url}/v1/models").json()["data"] if card["parent"]]


async def under_way(engine, url, max_tokens):
    before = metric(url, "generation_tokens_total")
    call = asyncio.create_task(engine.generate(request(max_tokens=max_tokens)))
    await until(lambda: metric(url, "generation_tokens_total") > before + 2)
    return call


async def test_logprobs_and_alternatives_are_those_of_the_torch_engine(started):
    calls = await asyncio.gather(*(started.engine.generate(request(seed=seed, top=5)) for seed in range(4)))
    for call in calls:
        logits = started.learner.logits(PROMPT, call.output_ids)
        expected = draw(logits, list(range(8)), [0.5] * 8, request().sampling, 5)
        assert max(started.learner.gaps(call)) < CLOSE and call.top_ids == expected.top_ids
        torch.testing.assert_close(call.top_logprobs, expected.top_logprobs, atol=CLOSE, rtol=0)
        assert call.versions == [started.learner.version] * 8 and call.finish_reason == "length"
    assert len({tuple(call.output_ids) for call in calls}) == 4
    assert started.engine.dtype == "float32" and started.engine.busy_seconds > 0


async def test_a_seed_repeats_and_only_the_stop_ids_of_the_request_stop(started):
    seeds = range(2**62, 2**62 + 16)
    hot = [request(seed=seed, temperature=2, max_tokens=60) for seed in seeds]
    calls = await asyncio.gather(*map(started.engine.generate, hot))
    assert all(len(call.output_ids) == 60 for call in calls)
    end_of_text = started.learner.module.config.eos_token_id
    asked, whole = next(pair for pair in zip(hot, calls, strict=True) if end_of_text in pair[1].output_ids)
    stopped = await started.engine.generate(replace(asked, stop_ids=frozenset([end_of_text])))
    assert stopped.output_ids == whole.output_ids[: whole.output_ids.index(end_of_text) + 1]
    assert stopped.finish_reason == "stop" and not stopped.top_ids


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 3}, {"top_p": 0.3}], ids=str)
async def test_greedy_and_truncated_draws_report_what_the_torch_engine_would(started, sampling):
    asked = request(top=5, **sampling)
    call = await started.engine.generate(asked)
    logits = started.learner.logits(PROMPT, call.output_ids)
    expected = draw(logits, list(range(8)), [0.5] * 8, asked.sampling, logits.shape[1])
    found = [row[ids.index(token)] for token, ids, row in zip(call.output_ids, *expected[2:], strict=True)]
    assert call.logprobs == pytest.approx(found, abs=CLOSE)
    best = [row[:5] for row in expected.top_logprobs]
    torch.testing.assert_close(call.top_logprobs, best, atol=CLOSE, rtol=0)
    assert asked.sampling.temperature or call.output_ids == expected.tokens


async def test_a_call_may_fill_the_context_and_a_longer_prompt_is_refused_by_name(started):
    call = await started.engine.generate(request([9] * 2044, max_tokens=4))
    assert len(call.output_ids) == 4
    with pytest.raises(CoppiceError, match=r"status 400: .*2048"):
        await started.engine.generate(request([9] * 2049))


async def test_a_stop_condition_ends_the_call_at_its_token_and_frees_the_server(started):
    whole = await started.engine.generate(asked := request(top=2, max_tokens=12))
    unmet = await started.engine.generate(replace(asked, stop_when=lambda ids: False))
    assert (unmet.output_ids, unmet.finish_reason) == (whole.output_ids, "length")
    before = metric(started.url, "generation_tokens_total")
    long = replace(request(top=2, max_tokens=1900), stop_when=lambda ids: len(ids) == 7)
    call = await started.engine.generate(long)
    assert (call.output_ids, call.top_ids) == (whole.output_ids[:7], whole.top_ids[:7])
    assert call.finish_reason == "stop" and max(started.learner.gaps(call)) < CLOSE
    await until(lambda: metric(started.url, "num_requests_running") == 0)
    assert metric(started.url, "generation_tokens_total") - before < 1000


async def test_cancelling_aborts_the_generation(started):
    before = metric(started.url, "generation_tokens_total")
    (await under_way(started.engine, started.url, 1900)).cancel()
    await until(lambda: metric(started.url, "num_requests_running") == 0)
    assert metric(started.url, "generation_tokens_total") - before < 1000


@pytest.mark.parametrize("in_memory", [False, True], ids=["folder", "broadcast"])
async def test_full_weights_reach_a_tied_head_and_no_call_finds_the_old_cache(started, in_memory):
    engine, learner = started.engine, started.learner
    for _ in range(2):
        await engine.generate(request())
        hits = metric(started.url, "prefix_cache_hits_total")
        await engine.generate(request())
        assert metric(started.url, "prefix_cache_hits_total") == hits + 64
        await engine.load(learner.step().publish(in_memory=in_memory))
        call = await engine.generate(request())
        assert max(learner.gaps(call)) < CLOSE and set(call.versions) == {learner.version}
        assert metric(started.url, "prefix_cache_hits_total") == hits + 64
    assert not torch.distributed.is_initialized()


async def test_the_server_and_the_sender_listen_on_loopback_only(started):
    await started.engine.load(started.learner.step().publish(in_memory=True))
    processes = [psutil.Process(), own_server(), *own_server().children(recursive=True)]
    listening = [
        each for process in processes for each in process.net_connections() if each.status == "LISTEN"
    ]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    assert all(os.getsid(process.pid) == os.getsid(0) for process in processes)


async def test_a_generation_in_flight_survives_an_update(started):
    engine, learner = started.engine, started.learner
    old = WeightSync(learner.publish().folder, None)
    weights = learner.step().publish()
    flying = await under_way(engine, started.url, 600)
    await engine.load(weights)
    assert not flying.done()
    call = await flying
    gaps = old.gaps(call)
    assert len(gaps) == 600 and gaps[0] < CLOSE and max(gaps[-20:]) > 0.05
    assert set(call.versions) == {learner.version - 1}


async def test_a_killed_server_is_restarted_with_the_current_weights(started):
    engine, learner = started.engine, started.learner
    await engine.load(learner.step().publish(in_memory=True))
    flying, server = await under_way(engine, started.url, 300), own_server()
    workers = server.children(recursive=True)
    server.kill()
    call = await flying
    assert len(call.output_ids) == 300 and max(learner.gaps(call)) < CLOSE
    assert set(call.versions) == {learner.version} and not any(map(is_alive, workers))
    assert len(started.notices) == 1 and "killed (SIGKILL)" in started.notices[0]


async def test_an_attached_server_with_the_extension_goes_back_to_the_base_model(started, model, tmp_path):
    await started.engine.load(started.learner.step().publish())
    learner = WeightSync(model, tmp_path)
    async with open_vllm(serving(model, vllm={"urls": [started.url]})) as engine:
        assert max(learner.gaps(await engine.generate(request()))) < CLOSE
        earlier, weights = learner.step().publish(), learner.step().publish()
        with pytest.raises(StaleWeights, match="has the checksum"):
            await engine.load(replace(weights, folder=earlier.folder))
    await started.engine.load(started.learner.step().publish())


async def test_adapters_follow_the_learner_and_are_unloaded_once_unused(running, model, tmp_path):
    learner = WeightSync(model, tmp_path, lora_rank=4)
    notices = []
    async with open_vllm(serving(model, notices, lora_rank=4, vllm={"urls": [running]})) as engine:
        await engine.load(first := learner.step().publish())
        old = WeightSync(first.folder, None)
        flying = await under_way(engine, running, 400)
        await engine.load(learner.step().publish())
        shutil.rmtree(first.folder)
        assert not flying.done() and len(adapters(running)) == 2
        call = await engine.generate(request())
        assert max(learner.gaps(call)) < CLOSE and set(call.versions) == {2}
        assert max(old.gaps(await flying)) < CLOSE and set(flying.result().versions) == {1}
        await until(lambda: len(adapters(running)) == 1)
    assert adapters(running) == notices == []


async def test_an_adapter_that_was_not_updated_is_noticed(running, model, tmp_path):
    learner = WeightSync(model, tmp_path, lora_rank=4)
    async with open_vllm(serving(model, lora_rank=4, vllm={"urls": [running]})) as engine:
        await engine.load(first := learner.step().publish())
        with pytest.raises(StaleWeights, match="still computes those of version 1"):
            await engine.load(replace(learner.step(1e-5).publish(), folder=first.folder))


async def test_a_missing_flag_or_another_model_is_named(running, model):
    needs = serving(model, lora_rank=64, top_logprobs=50, vllm={"urls": [running]})
    with pytest.raises(CoppiceError, match=r"must be started with --max-logprobs 50, --max-lora-rank 64\.$"):
        async with open_vllm(needs):
            pass
    with pytest.raises(CoppiceError, match="not 'another'"):
        async with open_vllm(serving(Path("another"), vllm={"urls": [running]})):
            pass


async def test_the_probe_catches_the_tied_head_that_the_stock_reload_misses(
    running, model, tmp_path, monkeypatch
):
    async def without_extension(*arguments):
        return replace(await inspection.inspect_server(*arguments), has_extension=False)

    monkeypatch.setattr("rollouts.engines.vllm.supervisor.inspect_server", without_extension)
    learner = WeightSync(model, tmp_path)
    async with open_vllm(serving(model, vllm={"urls": [running]})) as engine:
        with pytest.raises(StaleWeights, match="--worker-extension-cls"):
            await engine.load(learner.step().publish())
    async with open_vllm(serving(model, vllm={"urls": [running]})) as engine:
        learner = WeightSync(model, tmp_path)
        assert max(learner.gaps(await engine.generate(request()))) < CLOSE
        learner.module.get_input_embeddings().requires_grad_(False)
        await engine.load(learner.step().publish())
        assert max(learner.gaps(await engine.generate(request()))) < CLOSE


async def test_a_failed_start_names_the_cause_from_the_log(model, monkeypatch):
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", str(vllm_test_python()))
    with pytest.raises(
        CoppiceError, match=r"(?s)did not start: it exited with code 1: .*max_model_len \(9999\)"
    ):
        async with open_vllm(serving(model, context_length=9999)):
            pass
