"""Speaks vLLM's protocol. Its whole model is one number, and every logprob is minus that number."""

import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

BASE = 1.0


def value_in(folder):
    if (Path(folder) / "adapter_config.json").exists():  # A real adapter, which it takes and does not apply.
        return BASE
    return float((Path(folder) / "model.safetensors").read_text())


class MockVllm:
    def __init__(self, model, *, capacity=1000):
        self.model, self.port, self.capacity = model, 0, capacity
        self.skips_updates = self.tells_versions = self.is_dead = False
        self.failures, self.statuses = [], {}
        """What the next calls get in place of tokens, and what paths always get."""
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.bodies, self.updates, self.most_at_once = [], 0, 0
        self.extension, self.ignored_by_stage = {"nccl": None, "lists_ignored_layers": True}, [[]]
        self.variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}
        self.config = {
            "model_config": {
                "dtype": "torch.float32",
                "logprobs_mode": "processed_logprobs",
                "generation_config": "vllm",
                "override_generation_config": {},
                "max_logprobs": 20,
                "max_model_len": 2048,
            },
            "parallel_config": {
                "worker_extension_cls": "coppice_worker.WeightUpdates",
                "data_parallel_size": 1,
                "tensor_parallel_size": 1,
                "pipeline_parallel_size": 1,
            },
            "cache_config": {"cache_dtype": "auto"},
            "scheduler_config": {"policy": "fcfs"},
            "device_config": {"device": "cpu"},
            "lora_config": {"max_lora_rank": 16, "max_cpu_loras": 4},
        }
        self.in_flight = self.readings = 0
        self.forget()

    def forget(self):
        self.value, self.label, self.adapters, self.tokens = BASE, "default", {}, 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def start(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def has_been_read(self, times=2):
        """The second reading from now shows that the engine has acted on the first."""
        wanted = self.readings + times
        async with asyncio.timeout(60):
            while self.readings < wanted:
                await asyncio.sleep(0.01)

    async def stop(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        if status := 503 if self.is_dead else self.statuses.get(request.path):
            return web.Response(status=status)
        body = await request.json() if request.can_read_body else {}
        match request.path:
            case "/metrics":
                self.readings += 1
                running = min(self.in_flight, self.capacity)
                values = {"num_requests_running": running, "num_requests_waiting": self.in_flight - running}
                values |= {"prompt_tokens_total": 0, "generation_tokens_total": self.tokens}
                return web.Response(text="".join(f'vllm:{k}{{engine="0"}} {v}\n' for k, v in values.items()))
            case "/v1/models":
                cards = [{"id": name, "parent": self.model} for name in self.adapters]
                return web.json_response({"data": [{"id": self.model, "root": self.model}, *cards]})
            case "/server_info":
                return web.json_response({"vllm_config": self.config, "vllm_env": self.variables})
            case "/v1/completions":
                return await self._complete(request, body)
            case "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = self._updated(body["lora_path"])
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/collective_rpc" if body["method"] == "coppice_allow_probes":
                return web.json_response({"results": [self.extension]})
            case "/collective_rpc" if body["method"] == "coppice_ignored_layers":
                return web.json_response({"results": [{"layers": each} for each in self.ignored_by_stage]})
            case "/collective_rpc":
                folder = body["kwargs"].get("folder") or body["kwargs"].get("weights_path")
                self.value = BASE if folder in (None, self.model) else self._updated(folder)
                return web.json_response({"results": [{"checksum": int(self.value)}]})
        return web.Response()

    def _updated(self, folder):
        self.updates += 1
        return [self.value, *self.adapters.values()][-1] if self.skips_updates else value_in(folder)

    async def _complete(self, request, body):
        if body["model"] not in (self.model, *self.adapters):
            return web.Response(status=404)
        value, label = self.adapters.get(body["model"], self.value), self.label
        if "prompt_logprobs" in body:
            self.tokens += 1
            rows = [{token: {"logprob": -value}} for token in body["prompt"]]
            return web.json_response({"choices": [{"prompt_logprobs": rows}]})
        self.bodies.append(body)
        failure = self.failures.pop() if self.failures else None
        if isinstance(failure, int):
            return web.json_response({"error": {"message": "as scripted"}}, status=failure)
        if body.get("stream"):
            return await self._stream(request, value, failure)
        self.in_flight += 1
        self.most_at_once = max(self.most_at_once, self.in_flight)
        try:
            await self.may_finish.wait()
        finally:
            self.in_flight -= 1
        self.tokens += 4
        choice = {"token_ids": [7] * 4, "logprobs": {"token_logprobs": [-value] * 4}}
        choice["finish_reason"] = failure or "length"
        if self.tells_versions and body["return_weight_versions"]:
            spans = [(label, 0, 1), (self.label, 1, 4)]
            choice["weight_versions"] = [{"version": name, "start": a, "end": b} for name, a, b in spans]
        return web.json_response({"choices": [choice]})

    async def _stream(self, request, value, failure):
        """Gives 1, 2, 3 and 4 in two chunks, and then goes on until it is hung up on."""
        await (response := web.StreamResponse()).prepare(request)
        for ids in ([1, 2], [3, 4]):
            logprobs = {"token_logprobs": [-value] * 2, "top_logprobs": [{}] * 2}
            choice = {"token_ids": ids, "logprobs": logprobs, "finish_reason": None}
            chunk = {"choices": [{**choice, "prompt_token_ids": [9] * 100_000}]}
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            if failure:
                await response.write(failure.encode())
                return response
        self.in_flight += 1
        try:
            await asyncio.Event().wait()
        finally:
            self.in_flight -= 1


async def serve(arguments):
    options = dict(each.split("=", 1) for each in arguments if "=" in each)
    Path(options["--model"], "started.json").write_text(json.dumps([os.getpid(), dict(os.environ)]))
    server = MockVllm(options["--served-model-name"])
    server.port = int(options["--port"])
    await server.start()
    print("The mock is serving.", flush=True)
    await asyncio.sleep(600)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv))
