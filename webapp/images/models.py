from django.db import models

from webapp.accounts.models import Project


class StoredImage(models.Model):
    """An image's file, once in its project. Rows and messages name it by its hash."""

    project = models.ForeignKey(Project, models.PROTECT, related_name="images")
    sha256 = models.CharField(max_length=64)
    media_type = models.CharField(max_length=20)
    width = models.PositiveIntegerField()
    height = models.PositiveIntegerField()
    size = models.PositiveIntegerField(help_text="Of the file, in bytes.")
    data = models.BinaryField()
    thumbnail = models.BinaryField(null=True, help_text="WebP. It is made when it is first asked for.")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        verbose_name = "image"
        constraints = [models.UniqueConstraint(fields=["sha256", "project"], name="one_image_per_hash")]

    def __str__(self) -> str:
        return f"Image {self.sha256[:12]}"


class ImageUse(models.Model):
    """Keeps an image from being freed. A subclass adds the record that names it, and goes with that record."""

    image = models.ForeignKey(StoredImage, models.PROTECT, related_name="%(class)ss")

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"Use of image {self.image_id}"
