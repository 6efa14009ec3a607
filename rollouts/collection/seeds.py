"""Seeds that depend on what is sampled, never on when."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
