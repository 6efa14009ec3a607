import numpy as np
import pytest
import torch

from rollouts.modeling import decode_attention
from rollouts.modeling.attention import Path, TreeAttention

SLOTS, HEADS, KEY_HEADS, WIDTH = 200, 6, 2, 8


class Cache:
    def __init__(self):
        self.keys, self.values = torch.randn(2, SLOTS, KEY_HEADS, WIDTH, dtype=torch.float64)

    def update(self, layer, slots, keys, values):
        return self.keys.index_copy_(0, slots, keys), self.values.index_copy_(0, slots, values)


def one_by_one(query, cache, slots, cap, sinks):
    keys, values = (
        each[slots].repeat_interleave(HEADS // KEY_HEADS, 1) for each in (cache.keys, cache.values)
    )
    scores = torch.einsum("hw,shw->hs", query, keys) * 0.3
    weights = (cap * torch.tanh(scores / cap) if cap else scores).exp()
    total = weights.sum(1) + (0 if sinks is None else sinks.exp())
    return torch.einsum("hs,shw->hw", weights / total[:, None], values)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("seed", range(24))
def test_every_node_of_a_mixed_pass_sees_just_its_ancestors(seed, in_place, monkeypatch):
    monkeypatch.setattr(decode_attention, "pays", lambda _: in_place)
    torch.manual_seed(seed)
    chance, cache = np.random.default_rng(seed), Cache()
    free, paths = iter(chance.permutation(SLOTS)), []
    shared = [next(free) for _ in range(8)]
    for added in [1] * chance.integers(1, 6) + [3, 1][: seed % 3]:
        known = shared[: chance.integers(9)] + [next(free) for _ in range(chance.integers(5))]
        paths.append(Path(np.array(known + [next(free) for _ in range(added)]), len(known)))
    window, cap = [None, 1, 4][chance.integers(3)], [None, 0.5][chance.integers(2)]
    sinks = [None, torch.randn(HEADS, dtype=torch.float64)][chance.integers(2)]
    seen = [
        slots[: end + 1][-(window or SLOTS) :] for slots, fresh in paths for end in range(fresh, len(slots))
    ]
    query, key, value = (
        torch.randn(1, heads, len(seen), WIDTH, dtype=torch.float64)
        for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    )
    with torch.no_grad():
        found = TreeAttention(paths, torch.device("cpu"), cache).attend(
            query, key, value, 0.3, window, cap, sinks
        )
    expected = [one_by_one(query[0, :, node], cache, slots, cap, sinks) for node, slots in enumerate(seen)]
    torch.testing.assert_close(found[0], torch.stack(expected))


@pytest.mark.parametrize(("shared", "own", "expected"), [(50, 4, True), (100, 128, True), (4000, 8, False)])
def test_a_long_shared_prompt_is_left_to_tiles(shared, own, expected):
    paths = [np.append(np.arange(shared), shared + row * own + np.arange(own)) for row in range(32)]
    assert decode_attention.pays(paths) == expected
