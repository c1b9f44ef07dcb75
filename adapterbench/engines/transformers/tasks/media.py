"""The images and the audio of an experiment: the user's own, or else the default ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from adapterbench.data.attachments import decode_audio, decode_image, read_audio
from adapterbench.engines.transformers.tasks.prompting import batch_led_by
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Note, Report
from adapterbench.schema.generation import Prompt

DEFAULT_CLIP = Path(__file__).with_name("default_clip.flac")


@dataclass(frozen=True)
class Picture:
    label: str
    """Names the image in a result, which shows whether two runs saw the same one."""
    image: Image.Image


def pictures_of(experiment: Experiment) -> list[Picture]:
    files = experiment.attachments.get("images", ())
    pictures = [Picture(file.label, decode_image(file)) for file in files]
    if not pictures:
        pictures = [Picture("the default drawing", draw_landscape())]
    side = experiment.settings.image_size
    if not side:
        return pictures
    return [Picture(picture.label, picture.image.resize((side, side))) for picture in pictures]


def draw_landscape() -> Image.Image:
    """Draws a house with a red roof and a tree, under the sun."""
    image = Image.new("RGB", (512, 512))
    pen = ImageDraw.Draw(image)
    for y in range(340):
        pen.line([(0, y), (511, y)], (90 + y // 3, 160 + y // 5, 245))
    pen.ellipse([390, 40, 470, 120], (255, 214, 51))
    pen.polygon([(0, 340), (150, 210), (260, 300), (360, 240), (511, 340)], (120, 134, 156))
    pen.rectangle([0, 340, 511, 511], (86, 160, 72))
    pen.rectangle([110, 290, 290, 430], (244, 232, 208))
    pen.polygon([(90, 290), (200, 195), (310, 290)], (196, 44, 38))
    pen.rectangle([180, 355, 220, 430], (104, 66, 40))
    for left in (128, 238):
        pen.rectangle([left, 315, left + 34, 349], (150, 205, 240), (60, 60, 60), 3)
    pen.polygon([(180, 430), (220, 430), (260, 511), (160, 511)], (200, 184, 150))
    pen.rectangle([392, 340, 414, 440], (104, 66, 40))
    pen.ellipse([345, 245, 461, 365], (38, 112, 52))
    return image


def audio_batches(
    experiment: Experiment, extractor: Any, size: int, model: Any, report: Report
) -> Iterator[tuple[dict[str, Any], Prompt]]:
    """Yields, for each clip, the model's inputs for a batch that it leads, and its description."""
    from scipy.signal import resample_poly

    rate = extractor.sampling_rate
    clips = experiment.attachments.get("audio") or [read_audio(DEFAULT_CLIP)]
    sounds = [
        resample_poly(samples, rate, own_rate) for samples, own_rate in map(decode_audio, clips)
    ]
    # Whisper reads a window of fixed length, and pads or cuts each clip to that.
    window = getattr(extractor, "n_samples", None)
    for index, clip in enumerate(clips):
        if window and len(sounds[index]) > window:
            lasts = f"{clip.name} lasts {len(sounds[index]) / rate:.0f} s"
            report(Note(f"{lasts}. The model reads its first {window / rate:.0f} s."))
        inputs = extractor(
            batch_led_by(sounds, index, size),
            sampling_rate=rate,
            padding="max_length" if window else "longest",
            return_tensors="pt",
        )
        yield dict(inputs.to(model.device, model.dtype)), Prompt(audio=clip.label)
