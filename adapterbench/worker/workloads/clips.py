"""The audio of an experiment: the user's clips, or else the one that is shipped."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adapterbench.experiment import Experiment
from adapterbench.experiment.attachments import decode_audio, read_audio
from adapterbench.schema.generation import Prompt
from adapterbench.schema.messages import Note, Report
from adapterbench.worker.workloads.prompting import batch_led_by

DEFAULT_CLIP = Path(__file__).with_name("default_clip.flac")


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
