"""Real models' chat templates, read from the trl wheel, on the tiny tokenizer."""

import copy
import functools
import subprocess
import sys

from tests.support.scripted import TOKENIZER
from tests.upstream.environments import INSTALL_SECONDS, cached

TRL = "trl==1.20.0"


def _install(folder):
    command = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
    subprocess.run([*command, "--no-deps", "--target", folder, TRL], check=True, timeout=INSTALL_SECONDS)


@functools.cache
def templated(name):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = (cached("trl", TRL, _install) / f"trl/chat_templates/{name}.jinja").read_text()
    if name.startswith("llama"):
        tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"})
    return tokenizer
