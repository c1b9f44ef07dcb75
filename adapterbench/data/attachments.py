"""Small files that settings name. They are read whole, and so travel with the experiment."""

import hashlib
import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adapterbench.errors import InputError, first_line
from adapterbench.files import MIB, label

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILES = 100
MAX_FILE_BYTES = 32 * MIB
# Some of Pillow's other formats start an outside program.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
_LONGEST_CLIP_S = 600


@dataclass(frozen=True)
class Attachment:
    name: str
    data: bytes

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def label(self) -> str:
        """The name and a short hash, by which a result shows whether two runs saw the same file."""
        return f"{self.name} {self.digest[:8]}"


def _read(path: Path) -> Attachment:
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{label(path)}: not a file of at most {MAX_FILE_BYTES // MIB} MiB.")
        return Attachment(path.name, path.read_bytes())
    except OSError as error:
        raise InputError(f"{label(path)}: cannot be read: {error.strerror}.") from None


def read_image(path: Path) -> Attachment:
    """Reads an image and decodes it once, so that a damaged one is named before any model loads."""
    image = _read(path)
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
    """Returns the image upright and in RGB, with anything transparent laid over white."""
    from PIL import Image, ImageOps

    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        opened = Image.open(io.BytesIO(attachment.data), formats=IMAGE_FORMATS)
    image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):
        # Pillow would clip 16 bits to white, where they should be scaled.
        image = image.convert("I").point(lambda value: value / 256).convert("L")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def read_audio(path: Path) -> Attachment:
    clip = _read(path)
    try:
        samples, _ = decode_audio(clip)
    except RuntimeError as error:
        raise InputError(
            f"{label(path)}: cannot be read as audio. Save it as {', '.join(AUDIO_SUFFIXES)}."
        ) from error
    if not len(samples):
        raise InputError(f"{label(path)}: holds no sound. Record it again, or remove it.")
    return clip


def decode_audio(attachment: Attachment) -> tuple[Any, int]:
    """Returns the samples, mixed down to one channel, and the sample rate."""
    import soundfile

    with soundfile.SoundFile(io.BytesIO(attachment.data)) as file:
        samples = file.read(_LONGEST_CLIP_S * file.samplerate, "float32", always_2d=True)
        return samples.mean(axis=1), file.samplerate


MEDIA = {"images": (IMAGE_SUFFIXES, read_image), "audio": (AUDIO_SUFFIXES, read_audio)}
"""For each setting that names media files, their suffixes and the function that reads one."""
