import io

from PIL import Image as Pillow

from rollouts.images.image import Image


def picture(number, kind="PNG", size=(12, 8)):
    """Of one colour, which no other number has."""
    content = io.BytesIO()
    Pillow.new("RGB", size, tuple((number * 40 % 2**24).to_bytes(3))).save(content, kind)
    return Image.from_bytes(content.getvalue())
