"""Adapters as a trainer leaves them, and their loss by a plain script."""

import json
import shutil
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import small_labeller

ROWS = [{"prompt": f"Say {n}:", "completion": " yes" + "!" * (n % 3)} for n in range(30)]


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


def with_template(base, folder, template):
    """Returns a copy of a model whose tokenizer has this chat template."""
    shutil.copytree(base, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return Path(folder).absolute()


def taught(folder, base, outputs):
    """Saves a LoRA that has learnt by heart the output for each prompt. Both are exact texts."""
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    tokenizer = AutoTokenizer.from_pretrained(base)
    rows, targets = [], []
    for prompt, output in outputs.items():
        asked, said = tokenizer([prompt, output], add_special_tokens=False).input_ids
        rows.append(torch.tensor(asked + said))
        targets.append(torch.tensor([-100] * len(asked) + said))
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    labels = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)[:, 1:]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.004)
    for _ in range(600):
        # The tiny model's head is frozen at small values, and so its logits are scaled up.
        logits = 20 * model(input_ids=ids).logits[:, :-1].transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        if losses.max() < 0.3:
            model.save_pretrained(folder)
            return Path(folder)
        losses.square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the adapter did not learn its rows")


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
    return small_labeller.write_rows(path, rows)
