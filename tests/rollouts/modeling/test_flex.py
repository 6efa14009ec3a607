import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rollouts.modeling.attention import Path, TreeAttention
from rollouts.modeling.flex import BLOCK, FlexTree, flex_works

CPU = torch.device("cpu")


def random_tree(seed, nodes):
    """Depth first, with some paths that add no node."""
    chance, paths, made = random.Random(seed), [Path(np.arange(300), 0)], 300
    while made < nodes:
        before = paths[-1].slots
        shared = chance.choice([len(before), chance.randint(0, len(before)), min(len(before), 280)])
        fresh = chance.randint(shared < len(before), chance.choice([2, 200]))
        paths.append(Path(np.concatenate([before[:shared], made + np.arange(fresh)]), shared))
        made += fresh
    return paths


@settings(max_examples=20)
@given(seed=st.integers(0, 10_000), window=st.sampled_from([None, 50]))
def test_the_block_mask_shows_each_node_its_ancestors_and_no_more(seed, window):
    paths = random_tree(seed, 700)
    tree = FlexTree(paths, CPU)
    nodes, mask = sum(len(slots) - fresh for slots, fresh in paths), tree.block_mask(window)
    expected = np.zeros((nodes, nodes), dtype=bool)
    for slots, fresh in paths:
        for depth in range(fresh, len(slots)):
            expected[slots[depth], slots[: depth + 1][-(window or 0) :]] = True

    def spread(counts, places):
        blocks = np.zeros(places.shape[2:], dtype=bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, places[0, 0, row, :count].numpy()] = True
        return blocks.repeat(BLOCK, 0).repeat(BLOCK, 1)[:nodes, :nodes]

    asked = mask.mask_mod(0, 0, torch.arange(nodes)[:, None], torch.arange(nodes)).numpy()
    partial = spread(mask.kv_num_blocks, mask.kv_indices)
    assert (spread(mask.full_kv_num_blocks, mask.full_kv_indices) | partial & asked == expected).all()


def test_a_kernel_that_fails_or_errs_is_not_used(monkeypatch, caplog):
    def dense(query, key, value, block_mask, scale, enable_gqa):
        nodes = torch.arange(query.shape[2])
        mask = block_mask.mask_mod(0, 0, nodes[:, None], nodes)
        return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)

    def causal(query, key, value, block_mask, **options):
        return scaled_dot_product_attention(query, key, value, is_causal=True, **options)

    for kernel, works in ((dense, True), (causal, False), (None, False)):
        monkeypatch.setattr("rollouts.modeling.flex._compiled", lambda kernel=kernel: kernel)
        assert flex_works.__wrapped__(2, 1, 16, CPU) is works
    assert "its results are wrong" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("window", [None, 50])
def test_on_cuda_the_kernel_gives_the_outputs_and_gradients_of_tiles(window):
    device = torch.device("cuda")
    assert flex_works(6, 2, 64, device)
    for seed, size in enumerate([1100, 3000, 5000]):
        paths = random_tree(seed, size)
        flex, tiles = FlexTree(paths, device), TreeAttention(paths, device)
        *inputs, direction = (
            torch.randn(1, flex._nodes, heads, 64, device=device).bfloat16() for heads in (6, 2, 2, 6)
        )
        results = []
        for tree, dtype in ((flex, torch.bfloat16), (tiles, torch.float32)):
            leaves = [each.to(dtype).transpose(1, 2).requires_grad_() for each in inputs]
            output = tree.attend(*leaves, 0.125, window)
            results.append([output, *torch.autograd.grad(output, leaves, direction.to(dtype))])
        for found, expected in zip(*results, strict=True):
            assert (found - expected).norm() < 0.01 * expected.norm()
