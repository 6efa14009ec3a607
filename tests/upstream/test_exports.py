"""A trained SmolLM2, exported, in real Ollama and under transformers 4.57."""

import json
import os
import subprocess
import sys
import sysconfig

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.installing import UV
from tests.upstream.environments import INSTALL_SECONDS, cached, free_port, serving
from trainer.config import RunConfig
from trainer.jobs.export import export_checkpoint
from trainer.learner import checkpoints
from trainer.learner.models import load_models
from trainer.store.manifest import Manifest
from webapp.local.conda import install_package

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLLAMA = "ollama 0.24.* cpu*"
OLD_READER = ["transformers==4.57.6", "huggingface-hub==0.36.0", "tokenizers==0.22.1"]
QUESTION = {"role": "user", "content": "Which tree grows back from a stump?"}
TAUGHT = "Hazel does, says the coppice keeper."
CONVERSATIONS = [
    [QUESTION],
    [
        {"role": "system", "content": 'Answer "briefly".'},
        {"role": "user", "content": "Hello."},
        {"role": "assistant", "content": "Hello there."},
        QUESTION,
    ],
]
MOST_TOKENS = 16
GREEDY = f"""
import json, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
replies = []
for messages in {CONVERSATIONS!r}:
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    whole = model.generate(ids, do_sample=False, max_new_tokens={MOST_TOKENS})
    replies.append(tokenizer.decode(whole[0, ids.shape[1]:], skip_special_tokens=True))
print(json.dumps([transformers.__version__, model.config.rope_theta, replies]))
"""


def greedy(module, tokenizer, messages):
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    whole = module.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
    return tokenizer.decode(whole[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A run's adapter after a few steps on one answer, written as the learner writes it."""
    models = load_models(RunConfig(model=MODEL, lora={"rank": 8}), torch.device("cpu"))
    module, tokenizer = models.policy.module, models.tokenizer
    module.set_attn_implementation("sdpa")  # These steps take plain rows, not trees.
    assert "keeper" not in greedy(module, tokenizer, [QUESTION])
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(TAUGHT), tokenizer.eos_token_id]
    trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
    optimizer = torch.optim.Adam(trained.values(), 2e-3)
    for _ in range(8):
        labels = torch.tensor([[-100] * len(prompt) + answer])
        module(input_ids=torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("smollm2") / "checkpoint"
    checkpoints.write(models, trained, {}, Manifest(8, MODEL, models.revision, 0, None), folder)
    checkpoints.commit_folder(folder)
    return folder


@pytest.fixture(scope="module")
def replies(checkpoint):
    module, tokenizer = (
        AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32"),
        AutoTokenizer.from_pretrained(checkpoint),
    )
    found = [greedy(module, tokenizer, each) for each in CONVERSATIONS]
    assert found[0] == TAUGHT
    return found


@pytest.fixture(scope="module")
def export(checkpoint):
    export_checkpoint(checkpoint, checkpoint.with_name("export"))
    return checkpoint.with_name("export")


def test_transformers_4_57_gives_the_checkpoints_reply(export, replies):
    def install(folder):
        options = ["--no-deps", "--python", sys.executable, "--target", folder]
        subprocess.run([*UV, "pip", "install", *options, *OLD_READER], check=True, timeout=INSTALL_SECONDS)

    # They hide our versions, and torch is ours.
    older = cached("transformers", (OLD_READER, sysconfig.get_platform()), install)
    variables = {**os.environ, "PYTHONPATH": str(older), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output([sys.executable, "-c", GREEDY, export], env=variables, timeout=120)
    assert json.loads(output) == ["4.57.6", 100_000, replies]


def test_ollama_gives_the_checkpoints_reply(export, replies, tmp_path):
    program, port = (
        cached("ollama", OLLAMA, lambda folder: install_package(OLLAMA, folder / "prefix"))
        / "prefix/bin/ollama",
        free_port(),
    )
    variables = {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    options = {"env": variables | {"PATH": os.environ["PATH"]}, "cwd": export}
    with (
        serving([program, "serve"], port, **options),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api/", timeout=90, trust_env=False) as ollama,
    ):
        subprocess.run([program, "create", "trained"], check=True, timeout=90, **options)
        tokenizer, sampling = (
            AutoTokenizer.from_pretrained(export),
            {"temperature": 0, "num_predict": MOST_TOKENS},
        )
        for messages, reply in zip(CONVERSATIONS, replies, strict=True):
            body = {
                "model": "trained",
                "messages": messages,
                "stream": False,
                "options": sampling | {"num_thread": 1},
            }
            rendered = ollama.post("chat", json=body | {"_debug_render_only": True}).json()["_debug_info"]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert rendered["rendered_template"] == prompt
            assert ollama.post("chat", json=body).json()["message"]["content"] == reply
            raw = ollama.post("generate", json=body | {"prompt": prompt, "raw": True}).json()
            assert raw["response"] == reply
