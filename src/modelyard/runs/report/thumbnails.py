"""Images as the report's galleries hold them."""

import base64
import io
from collections.abc import Sequence

from PIL import Image, ImageOps


def thumbnail(image: Image.Image, within: tuple[int, int] = (240, 180)) -> str:
    """A gallery item's `jpeg`: the image, reduced to fit a width and height."""
    image = image.convert("RGB")
    image.thumbnail(within)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def side_by_side(images: Sequence[Image.Image], height: int = 180) -> str:
    """One `jpeg` for images that are to be compared, each enlarged or reduced to one height."""
    if len(images) == 1:
        return thumbnail(images[0])
    fitted = [ImageOps.contain(each.convert("RGB"), (height * 4 // 3, height)) for each in images]
    sheet = Image.new("RGB", (sum(each.width + 4 for each in fitted) - 4, height), "white")
    left = 0
    for each in fitted:
        sheet.paste(each, (left, (height - each.height) // 2))
        left += each.width + 4
    return thumbnail(sheet, sheet.size)
