from django.contrib import admin

from webapp.images.models import ImageUse, StoredImage
from webapp.images.templatetags.images import thumbnail
from webapp.projects.admin_base import EvidenceAdmin


@admin.register(StoredImage)
class ImageAdmin(EvidenceAdmin):
    hidden = ("data", "thumbnail")
    list_display = ["__str__", "preview", "width", "height", "size", "project", "created_at"]
    list_filter = ["project", "media_type"]
    search_fields = ["sha256__startswith"]

    def __init__(self, model: type[StoredImage], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        self._shown.insert(0, "preview")

    def preview(self, image: StoredImage) -> str:
        return thumbnail(image.sha256)


class ImageUseAdmin(EvidenceAdmin):
    search_fields = ["image__sha256__startswith"]


for use in ImageUse.__subclasses__():
    admin.site.register(use, ImageUseAdmin, list_display=["id", "__str__"])
