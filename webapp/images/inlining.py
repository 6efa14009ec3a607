"""Puts images into what is downloaded, so that the file is whole elsewhere and can be uploaded again."""

from itertools import accumulate
from typing import Any

from django.db.models import QuerySet

from rollouts.images.content import openai_messages
from rollouts.images.recognising import is_reference
from rollouts.images.references import Reference, hashes_in, references_in, replaced, with_urls
from webapp.images.models import StoredImage
from webapp.images.store import with_images


def inlined(value: Any, stored: QuerySet[StoredImage]) -> Any:
    """In a message an image becomes OpenAI's `image_url` part, and anywhere else a `data:` URL."""
    return with_urls(
        replaced(with_images(value, stored), lambda each: openai_messages([each])[0], _shows_images)
    )


def how_many_fit(values: list[Any], stored: QuerySet[StoredImage], limit: int) -> int:
    """How many of the first have at most `limit` bytes of images as base64, and at least one. No image is read."""
    sizes = dict(stored.filter(sha256__in=hashes_in(values)).values_list("sha256", "size"))
    totals = accumulate(sum(sizes[each["sha256"]] for each in references_in(value)) for value in values)
    return max(1, sum(total * 4 // 3 <= limit for total in totals))


def _shows_images(value: Any) -> bool:
    if not (isinstance(value, dict) and "role" in value and isinstance(value.get("content"), list)):
        return False
    return all(isinstance(part, Reference) for part in value["content"] if is_reference(part))
