"""Tiny vision-language models with their families' real chat templates, and transformers' own way to run them."""

import json
import random
from unittest import mock

from PIL import Image as Pillow

from rollouts.images.image import Image
from tests.support.chat_templates import templated
from tests.support.families import DELTA_RULE, QWEN_TOWER, SLIDING, TOWER
from tests.support.models import tiny_tokenizer

_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [4, 6, 6]}}
_QWEN_TOWER = {**QWEN_TOWER, "out_hidden_size": 64}
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "pixels": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}},
}
_DEEPSTACK = {**_QWEN_TOWER, "depth": 2, "deepstack_visual_indexes": [0]}
VISION = {
    "idefics3": {
        "template": "idefics3",  # It drops content that is a string.
        "config": {"vision_config": {**TOWER, "image_size": 16, "patch_size": 4}, "scale_factor": 2},
        "text": {"model_type": "llama"},
        "tokens": {
            "image_token": "<image>",
            "fake": "<fake_token_around_image>",
            "end": "<end_of_utterance>",
        },
        "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        "processor": {"image_seq_len": 4},
    },
    "gemma3": {
        "template": "gemma3",
        "config": {"vision_config": {**TOWER, "image_size": 24, "patch_size": 4}, "mm_tokens_per_image": 9},
        "text": SLIDING,
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "bos_token": "<bos>",
            "end": "<end_of_turn>",
        },
        "pixels": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 9},
    },
    "qwen2_vl": {
        **_QWEN,
        "template": "qwen2_5_vl",
        "config": {
            "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
        },
        "text": _MROPE,
    },
    "qwen2_5_vl": {
        **_QWEN,
        "template": "qwen2_5_vl",
        "config": {"vision_config": {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": []}},
        "text": _MROPE,
    },
    "qwen3_vl": {**_QWEN, "template": "qwen3_vl", "config": {"vision_config": _DEEPSTACK}, "text": _MROPE},
    "qwen3_vl_moe": {
        **_QWEN,
        "template": "qwen3_vl",
        "config": {"vision_config": _DEEPSTACK},
        "text": {**_MROPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    },
    "qwen3_5": {
        **_QWEN,
        "template": "qwen3_5_nothink",
        "config": {"vision_config": _QWEN_TOWER},
        "text": DELTA_RULE,
    },
}
_PROCESSORS = {"idefics3": "Idefics3", "gemma3": "Gemma3", "qwen": "Qwen2VL"}


def noise_image(seed, width=24, height=16):
    pixels = random.Random(seed).randbytes(3 * width * height)
    return Image.from_pillow(Pillow.frombytes("RGB", (width, height), pixels))


def save_vision_model(folder, name="idefics3", seed=0, **text):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    family, tokenizer = VISION[name], tiny_tokenizer()
    tokenizer.add_tokens(list(family["tokens"].values()), special_tokens=True)
    tokenizer.chat_template = templated(family["template"]).chat_template
    tokenizer.save_pretrained(folder)
    named = {key: token for key, token in family["tokens"].items() if key.endswith("_token")}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | named))
    kind = next(each for start, each in _PROCESSORS.items() if name.startswith(start))
    pixels = {"image_processor_type": f"{kind}ImageProcessor", **family["pixels"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(family.get("processor", {})))

    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(
        name,
        text_config={**_TEXT, **ids, "vocab_size": len(tokenizer), **family["text"], **text},
        **family["config"],
        initializer_range=0.1,
    )
    config.image_token_id = tokenizer.convert_tokens_to_ids(named["image_token"])
    config.pad_token_id, config.vision_config.initializer_range = 0, 0.1
    torch.manual_seed(seed)
    module = AutoModelForImageTextToText.from_config(config)
    for parameter_name, parameter in module.named_parameters():
        if parameter_name.endswith(
            "mm_input_projection_weight"
        ):  # It begins at zero, which would hide the image.
            parameter.data.normal_(std=0.1)
        elif parameter_name.endswith("A_log"):
            parameter.data -= 4
    module.save_pretrained(folder)
    return folder


def own_processor(folder):
    """transformers' own. Qwen's has a part for videos, which needs torchvision and is left out."""
    from transformers import PROCESSOR_MAPPING, AutoConfig

    kind = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(folder))]
    with mock.patch.object(kind, "get_attributes", lambda *_: ["image_processor", "tokenizer"]):
        return kind.from_pretrained(folder)


def own_inputs(processor, messages, **kwargs):
    """Of messages whose content is a string, or a list of strings and images."""

    def parts(content):
        pieces = content if isinstance(content, list) else [content]
        return [
            {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in pieces
        ]

    conversation = [each | {"content": parts(each["content"])} for each in messages]
    text = processor.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    images = [part.open() for each in messages for part in each["content"] if isinstance(part, Image)]
    return processor(
        text=text, images=images or None, add_special_tokens=False, return_tensors="pt", **kwargs
    )


def own_logprobs(module, inputs, output_ids):
    """Of a reply after the processor's prompt, as one dense row."""
    import torch

    row, length = dict(inputs), inputs["input_ids"].shape[1]
    added = torch.tensor([output_ids[:-1]], dtype=torch.long)
    for name, values in {
        "input_ids": added,
        "attention_mask": 1 + 0 * added,
        "token_type_ids": 0 * added,
        "mm_token_type_ids": 0 * added,
    }.items():
        if name in row:
            row[name] = torch.cat([row[name], values], 1)
    logits = module(**row, use_cache=False).logits[0, length - 1 :]
    return logits.log_softmax(-1)[range(len(output_ids)), output_ids]
