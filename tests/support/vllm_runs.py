"""Stands in for a run around the vLLM engine: its settings, its calls, and a learner that publishes weights."""

import sys
import uuid
from contextlib import asynccontextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from rollouts.engines.base import Request, Sampling
from rollouts.engines.checksum import checksum_of
from rollouts.engines.config import EngineConfig
from rollouts.engines.vllm.launch import Serving
from rollouts.engines.weights import CANARY_IDS, Weights
from rollouts.schema import parse

PROMPT = [(7 * position) % 200 + 5 for position in range(70)]
"""Longer than two blocks of the prefix cache."""
MOCK = f'exec {sys.executable} {Path(__file__).parents[1] / "rollouts/engines/vllm/mock_server.py"} "$@"'


def script_the_server(folder, monkeypatch, commands):
    """vLLM's interpreter becomes a script that runs these shell commands in place of the server."""
    python = folder / "python"
    python.write_text(f'#!/bin/sh\n[ "$1" = -m ] || exec {sys.executable} "$@"\n{commands}\n')
    python.chmod(0o755)
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", str(python))


def serving(folder, notices=None, *, max_batch=16, vllm=None, **fields):
    async def notify(notice):
        if notices is not None:
            notices.append(notice)

    async def report(phase):
        assert "vLLM" in phase

    defaults = {"name": str(folder), "context_length": 2048, "lora_rank": None, "live_versions": 2}
    defaults |= {"top_logprobs": 5, "gpus": [], "memory_share": None, "notify": notify, "report": report}
    config = parse(EngineConfig, {"kind": "vllm", "max_batch": max_batch, "vllm": vllm or {}})
    return Serving(folder=folder, config=config, **{**defaults, **fields})


def request(prompt=PROMPT, *, seed=0, stop_ids=(), top=0, max_tokens=8, temperature=0.7, **sampling):
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, **sampling)
    return Request(list(prompt), sampling, frozenset(stop_ids), seed, top)


def choose_vllm(monkeypatch):
    """As `auto` would beside a GPU, but the server stays on the CPU."""
    from trainer.sampling.engine_choice import Choice

    monkeypatch.setattr(
        "trainer.sampling.engines.choose_engine", lambda *_, **__: Choice("vllm", [], None, None)
    )


def torch_in_place_of_vllm(monkeypatch):
    """A colocated run then gives a torch replica what it would give vLLM."""
    from trainer.sampling.engines import torch_replica

    @asynccontextmanager
    async def open_server(choice, config, folder, store, first_load):
        await first_load(engine := await torch_replica(config, folder, store))
        yield engine

    monkeypatch.setattr("trainer.jobs.training.open_server", open_server)


class WeightSync:
    """A model in transformers, whose steps are random."""

    def __init__(self, base, folder, *, lora_rank=None, device="cpu"):
        from rollouts.modeling.adapters import lora_targets
        from rollouts.modeling.loading import load_module

        self.module, self.version = load_module(base, "base", device).eval(), 0
        self._folder, self._is_adapter = folder, bool(lora_rank)
        torch.manual_seed(0)
        if lora_rank:
            import peft

            targets = lora_targets(self.module, "base")
            config = peft.LoraConfig(task_type="CAUSAL_LM", r=lora_rank, target_modules=targets)
            self.module = peft.get_peft_model(self.module, config).eval()

    @torch.no_grad()
    def step(self, size=0.02):
        self.version += 1
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
        return self

    def publish(self, dtype=torch.float32, *, in_memory=False):
        name = uuid.uuid4().hex
        folder, canary = self._folder / name, self.logprobs(CANARY_IDS[:1], CANARY_IDS[1:], 1.0)
        if self._is_adapter:
            self.module.save_pretrained(folder)
            return Weights(self.version, name, folder, True, canary)
        from trainer.sampling.weight_sync import as_checkpoint

        tensors = as_checkpoint(self.module, self.module.state_dict(), dtype, is_sent=True)
        checksum = sum(map(checksum_of, tensors.values()))
        if in_memory:
            return Weights(self.version, name, None, False, canary, checksum, tensors)
        self.module.config.save_pretrained(folder)
        save_file(tensors, folder / "model.safetensors")
        return Weights(self.version, name, folder, False, canary, checksum)

    @torch.no_grad()
    def logits(self, prompt, output):
        ids = torch.tensor([prompt + output[:-1]], device=self.module.device)
        return self.module(input_ids=ids).logits[0, len(prompt) - 1 :].cpu()

    def logprobs(self, prompt, output, temperature=0.7):
        return (
            (self.logits(prompt, output) / temperature).log_softmax(-1)[range(len(output)), output].tolist()
        )

    def gaps(self, call):
        """For each token, how far the sampler's logprob is from this model's."""
        expected = self.logprobs(call.prompt_ids, call.output_ids)
        return [abs(ours - theirs) for ours, theirs in zip(expected, call.logprobs, strict=True)]
