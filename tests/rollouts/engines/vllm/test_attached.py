import asyncio
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from rollouts import CoppiceError
from rollouts.engines.vllm import load, supervisor
from rollouts.engines.vllm.launch import open_vllm
from rollouts.engines.weight_check import StaleWeights
from tests.rollouts.engines.vllm.mock_server import MockVllm
from tests.support.vllm_runs import request, serving
from tests.support.waiting import until

either_kind = pytest.mark.parametrize("is_adapter", [True, False], ids=["adapter", "full"])


@pytest.fixture
async def server():
    yield (started := await MockVllm("tiny").start())
    await started.stop()


@pytest.fixture
async def other():
    yield (started := await MockVllm("tiny").start())
    await started.stop()


def attach(*servers, notices=None, vllm=None, **fields):
    vllm = {"urls": [each.url for each in servers], **(vllm or {})}
    return open_vllm(serving(Path("tiny"), notices, vllm=vllm, **fields))


def begin(engine, count=1):
    return asyncio.gather(*(engine.generate(request(seed=seed)) for seed in range(count)))


def sampled_with(call):
    """The version that the call says, and the one that the mock really held."""
    return call.versions[0], -1 - call.logprobs[0]


async def test_concurrency_grows_to_max_batch_while_the_server_keeps_up(server):
    server.may_finish.clear()
    async with attach(server, max_batch=150) as engine:
        calls = begin(engine, 200)
        await until(lambda: server.in_flight == 150)
        server.may_finish.set()
        assert len(await calls) == 200 and server.most_at_once == 150


async def test_calls_are_held_back_from_a_full_server_and_take_the_version_at_which_they_are_sent(
    server, publish
):
    server.capacity = 4
    server.may_finish.clear()
    async with attach(server, max_batch=64) as engine:
        first = [asyncio.create_task(engine.generate(request())) for _ in range(30)]
        await until(lambda: server.in_flight == 30)
        await server.has_been_read(5)
        for task in first:
            task.cancel()
        later = begin(engine, 30)
        await until(lambda: len(server.bodies) >= 42)
        await server.has_been_read()
        await engine.load(publish(1))
        sent = len(server.bodies) - 30
        server.may_finish.set()
        assert sent == 4 + load.LEAST_QUEUE
        assert [sampled_with(call) for call in await later] == [(0, 0)] * sent + [(1, 1)] * (30 - sent)


async def test_calls_go_to_the_least_loaded_server_and_all_are_updated(server, other, publish):
    async with attach(server, other) as engine:
        await engine.load(publish(1))
        server.may_finish.clear()
        stuck = begin(engine, 6)
        await until(lambda: (server.in_flight, other.tokens > 12) == (3, True))
        for _ in range(5):
            assert sampled_with(await engine.generate(request())) == (1, 1)
        assert (len(server.bodies), len(other.bodies)) == (3, 8)
        server.may_finish.set()
        assert {sampled_with(call) for call in await stuck} == {(1, 1)}


@either_kind
async def test_a_silently_skipped_update_ends_the_run(server, other, publish, is_adapter):
    async with attach(server, other) as engine:
        await engine.load(publish(1, is_adapter=is_adapter))
        other.skips_updates = True
        with pytest.raises(StaleWeights, match=f"{other.url} did not take the weights of version 2"):
            await engine.load(publish(2, is_adapter=is_adapter))
        with pytest.raises(StaleWeights):
            await engine.generate(request())


async def test_without_the_extension_the_probe_judges_the_stock_reload(server, publish):
    server.config["parallel_config"]["worker_extension_cls"] = ""
    with pytest.raises(CoppiceError, match="must be started with --worker-extension-cls"):
        async with attach(server):
            pass
    server.config["lora_config"] = None
    async with attach(server) as engine:
        await engine.load(publish(1))
        assert server.value == 2
        server.skips_updates = True
        with pytest.raises(StaleWeights, match="still computes those of version 1"):
            await engine.load(publish(2))


@either_kind
async def test_the_same_name_only_moves_the_version(server, publish, is_adapter):
    async with attach(server) as engine:
        await engine.load(weights := publish(1, is_adapter=is_adapter))
        await engine.generate(request())
        await engine.load(replace(weights, version=2))
        assert sampled_with(await engine.generate(request())) == (2, 1) and server.updates == 1
        assert server.bodies[0]["cache_salt"] == server.bodies[1]["cache_salt"]


async def test_a_folder_without_weights_never_reaches_the_server(server, publish):
    async with attach(server) as engine:
        shutil.rmtree((weights := publish(1)).folder)
        with pytest.raises(CoppiceError, match="The weights of version 1 are not in"):
            await engine.load(weights)
        assert sampled_with(await engine.generate(request())) == (0, 0) and not server.updates


@pytest.mark.parametrize(
    ("tells", "is_adapter", "versions"),
    [(True, False, [1, 2, 2, 2]), (False, False, [1] * 4), (True, True, [1] * 4)],
)
async def test_tokens_bear_the_versions_that_the_server_tells(server, publish, tells, is_adapter, versions):
    server.tells_versions = tells
    server.may_finish.clear()
    async with attach(server) as engine:
        await engine.load(publish(1, is_adapter=is_adapter))
        flying = begin(engine)
        await until(lambda: server.in_flight)
        await engine.load(publish(2, is_adapter=is_adapter))
        server.may_finish.set()
        assert (await flying)[0].versions == versions


@either_kind
async def test_a_server_that_comes_back_with_base_weights_is_reloaded(server, publish, is_adapter):
    notices = []
    async with attach(server, notices=notices) as engine:
        await engine.load(publish(1, is_adapter=is_adapter))
        server.may_finish.clear()
        flying = begin(engine, 3)
        await until(lambda: server.in_flight == 3)
        await server.stop()
        await until(lambda: notices)
        server.forget()
        server.may_finish.set()
        await server.start()
        assert [sampled_with(call) for call in await flying] == [(1, 1)] * 3
    assert len(notices) == 1 and "was lost at version 1: it could not be reached" in notices[0]


async def test_a_restart_between_two_readings_is_noticed(server, publish):
    notices = []
    async with attach(server, notices=notices) as engine:
        await engine.load(publish(1))
        await server.has_been_read()
        server.forget()
        await until(lambda: notices)
        assert sampled_with(await engine.generate(request())) == (1, 1)


async def test_a_server_that_returns_after_its_weights_were_deleted_waits_for_the_next(server, publish):
    notices = []
    async with attach(server, notices=notices) as engine:
        await engine.load(weights := publish(1))
        server.is_dead = True
        await until(lambda: notices)
        shutil.rmtree(weights.folder)
        server.is_dead, waiting = False, begin(engine)
        await until(lambda: engine._supervisors[0].missed)
        await engine.load(publish(2))
        assert sampled_with((await waiting)[0]) == (2, 2)


async def test_a_load_whose_weights_are_deleted_while_the_server_is_away_gives_way_to_the_next(
    server, publish
):
    notices = []
    async with attach(server, notices=notices) as engine:
        server.is_dead = True
        await until(lambda: notices)
        loading = asyncio.create_task(engine.load(weights := publish(1)))
        await asyncio.sleep(0)
        shutil.rmtree(weights.folder)
        server.is_dead = False
        with pytest.raises(CoppiceError, match="version 1 are not in"):
            await asyncio.wait_for(loading, 20)
        await engine.load(publish(3))
        assert sampled_with((await begin(engine))[0]) == (3, 3)


async def test_a_server_that_stays_away_ends_the_run(server, monkeypatch):
    monkeypatch.setattr(supervisor, "RETURN_SECONDS", 0.2)
    async with attach(server) as engine:
        server.is_dead = True
        with pytest.raises(
            CoppiceError, match=r"was not up after 0\.2 s: it answered /health with status 503"
        ):
            await engine.generate(request())


async def test_a_healthy_server_that_computes_nothing_counts_as_lost(server, monkeypatch):
    monkeypatch.setattr(load, "STALL_SECONDS", 0.1)
    server.may_finish.clear()
    async with attach(server) as engine:
        with pytest.raises(CoppiceError, match=r"lost 4 times within an hour.*computed no token"):
            await engine.generate(request())
    assert len(server.bodies) == 4


async def test_a_call_is_sent_again_only_where_that_may_help(server):
    async with attach(server) as engine:
        server.failures = [503, "abort"]
        assert (await engine.generate(request())).finish_reason == "length" and len(server.bodies) == 3
        server.failures = [400]
        with pytest.raises(CoppiceError, match="status 400: as scripted"):
            await engine.generate(request())
        server.failures = [503] * 10
        with pytest.raises(CoppiceError, match="failed one call 10 times"):
            await engine.generate(request())


async def test_closing_ends_the_calls_that_are_left(server):
    server.may_finish.clear()
    async with attach(server, max_batch=1) as engine:
        calls = [asyncio.create_task(engine.generate(request())) for _ in range(2)]
        await until(lambda: server.in_flight)
    assert [
        "has been closed" in str(each) for each in await asyncio.gather(*calls, return_exceptions=True)
    ] == [True] * 2


async def test_every_missing_flag_is_named(server):
    server.config["model_config"] |= {"logprobs_mode": "raw_logprobs", "max_model_len": 1024}
    server.config["lora_config"], server.variables = None, {}
    with pytest.raises(CoppiceError) as raised:
        async with attach(server, lora_rank=12, vllm={"dtype": "bfloat16"}):
            pass
    flags = ["processed_logprobs", "--dtype bfloat16", "--max-model-len 2048", "--enable-lora"]
    flags += ["--max-lora-rank 16", "--max-loras 2", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"]
    assert [flag for flag in flags if flag not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        ("/server_info", 404, "VLLM_SERVER_DEV_MODE=1"),
        ("/server_info", 500, "has no pip"),
        ("/v1/models", 401, "without --api-key"),
        ("/metrics", 200, "without --disable-log-stats"),
        ("/v1/models", 200, "with no JSON"),
    ],
)
async def test_a_server_that_cannot_be_controlled_is_refused_by_name(server, path, status, advice):
    server.statuses[path] = status
    with pytest.raises(CoppiceError, match=advice):
        async with attach(server):
            pass


async def test_servers_must_agree_on_their_arithmetic(server, other):
    other.config["model_config"]["dtype"] = "torch.bfloat16"
    with pytest.raises(CoppiceError, match="in bfloat16 and in float32"):
        async with attach(server, other):
            pass


async def test_adapters_take_a_few_names_in_turn_and_never_one_that_is_in_use(server, publish):
    async with attach(server, lora_rank=4) as engine:
        await engine.load(publish(1, is_adapter=True))
        server.may_finish.clear()
        flying = begin(engine)
        await until(lambda: server.in_flight)
        for version in range(2, 9):
            await engine.load(publish(version, is_adapter=True))
            await until(lambda: len(server.adapters) == 2)
            assert server.adapters["coppice-adapter-0"] == 2
        server.may_finish.set()
        assert sampled_with((await flying)[0]) == (1, 1)
        assert sampled_with(await engine.generate(request())) == (8, 8)
        assert server.bodies[-1]["model"] == "coppice-adapter-1"


async def test_layers_that_every_stage_ignores_are_named(server, publish):
    async with attach(server, lora_rank=4) as engine:
        server.ignored_by_stage = [["layers.1.q_proj"], ["layers.0.q_proj"]]
        await engine.load(publish(1, is_adapter=True))
        server.ignored_by_stage = [["layers.1.q_proj", "layers.1.w"], ["layers.0.q_proj", "layers.1.w"]]
        with pytest.raises(StaleWeights, match=r"for 1 of its layers, such as layers\.1\.w\."):
            await engine.load(publish(2, is_adapter=True))


async def test_an_older_extension_is_not_asked_what_it_cannot_answer(server, publish):
    server.extension, server.ignored_by_stage = {}, [["unasked"]]
    async with attach(server, lora_rank=4) as engine:
        await engine.load(publish(1, is_adapter=True))
        assert sampled_with(await engine.generate(request())) == (1, 1)


@pytest.mark.parametrize(
    ("lora", "needs_extension"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"], "enable_embedding_modules": False}, True),
        ({"target_modules": ["q_proj"]}, False),
        ({"enable_embedding_modules": False}, False),
    ],
)
async def test_a_gpu_server_that_adapts_its_head_needs_the_extension(server, lora, needs_extension):
    server.config["device_config"]["device"] = "cuda"
    server.config["parallel_config"]["worker_extension_cls"] = ""
    server.config["lora_config"] |= lora
    with pytest.raises(CoppiceError, match="--worker-extension-cls") if needs_extension else nullcontext():
        async with attach(server, lora_rank=4):
            pass


async def test_differing_nccl_versions_are_named_before_a_broadcast(server, publish, monkeypatch):
    server.config["device_config"]["device"], server.extension["nccl"] = "cuda", "2.30.7"
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("rollouts.engines.vllm.broadcast.nccl_version", lambda: "2.29.3")
    async with attach(server, vllm={"weight_transfer": "nccl"}) as engine:
        with pytest.raises(CoppiceError, match=r"has NCCL 2\.30\.7 and the learner has 2\.29\.3"):
            await engine.load(replace(publish(1), folder=None, tensors={}))


async def test_a_server_with_long_frequencies_for_every_row_is_refused(server):
    with pytest.raises(CoppiceError, match=r"must be started with --max-model-len 1024 \(above that"):
        async with attach(server, context_length=512, long_rope_from=1024):
            pass


async def test_a_stop_condition_hangs_up_and_a_stream_that_breaks_off_is_sampled_again(server):
    asked = replace(request(), stop_when=lambda ids: ids[-1] == 3)
    async with attach(server) as engine:
        server.failures = ["data: [DONE]\n\n"]
        call = await engine.generate(asked)
        assert (call.output_ids, call.logprobs, call.finish_reason) == ([1, 2, 3], [-1.0] * 3, "stop")
        assert len(server.bodies) == 2
        await until(lambda: not server.in_flight)
        server.failures = ['data: {"error": {"message": "as scripted"}}\n\n']
        with pytest.raises(CoppiceError, match="as scripted"):
            await engine.generate(asked)
