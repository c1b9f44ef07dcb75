"""A vision-language model put together from a vision encoder's and a language model's configs."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    Idefics3Config,
    Idefics3VisionConfig,
)

from adapterbench.engines.transformers.tasks.media import Picture
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.errors import show

# The fields that the vision tower takes from the chosen encoder's config.
_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")


def composed_config(checkpoint: Checkpoint) -> Any:
    """Returns a config of SmolVLM's architecture, with a tower shaped like the chosen encoder."""
    experiment = checkpoint.experiment
    compose = experiment.settings.compose
    assert compose
    given = json.loads(experiment.attachments["compose"][0].data)
    given = given.get("vision_config") or given
    try:
        # A saved config leaves out what is the default for its kind.
        given = AutoConfig.for_model(**given).to_dict()
    except (TypeError, ValueError):
        if "patch_size" in given:
            given = Idefics3VisionConfig().to_dict() | given
    tower = {key: given.get(key) for key in _SHAPE}
    tower["image_size"] = experiment.settings.image_size or tower["image_size"]
    lacking = [key for key, value in tower.items() if type(value) is not int or value < 1]
    if lacking:
        raise experiment.error(
            "compose.vision_encoder",
            f"{show(compose.vision_encoder)} has no {lacking[0]}. Choose a vision transformer.",
        )
    width = int(given["hidden_size"] * given.get("mlp_ratio", 4))
    tower["intermediate_size"] = given.get("intermediate_size") or width
    grid = tower["image_size"] // tower["patch_size"]
    factor = compose.pixel_shuffle_factor
    if not grid or grid % factor or tower["image_size"] % tower["patch_size"]:
        fitting = [n for n in range(1, grid + 1) if grid % n == 0]
        raise experiment.error(
            "compose.pixel_shuffle_factor",
            f"{factor} does not divide the encoder's {tower['image_size'] / tower['patch_size']:g} "
            f"patches a side. Use one of {show(fitting)}, or set image_size to a multiple of "
            f"{factor * tower['patch_size']}.",
        )
    text = checkpoint.load(AutoConfig).get_text_config()
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or text.is_encoder_decoder:
        raise checkpoint.error("is no causal language model. Choose one.")
    # The added token stands for the image.
    text.vocab_size += 1
    return Idefics3Config(
        vision_config=tower,
        text_config=text,
        scale_factor=factor,
        image_token_id=text.vocab_size - 1,
        # The class would look for the embeddings under Llama's name, so `tie_head` does this.
        tie_word_embeddings=False,
    )


def tie_head(model: Any) -> None:
    """Ties the output embeddings to the input embeddings, if the language model does so."""
    if model.config.text_config.tie_word_embeddings:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight


def composed_inputs(
    config: Any, prompter: Prompter, texts: Sequence[str], pictures: Sequence[Picture]
) -> dict[str, Any]:
    """Returns the inputs of a batch. Each image is one tile, whose tokens come before the text."""
    side = config.vision_config.image_size
    tokens = (side // config.vision_config.patch_size // config.scale_factor) ** 2
    rows = [[config.image_token_id] * tokens + prompter.encode(text) for text in texts]
    pixels = np.stack([np.asarray(picture.image.resize((side, side))) for picture in pictures])
    # The model takes (batch, tile, channel, height, width), with values from -1 to 1.
    values = torch.from_numpy(pixels).permute(0, 3, 1, 2)[:, None] / 127.5 - 1
    return prompter.padded(rows, "left", "cpu") | {"pixel_values": values.contiguous()}
