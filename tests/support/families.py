"""The model families that Coppice is known to train, each as a tiny model in its checkpoints' own class.

A test holds the docs' table of models to this one.
"""

from dataclasses import dataclass, field

# Wide enough for NF4's blocks, and for vLLM's attention on a CPU.
SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
# So early that the tests' rows lie on both sides.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 32.0,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
    "original_max_position_embeddings": 12,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}


@dataclass(frozen=True)
class Family:
    title: str
    model_type: str
    template: str
    """Its name in the trl wheel."""
    layers: str
    """What sets them apart, for the docs."""
    text: dict = field(default_factory=dict)
    around: dict | None = None
    """The rest of a multimodal class's config."""
    real_weights: str = "No"
    """The models that have been trained as published."""

    @property
    def docs_row(self):
        return f"| {self.title} | `{self.model_type}` | {self.layers} | {self.real_weights} |"


FAMILIES = {
    "llama3": Family(
        "Llama 3, SmolLM2",
        "llama",
        "llama3_1",
        "Attention",
        {"rope_parameters": LLAMA3_ROPE},
        real_weights="SmolLM2-135M",
    ),
    "qwen2_5": Family("Qwen2.5", "qwen2", "qwen2_5", "Attention"),
    "qwen3": Family("Qwen3", "qwen3", "qwen3", "Attention"),
    "qwen3_moe": Family("Qwen3 MoE", "qwen3_moe", "qwen3", "Experts", EXPERTS),
    "qwen3_5": Family(
        "Qwen3.5", "qwen3_5", "qwen3_5_think", "Gated delta rule", DELTA_RULE, {"vision_config": QWEN_TOWER}
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE",
        "qwen3_5_moe",
        "qwen3_5_think",
        "Gated delta rule, experts",
        {**DELTA_RULE, **EXPERTS, "shared_expert_intermediate_size": 64},
        {"vision_config": QWEN_TOWER},
    ),
    "gemma3": Family(
        "Gemma 3",
        "gemma3",
        "gemma3",
        "Sliding windows",
        SLIDING,
        {"vision_config": {**TOWER, "image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
    ),
    "gemma4": Family(
        "Gemma 4",
        "gemma4",
        "gemma4",
        "Sliding windows, shared keys, widths by layer",
        {
            **SLIDING,
            "num_hidden_layers": 4,
            "layer_types": SLIDING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 512,
            "final_logit_softcapping": 30.0,
        },
        {"vision_config": {**TOWER, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        "gptoss",
        "Attention sinks, sliding windows, experts",
        {**SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131_072},
    ),
    "mistral": Family("Mistral", "mistral", "mistral_large_4", "Sliding windows", {"sliding_window": 4}),
    "phi": Family(
        "Phi-3, Phi-4",
        "phi3",
        "phi4_mini",
        "LongRoPE",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12},
    ),
    "lfm2": Family(
        "LFM2", "lfm2", "lfm2_v2", "Short convolutions", {"layer_types": ["conv", "full_attention"]}
    ),
}


def family_config(name, vocabulary=512, **overrides):
    """`overrides` are for the language model."""
    from transformers import AutoConfig

    family = FAMILIES[name]
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    text = {**SHAPE, **ids, "vocab_size": vocabulary, "initializer_range": 0.06, **family.text, **overrides}
    if family.around is None:
        return AutoConfig.for_model(family.model_type, **text)
    return AutoConfig.for_model(family.model_type, text_config=text, initializer_range=0.06, **family.around)


def own_class(config):
    """As a user would load it, without our code."""
    import transformers

    is_multimodal = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def load_plain(folder, **options):
    from transformers import AutoConfig

    options = {"attn_implementation": "eager", "dtype": "float32", "use_kernels": False, **options}
    return own_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def save_family(folder, name, seed=0, tokenizer=None, **overrides):
    """With the tiny tokenizer and ChatML, unless it is given another."""
    import torch

    from tests.support.models import tiny_tokenizer

    tokenizer = tokenizer or tiny_tokenizer()
    config = family_config(name, len(tokenizer), **{"eos_token_id": tokenizer.eos_token_id, **overrides})
    torch.manual_seed(seed)
    module = own_class(config).from_config(config)
    for parameter_name, parameter in module.named_parameters():
        if parameter_name.endswith("A_log"):  # As they are drawn, the state would fade within a token.
            parameter.data -= 4
        elif parameter_name.endswith("sinks"):
            parameter.data.normal_()
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
