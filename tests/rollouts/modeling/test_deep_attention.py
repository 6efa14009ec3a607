import numpy as np
import pytest
import torch

from rollouts.modeling import deep_attention
from rollouts.modeling.attention import Path, TreeAttention
from rollouts.modeling.linear import suits_onednn

pytestmark = pytest.mark.skipif(not suits_onednn(torch.ones(1), torch.ones(1)), reason="It needs oneDNN.")


def random_tree(chance):
    paths, size = [Path(np.arange(40), 0)], 40
    for _ in range(chance.integers(1, 6)):
        known, added = paths[-1].slots[: chance.integers(len(paths[-1].slots))], chance.integers(1, 50)
        paths.append(Path(np.append(known, size + np.arange(added)), len(known)))
        size += added
    return paths, size


def dense(query, key, value, paths, window):
    seen = torch.zeros(query.shape[2], query.shape[2], dtype=torch.bool)
    for slots, fresh in paths:
        for end in range(fresh, len(slots)):
            seen[slots[end], slots[: end + 1][-(window or len(slots)) :]] = True
    keys, values = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return ((0.3 * query @ keys.mT).masked_fill(~seen, -np.inf).softmax(-1) @ values).transpose(1, 2)


@pytest.mark.parametrize("seed", range(16))
def test_outputs_and_gradients_are_those_of_dense_attention_in_blocks_of_any_size(seed, monkeypatch):
    torch.manual_seed(seed)
    chance = np.random.default_rng(seed)
    monkeypatch.setattr(deep_attention, "LEAST_SCORES", 0)
    monkeypatch.setattr(deep_attention, "SCORES_AT_ONCE", [1, 900, 5000, 2**20][seed % 4])
    monkeypatch.setattr("rollouts.modeling.attention.scaled_dot_product_attention", None)
    (paths, size), window = random_tree(chance), [None, 7][chance.integers(2)]
    key_heads, sharing, value_width = chance.integers(1, 4), chance.integers(1, 4), chance.choice([8, 12])
    shapes = (key_heads * sharing, 8), (key_heads, 8), (key_heads, value_width)
    inputs = [torch.randn(1, heads, size, width, requires_grad=True) for heads, width in shapes]
    found = TreeAttention(paths, torch.device("cpu")).attend(*inputs, 0.3, window)
    expected, weights = dense(*inputs, paths, window), torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each, inputs, weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("slots", "dtype", "expected"),
    [(1000, torch.float32, True), (100, torch.float32, False), (1000, torch.bfloat16, False)],
)
def test_it_takes_only_large_tiles_in_float32(slots, dtype, expected):
    queries, keys = torch.ones(3, 3, 64, 8, dtype=dtype), torch.ones(3, 1, slots, 8, dtype=dtype)
    assert deep_attention.pays(queries, keys) == expected
