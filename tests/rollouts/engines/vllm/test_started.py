"""A server of the engine's own. Its interpreter is a script that runs the mock in place of vLLM."""

import asyncio
import functools
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from rollouts import CoppiceError
from rollouts.engines.vllm import client, process, supervisor
from rollouts.engines.vllm.command import server_arguments
from rollouts.engines.vllm.launch import open_vllm
from tests.support.vllm_runs import MOCK, request, script_the_server, serving
from tests.support.waiting import is_alive, until

FAILED_START = """
(EngineCore pid=71) ERROR 03-02 10:00:00 [core.py:9] Traceback (most recent call last):
(EngineCore pid=71) ERROR 03-02 10:00:00 [core.py:9]     raise ValueError(
(EngineCore pid=71) ERROR 03-02 10:00:00 [core.py:9] ValueError: Too little memory is free on the device.
(APIServer pid=70) Traceback (most recent call last):
(APIServer pid=70) RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.fixture
def server_runs(tmp_path, monkeypatch):
    return functools.partial(script_the_server, tmp_path, monkeypatch)


def last_started(folder):
    pid, variables = json.loads((folder / "started.json").read_text())
    return psutil.Process(pid), variables


async def test_it_gets_no_secret_and_writes_into_the_log_of_the_job(
    server_runs, tmp_path, monkeypatch, capsys
):
    server_runs(MOCK)
    for name in (
        "DATABASE_URL",
        "HF_TOKEN",
        "VLLM_API_KEY",
        "PYTHONPATH",
        "VLLM_NO_USAGE_STATS",
        "NCCL_DEBUG",
    ):
        monkeypatch.setenv(name, "ours")
    async with open_vllm(serving(tmp_path, gpus=["2", "3"])):
        server, variables = last_started(tmp_path)
        assert os.getsid(server.pid) == os.getsid(0)
    assert [name for name, value in variables.items() if value == "ours"] == ["NCCL_DEBUG"]
    assert variables["CUDA_VISIBLE_DEVICES"] == "2,3" and variables["VLLM_NO_USAGE_STATS"] == "1"
    assert "The mock is serving." in capsys.readouterr().err and not is_alive(server)


def test_settings_pass_through(tmp_path):
    settings = {"tensor_parallel": 2, "dtype": "float16", "kv_cache_dtype": "fp8"}
    asked = serving(
        tmp_path, vllm=settings, gpus=["0", "1"], memory_share=0.4, lora_rank=20, context_length=40
    )
    expected = {"--tensor-parallel-size=2", "--dtype=float16", "--kv-cache-dtype=fp8", "--max-lora-rank=32"}
    expected |= {"--gpu-memory-utilization=0.4", "--max-loras=3", "--max-model-len=66"}
    assert expected <= set(server_arguments(asked, 1)) and "--enforce-eager" not in server_arguments(asked, 1)
    assert server_arguments(replace(asked, lora_layers=["a", "b"]), 1)[-3:] == [
        "--lora-target-modules",
        "a",
        "b",
    ]
    assert "--dtype=bfloat16" in server_arguments(serving(tmp_path, gpus=["0"]), 1)


async def test_a_failed_start_names_its_cause(server_runs, tmp_path):
    server_runs(f"echo '{FAILED_START}'; exit 1")
    cause = "did not start: it exited with code 1: ValueError: Too little memory is free on the device.$"
    with pytest.raises(CoppiceError, match=cause):
        async with open_vllm(serving(tmp_path)):
            pass


async def test_a_start_has_a_deadline(server_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "START_SECONDS", 2)
    server_runs("echo Compiling; sleep 60")
    with pytest.raises(CoppiceError, match="not up after 2 s: its last output was: Compiling"):
        async with open_vllm(serving(tmp_path)):
            pass


async def test_a_missing_interpreter_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", str(tmp_path / "absent"))
    with pytest.raises(CoppiceError, match="absent cannot be run: No such file"):
        async with open_vllm(serving(tmp_path)):
            pass


async def test_restarts_bring_back_the_current_weights_and_are_bounded(server_runs, tmp_path, publish):
    server_runs(MOCK)
    notices = []
    async with open_vllm(serving(tmp_path, notices, lora_rank=4)) as engine:
        for version in (1, 2, 3):
            weights = publish(version, is_adapter=True)
            last_started(tmp_path)[0].kill()
            await engine.load(weights)
            call = await engine.generate(request())
            assert (call.versions[0], call.logprobs[0], len(notices)) == (version, -1 - version, version)
        last_started(tmp_path)[0].kill()
        with pytest.raises(CoppiceError, match="lost 4 times within an hour"):
            await engine.generate(request())


async def test_a_server_that_hangs_is_replaced(server_runs, tmp_path, monkeypatch, publish):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 1)
    monkeypatch.setattr(process, "STOP_SECONDS", 0.1)
    server_runs(MOCK)
    notices = []
    async with open_vllm(serving(tmp_path, notices)) as engine:
        await engine.load(publish(1))
        hung = last_started(tmp_path)[0]
        hung.send_signal(signal.SIGSTOP)
        assert (await engine.generate(request())).logprobs[0] == -2
        assert "did not answer" in notices[0] and not is_alive(hung)


async def test_it_dies_with_a_killed_parent_and_so_do_its_children(server_runs, tmp_path):
    server_runs(f"sleep 600 &\n{MOCK}")
    script = f"""
import asyncio, pathlib
from rollouts.engines.config import EngineConfig
from rollouts.engines.vllm.launch import Serving, open_vllm
async def ignore(_): pass
async def main():
    folder = pathlib.Path({str(tmp_path)!r})
    async with open_vllm(Serving("m", folder, EngineConfig(), 99, None, 1, 0, [], None, ignore, ignore)):
        print(flush=True)
        await asyncio.sleep(60)
asyncio.run(main())
"""
    options = {"cwd": Path(__file__).parents[4], "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, **options) as parent:
        await asyncio.to_thread(parent.stdout.readline)
        descendants = parent.children(recursive=True)
        parent.kill()
    assert len(descendants) == 3
    await until(lambda: not any(map(is_alive, descendants)), 10)


def test_only_a_listed_model_may_run_its_own_code(tmp_path, monkeypatch):
    asked = serving(tmp_path)
    assert "--trust-remote-code" not in server_arguments(asked, 1)
    monkeypatch.setenv("COPPICE_TRUSTED_MODELS", str(asked.folder))
    assert "--trust-remote-code" in server_arguments(asked, 1)
