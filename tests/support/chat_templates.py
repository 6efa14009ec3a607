"""Real models' chat templates, read from the trl wheel, on the tiny tokenizer."""

import copy
import functools
import subprocess
import sys

from tests.support.scripted import TOKENIZER
from tests.upstream.environments import INSTALL_SECONDS, cached

TRL = "trl==1.20.0"
DEEPSEEK_EOS = "<｜end▁of▁sentence｜>"
# By how a template's name begins: its bos token, its eos token, and its other special tokens.
SPECIAL_TOKENS = {
    "llama": "<|begin_of_text|> <|eot_id|>",
    "gemma3": "<bos> <eos> <start_of_turn> <end_of_turn>",
    "gemma4": """<bos> <eos> <|turn> <turn|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response>
        <tool_response|> <|channel> <channel|> <|think|> <|"|>""",
    "gptoss": "<|startoftext|> <|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>",
    "mistral": """<s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] [CALL_ID]
        [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK]""",
    "phi": """<|endoftext|> <|endoftext|> <|system|> <|user|> <|assistant|> <|end|> <|tool|> <|/tool|> <|tool_call|>
        <|/tool_call|>""",
    "lfm2": """<|startoftext|> <|im_end|> <|tool_list_start|> <|tool_list_end|> <|tool_call_start|>
        <|tool_call_end|> <|tool_response_start|> <|tool_response_end|>""",
    "glm": "[gMASK] <|endoftext|> <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "deepseek": f"<｜begin▁of▁sentence｜> {DEEPSEEK_EOS} <｜User｜> <｜Assistant｜>",
}
HERMES = '<tool_call>\n{"name": "save",  "arguments": {"text": "a"}}\n</tool_call>'
LLAMA = '{"name": "save",  "parameters": {"text": "a"}}'
GEMMA4 = '<|tool_call>call:save{text:<|"|>a<|"|>}<tool_call|><|tool_response>'
LFM2 = '<|tool_call_start|>[save(text="a")]<|tool_call_end|>'
GLM = "<tool_call>save\n<arg_key>text</arg_key>\n<arg_value>a</arg_value>\n</tool_call><|observation|>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>".format


def xml(**parameters):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function=save>\n{tags}</function>\n</tool_call>"


CALLS = {
    "smollm2": HERMES,
    "qwen2_5": HERMES,
    "qwen3": f"<think>\nhm\n</think>\n\n{HERMES}",
    "qwen3_instruct_2507": HERMES,
    "qwen3_thinking_2507": f"hm\n</think>\n\n{HERMES}",
    "qwen3_coder": xml(text="a"),
    "qwen3_5_nothink": xml(text="a"),
    "qwen3_5_think": f"hm\n</think>\n\n{xml(text='a')}",
    "qwen3_6": f"hm\n</think>\n\n{xml(text='a')}",
    "llama3": HERMES,
    "llama3_1": f"<|python_tag|>{LLAMA}",
    "llama3_2": LLAMA,
    "gemma3": f"{HERMES}<end_of_turn>",
    "gemma4": f"<|channel>thought\nhm\n<channel|>{GEMMA4}",
    "gptoss": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.save <|constrain|>json<|message|>{"text":"a"}<|call|>',
    "mistral_v3": HERMES,
    "mistral_large_4": '[THINK]hm[/THINK][TOOL_CALLS]save[ARGS]{"text":"a"}',
    "phi3": f"{HERMES}<|end|>",
    "phi4_mini": '<|tool_call|>[{"name":"save","arguments":{"text":"a"}}]<|/tool_call|><|end|>',
    "lfm2": LFM2,
    "lfm2_v2": LFM2,
    "glm4moe": f"\n<think>hm</think>\n{GLM}",
    "glm4_7": f"hm</think>{GLM}",
    "deepseekv3_v4": DEEPSEEK('function<｜tool▁sep｜>save\n```json\n{"text":"a"}\n```'),
    "deepseekv3_v5": DEEPSEEK('save<｜tool▁sep｜>{"text":"a"}'),
}
"""What a model samples to call `save(text="a")`. The token that ends it is left out where it is the eos token."""


def _install(folder):
    command = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--python", sys.executable]
    subprocess.run([*command, "--no-deps", "--target", folder, TRL], check=True, timeout=INSTALL_SECONDS)


@functools.cache
def templated(name):
    """Only the eos token is declared to end a turn, so any other must be learnt from the template."""
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.chat_template = (cached("trl", TRL, _install) / f"trl/chat_templates/{name}.jinja").read_text()
    for family, tokens in SPECIAL_TOKENS.items():
        if name.startswith(family):
            bos, eos, *others = tokens.split()
            tokenizer.add_special_tokens({"bos_token": bos, "eos_token": eos})
            tokenizer.add_tokens(others, special_tokens=True)
    return tokenizer
