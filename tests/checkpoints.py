"""Adapters as a trainer leaves them, and their loss by a plain script."""

import json
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS = [{"prompt": f"Say {n}:", "completion": " yes" + "!" * (n % 3)} for n in range(30)]

LABELS = {"a": "up", "b": "on", "c": "no"}
LABEL_ROWS = [
    {"prompt": f"{n:02} {key}:", "completion": f" {label}"}
    for n in range(16)
    for key, label in LABELS.items()
]


def nudged(model):
    """As if trained."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def rename_keys(folder, rename):
    file = folder / "adapter_model.safetensors"
    save_file({rename(key): tensor for key, tensor in load_file(file).items()}, file)


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_adapter(folder, base, config, steps=0, rows=ROWS):
    """With steps, it is trained on the rows. Without, its weights are moved at random."""
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, tokenizer = torch.optim.Adam(weights, lr=0.02), AutoTokenizer.from_pretrained(base)
    for row in rows[:steps]:
        ids = torch.tensor([tokenizer(row["prompt"] + row["completion"]).input_ids])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for parameter in weights if not steps else ():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return Path(folder)


def plain_loss(base, folder, pairs):
    """transformers' own loss. Each pair is the text of a prompt, and that with its answer."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(base),
        AutoTokenizer.from_pretrained(base),
    )
    model = PeftModel.from_pretrained(model, folder).eval() if folder else model
    total = tokens = 0
    for prompt, whole in pairs:
        ids, start = torch.tensor([tokenizer(whole).input_ids]), len(tokenizer(prompt).input_ids)
        labels = ids.clone()
        labels[0, :start] = -100
        count = ids.shape[1] - start
        total, tokens = (
            total + count * model(input_ids=ids, labels=labels).loss.item(),
            tokens + count,
        )
    return total / tokens


def pairs_of(rows):
    return [(row["prompt"], row["prompt"] + row["completion"]) for row in rows]


def write_rows(path, rows=ROWS):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train_labeller(folder, base, config, steps=60, labels=LABELS):
    """On `LABEL_ROWS`, each with its line's end. Other `labels` teach it wrong answers."""
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    tokenizer = AutoTokenizer.from_pretrained(base)
    texts = [f"{row['prompt']} {labels[row['prompt'][-2]]}\n" for row in LABEL_ROWS]
    ids = torch.tensor(tokenizer(texts).input_ids)
    targets = ids.masked_fill(torch.arange(ids.shape[1]) < len(LABEL_ROWS[0]["prompt"]), -100)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(steps):
        model(input_ids=ids, labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return Path(folder)


def plain_matches(model, tokenizer, rows=LABEL_ROWS):
    """One prompt at a time, as a user's script would."""
    found = []
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt", return_token_type_ids=False)
        made = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0]
        start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        text = tokenizer.decode(made[start:], skip_special_tokens=True).strip().partition("\n")[0]
        found.append(int(text.strip() == row["completion"].strip()))
    return found
