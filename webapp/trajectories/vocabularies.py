"""Tokens' bytes, kept in Postgres so that pages can spell ids without a tokenizer or the model's folder."""

import functools
import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from webapp.trajectories.models import RunVocabulary, Vocabulary

Speller = Callable[[int], bytes | None]


def stored_vocabulary(pieces: Sequence[bytes]) -> int:
    joined, ends = b"".join(pieces), np.cumsum([len(piece) for piece in pieces]).astype("<u4").tobytes()
    digest = hashlib.sha256(ends + joined).hexdigest()
    return Vocabulary.objects.only("id").get_or_create({"pieces": joined, "ends": ends}, digest=digest)[0].pk


def speller_of(run_id: int) -> Speller | None:
    """It gives None for an id that the tokenizer lacks: models often have more ids than it does."""
    digest = RunVocabulary.objects.filter(run=run_id).values_list("vocabulary__digest", flat=True).first()
    return _speller(digest) if digest else None


@functools.lru_cache(maxsize=8)
def _speller(digest: str) -> Speller:
    row = Vocabulary.objects.get(digest=digest)
    pieces, edges = bytes(row.pieces), np.frombuffer(bytes(4) + bytes(row.ends), "<u4")
    return lambda token: (pieces[edges[token] : edges[token + 1]] or None) if token + 1 < len(edges) else None
