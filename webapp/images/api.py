from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.views import APIView

from webapp.api.downloads import AnyAccept
from webapp.images.serving import THUMBNAIL_PIXELS, image_response


class ImageFile(APIView):
    content_negotiation_class = AnyAccept

    @extend_schema(
        responses={(200, f"image/{kind}"): OpenApiTypes.BINARY for kind in ("png", "jpeg", "webp")}
    )
    def get(self, request: Request, sha256: str) -> HttpResponse:
        """The file that `{"type": "image", "sha256": ...}` names in a row or a message."""
        return image_response(sha256, thumbnail=False)


class Thumbnail(APIView):
    content_negotiation_class = AnyAccept

    @extend_schema(
        responses={(200, "image/webp"): OpenApiTypes.BINARY},
        description=f"The image upright, on white, and at most {THUMBNAIL_PIXELS} pixels a side.",
    )
    def get(self, request: Request, sha256: str) -> HttpResponse:
        return image_response(sha256, thumbnail=True)
