"""Puts images into what is downloaded, so that the file is whole elsewhere and can be uploaded again."""

from typing import Any

from django.db.models import QuerySet

from rollouts.images.content import openai_messages
from rollouts.images.references import Reference, is_reference, replaced, with_urls
from webapp.images.models import StoredImage
from webapp.images.store import with_images


def inlined(value: Any, stored: QuerySet[StoredImage]) -> Any:
    """In a message an image becomes OpenAI's `image_url` part, and anywhere else a `data:` URL."""
    return with_urls(
        replaced(with_images(value, stored), lambda each: openai_messages([each])[0], _shows_images)
    )


def _shows_images(value: Any) -> bool:
    if not (isinstance(value, dict) and "role" in value and isinstance(value.get("content"), list)):
        return False
    return all(isinstance(part, Reference) for part in value["content"] if is_reference(part))
