"""An image or its thumbnail as a response, for pages and the API alike."""

import io

from django.http import Http404, HttpResponse

from rollouts.images.image import Image
from webapp.images.models import StoredImage
from webapp.images.store import read_images
from webapp.projects.scope import visible

THUMBNAIL_PIXELS = 320
CACHED = "private, max-age=3600, immutable"


def image_response(sha256: str, *, thumbnail: bool) -> HttpResponse:
    """From any of the user's projects, since one hash is one image. Another project's is as missing as none."""
    found = (
        visible(StoredImage.objects.filter(sha256=sha256)).only("thumbnail").first()
        if sha256.isalnum()
        else None
    )
    if thumbnail and found and found.thumbnail:
        return HttpResponse(bytes(found.thumbnail), "image/webp", headers={"Cache-Control": CACHED})
    if not (found and (image := read_images(StoredImage.objects.filter(pk=found.pk), [sha256]).get(sha256))):
        raise Http404("There is no such image.")
    if not thumbnail:
        return HttpResponse(image.data, image.media_type, headers={"Cache-Control": CACHED})
    StoredImage.objects.filter(pk=found.pk).update(thumbnail=(small := _thumbnail_of(image)))
    return HttpResponse(small, "image/webp", headers={"Cache-Control": CACHED})


def _thumbnail_of(image: Image) -> bytes:
    """As the model sees it: upright, and on white."""
    pixels = image.open()
    pixels.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    pixels.save(
        content := io.BytesIO(), "WEBP", quality=85, lossless=pixels.size == (image.width, image.height)
    )
    return content.getvalue()
