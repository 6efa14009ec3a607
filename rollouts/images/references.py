"""In JSON an image is `{"type": "image", "sha256": HEX}`. In memory that reference carries the image too."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from rollouts.images.image import BadImage, Image, is_image_url
from rollouts.images.recognising import is_reference

T = TypeVar("T")


class Reference(dict[str, Any]):
    """Compares, copies and is written to JSON as the plain reference. So an image goes wherever its message does."""

    def __init__(self, image: Image) -> None:
        super().__init__(reference(image.sha256))
        self.image = image


class ImageSource(Protocol):
    """Holds the images of datasets, whose rows have only plain references."""

    async def images(self, hashes: Collection[str]) -> Mapping[str, Image]:
        """By hash. Those that it lacks are left out."""
        ...


def reference(sha256: str) -> dict[str, Any]:
    return {"type": "image", "sha256": sha256}


def references_in(value: Any, is_wanted: Callable[[Any], bool] = is_reference) -> Iterator[Any]:
    """Those anywhere in a JSON value, in order, with repeats."""
    if is_wanted(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from references_in(each, is_wanted)


def hashes_in(value: Any) -> list[str]:
    """In order, each once."""
    return list(dict.fromkeys(each["sha256"] for each in references_in(value)))


def images_in(value: Any) -> list[Image]:
    """Those that its references carry, in order, with repeats."""
    return [each.image for each in references_in(value) if isinstance(each, Reference)]


def image_of(found: dict[str, Any]) -> Image:
    if not isinstance(found, Reference):
        raise BadImage(f"Image {found['sha256'][:12]} is named only by its hash. Send it as a data: URL.")
    return found.image


def replaced(
    value: Any, change: Callable[[Any], Any], is_wanted: Callable[[Any], bool] = is_reference
) -> Any:
    """With each reference changed. Whatever holds none stays the very same object."""
    if is_wanted(value):
        return change(value)
    if not isinstance(value, dict | list):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    new = [replaced(each, change, is_wanted) for each in old]
    if all(before is after for before, after in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else new


def with_urls(value: Any) -> Any:
    """For another process: each reference that carries its image becomes a `data:` URL."""
    return replaced(value, lambda found: found.image.url, lambda each: isinstance(each, Reference))


def without_urls(value: Any) -> Any:
    """Each string that is an image's `data:` URL becomes a reference that carries it."""
    return replaced(value, lambda url: Reference(Image.from_url(url)), is_image_url)


def carrying(value: Any, images: Mapping[str, Image]) -> Any:
    """With each reference to one of `images` carrying it."""
    return replaced(
        value, lambda each: Reference(images[each["sha256"]]) if each["sha256"] in images else each
    )


async def resolved(value: T, source: ImageSource | None) -> T:
    """With every reference carrying its image."""
    wanted = {each["sha256"] for each in references_in(value) if not isinstance(each, Reference)}
    if not wanted:
        return value
    found = await source.images(wanted) if source else {}
    if missing := wanted - found.keys():
        raise BadImage(f"Image {min(missing)[:12]} is not stored in this project.")
    whole: T = carrying(value, found)
    return whole
