"""Small files that settings name. They are read whole, and so travel with the experiment."""

import hashlib
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from adapterbench.errors import InputError, first_line
from adapterbench.experiment.jsonfile import label
from adapterbench.files import MIB

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 100
MAX_IMAGE_BYTES = 32 * MIB
# Some of Pillow's other formats start an outside program.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True)
class Attachment:
    name: str
    data: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


def read_image(path: Path) -> Attachment:
    """Decodes it once, so that a damaged one is named before any model loads."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"{label(path)}: not a file of at most {MAX_IMAGE_BYTES // MIB} MiB.")
        image = Attachment(path.name, path.read_bytes())
    except OSError as error:
        raise InputError(f"{label(path)}: cannot be read: {error.strerror}.") from None
    try:
        decode_image(image)
    except Exception as error:
        unknown = type(error).__name__ == "UnidentifiedImageError"
        why = f"it is no {', '.join(IMAGE_FORMATS)} file" if unknown else first_line(error)
        raise InputError(
            f"{label(path)}: cannot be read as an image: {why.rstrip('.')}. Save it again."
        ) from error
    return image


def decode_image(attachment: Attachment) -> "Image":
    """Upright and in RGB, with anything transparent laid over white."""
    from PIL import Image, ImageOps

    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        opened = Image.open(io.BytesIO(attachment.data), formats=IMAGE_FORMATS)
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        # Pillow would clip 16 bits to white, where they should be scaled.
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
