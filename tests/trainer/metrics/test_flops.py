import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module
from tests.support.models import save_tiny_model
from trainer.metrics.flops import FlopCounter


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
def test_the_count_is_torchs_own_less_the_masked_half_of_attention(architecture, tmp_path):
    folder, length = save_tiny_model(tmp_path, architecture), 50
    plain = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counted:
        plain(torch.arange(length)[None]).logits.sum().backward()
    masked = 3 * 2 * 4 * 32 * length * (length - 1) / 2
    counter = FlopCounter(LanguageModel(load_module(folder, "tiny"), "tiny"))
    found = counter.training([(0, 20), (20, length)], logit_rows=length)
    assert found == pytest.approx(counted.get_total_flops() - masked, rel=0.03)
