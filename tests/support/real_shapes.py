"""The sizes of published models, as configs."""

import functools

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
DELTA_RULE = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
DELTA_RULE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}


def sizes(width, inner, layers, heads, **others):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip(names, (width, inner, layers, heads), strict=True)) | others


def alternating(first, count, times):
    return {"layer_types": ([first] * count + ["full_attention"]) * times}


MODELS = {
    "Llama-3.1-8B": (
        "llama",
        sizes(
            4096, 14_336, 32, 32, num_key_value_heads=8, vocab_size=128_256, max_position_embeddings=131_072
        ),
    ),
    "Qwen3-0.6B": ("qwen3", sizes(1024, 3072, 28, 16, **QWEN3, tie_word_embeddings=True)),
    "Qwen3-4B": ("qwen3", sizes(2560, 9728, 36, 32, **QWEN3, tie_word_embeddings=True)),
    "Qwen3-8B": ("qwen3", sizes(4096, 12_288, 36, 32, **QWEN3)),
    "Qwen3-32B": ("qwen3", sizes(5120, 25_600, 64, 64, **QWEN3)),
    "gpt-oss-20b": (
        "gpt_oss",
        sizes(2880, 2880, 24, 64, head_dim=64, num_key_value_heads=8, vocab_size=201_088, sliding_window=128)
        | {"num_local_experts": 32, "num_experts_per_tok": 4, **alternating("sliding_attention", 1, 12)},
    ),
    "Gemma-3-12B": (
        "gemma3_text",
        sizes(
            3840, 15_360, 48, 16, head_dim=256, num_key_value_heads=8, vocab_size=262_208, sliding_window=1024
        )
        | alternating("sliding_attention", 5, 8),
    ),
    "Gemma-4-E2B": (
        "gemma4_text",
        sizes(1536, 6144, 35, 8, head_dim=256, global_head_dim=512, num_key_value_heads=1, sliding_window=512)
        | {"num_kv_shared_layers": 20, **alternating("sliding_attention", 4, 7)},
    ),
    "Qwen3.5-9B": (
        "qwen3_5_text",
        sizes(4096, 12_288, 32, 16, head_dim=256, num_key_value_heads=4, vocab_size=248_320, **DELTA_RULE)
        | alternating("linear_attention", 3, 8),
    ),
}


def real_config(name):
    from transformers import AutoConfig

    family, settings = MODELS[name]
    return AutoConfig.for_model(family, **settings)


@functools.cache
def real_shape(name):
    from trainer.memory.reading import shape_of

    return shape_of(real_config(name))
