from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from webapp.images.serving import image_response


@require_safe
def image(request: HttpRequest, sha256: str, thumbnail: bool = False) -> HttpResponse:
    return image_response(sha256, thumbnail=thumbnail)
