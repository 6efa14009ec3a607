"""Models of real shapes with random weights, made without a network."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from rollouts.modeling.architecture import skeleton

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "tie_word_embeddings": True,
}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "tie_word_embeddings": True,
}
VOCABULARY = 128_256
TEMPLATE = (
    "{% for each in messages %}<|{{ each.role }}|>{{ each.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def save_random_model(folder: Path, sizes: dict[str, Any]) -> PreTrainedTokenizerFast:
    """In bfloat16, as real checkpoints are. A token is a byte, in ASCII text."""
    special = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"w{number}" for number in range(VOCABULARY - len(pieces))]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=special[0], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(**sizes, vocab_size=VOCABULARY, num_key_value_heads=8, eos_token_id=0)
    config.save_pretrained(folder)
    # Drawing a billion values would take longer than the steps, so the matrices repeat a prime number of them.
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    tensors = {}
    for place, (name, weight) in enumerate(skeleton(config).named_parameters()):
        values = noise.roll(7919 * place).repeat(-(-weight.numel() // len(noise)))[: weight.numel()]
        tensors[name] = values.view(weight.shape) if weight.ndim > 1 else torch.ones_like(values)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tokenizer
