"""The sizes of the pieces in which work is done. They bound memory, so its plan reads them too, without torch."""

TILE_LIMITS = {"cpu": (6, 64), "cuda": (64, 1024)}
"""A tile's most paths and nodes, unless it is deep. A GPU prefers wasted arithmetic to many small kernels."""
SCORES_AT_ONCE = 2**20
"""Of attention in a large tile on a CPU, so that they stay in its cache."""
WIDENED_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}
"""How many narrow weights. An output head can be gigabytes in float32."""
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**26}
PREFILL_TOKENS = 2048
"""A pass admits no further call once it has this many prompt tokens, which bounds its memory and its time."""
TOKENS_LIKE_A_PASS = {"cpu": 48, "cuda": 512}
"""About as many of a prompt's tokens as take the time of the smallest decoding pass."""
PACK_FROM_TOKENS = 16
"""Shorter calls would not repay the packing of each version's weights."""
INITIAL_SLOTS = 1024
SPARE_STATES = 8
IMAGE_CACHE_BYTES = 2**31
"""Of host memory, for the features of images that a vision encoder has seen."""
WAITING_PIXEL_BYTES = 2**27
"""Likewise, for processed images that it has yet to see."""


def most_held(budget: int, longest: int) -> int:
    """The tokens of a micro-batch and its trunks. Beside a long trace there is room for some of its siblings."""
    return max(budget, longest + budget // 4)


def shortest_trunk(budget: int, longest: int, device: str) -> int:
    """A shorter prefix costs less to repeat than to give a pass of its own, or than to forgo FlexAttention below it."""
    return max(1, max(budget, longest) // 2 if device == "cuda" else budget // 16)
