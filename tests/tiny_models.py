"""A tiny real model for each task but text generation."""

import json
import shutil

import torch
import transformers as hf
from support import ROOT

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOWER = SHAPE | {"image_size": 32, "patch_size": 8}
PIPELINE = ROOT / "experiments/lora/small-diffusion-r8/pipeline"
DIFFUSION = {"random_weights": True, "image_size": 32, "num_inference_steps": 3}
TASKS = {
    "t5": ("seq2seq", ["q", "v"], {}),
    "vlm": ("image-text-to-text", ["q_proj"], {}),
    "whisper": ("speech-to-text", ["q_proj"], {"prompts_file": None}),
    "bert": ("forward", ["query"], {}),
    "classifier": ("forward", ["value"], {}),
    "vit": ("forward", ["v_proj"], {"prompts_file": None}),
    "pipeline": ("text-to-image", ["to_q", "to_v"], DIFFUSION | {"max_new_tokens": 16}),
}
"""By model: its task, the layers to adapt, and its settings."""


def save_all(top, llama):
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(llama)
    words = {"vocab_size": len(tokenizer)}
    t5 = hf.T5Config(**words, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    t5.decoder_start_token_id = 0
    bert = hf.BertConfig(**words, **SHAPE, max_position_embeddings=48, num_labels=3)
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    whisper = hf.WhisperConfig(
        **words,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sides.items()},
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0),
        d_model=16,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    )
    for name, model in {
        "whisper": hf.WhisperForConditionalGeneration(whisper),
        "t5": hf.T5ForConditionalGeneration(t5),
        "bert": hf.BertForMaskedLM(bert),
        "classifier": hf.BertForSequenceClassification(bert),
    }.items():
        model.save_pretrained(top / name)
        tokenizer.save_pretrained(top / name)
    hf.ViTForImageClassification(hf.ViTConfig(**TOWER, num_labels=5)).save_pretrained(top / "vit")
    hf.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(top / "vit")

    tokenizer.pad_token = "<end>"
    edge = {"longest_edge": 32}
    pixels = hf.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size=edge)
    processor = hf.Idefics3Processor(pixels, tokenizer, image_seq_len=4)
    processor.chat_template = (
        "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
        "{% endfor %}:"
    )
    processor.save_pretrained(top / "vlm")
    text = hf.LlamaConfig(vocab_size=len(tokenizer), **SHAPE)
    config = hf.Idefics3Config(
        vision_config=TOWER,
        text_config=text,
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=0,
    )
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(top / "vlm")
    file = shutil.copytree(PIPELINE, top / "pipeline") / "unet/config.json"
    unet = {
        k: v[1:] if k.startswith("down") else v for k, v in json.loads(file.read_text()).items()
    }
    unet |= {"block_out_channels": [32, 32], "up_block_types": unet["up_block_types"][:2]}
    file.write_text(json.dumps(unet))
    return top
