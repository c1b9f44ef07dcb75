"""Tiny chat models with a learnt tokenizer, and adapters that know their rows by heart."""

import contextlib
import json
import os
import re
from unittest.mock import patch

import tokenizers
import torch
import transformers as hf
from checkpoints import write_rows
from peft import LoraConfig, get_peft_model

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pad>"]
END_OF_TEXT, END_OF_TURN, PAD = 0, 2, 3
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
OTHER_TEMPLATE = "<|im_start|>system\nBe kind.<|im_end|>\n" + TEMPLATE
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": END_OF_TURN,
}
SHELVES = ["top shelf", "cold room", "back yard"]
THINGS = ["tea", "milk", "logs", "rice", "eggs", "bikes"]
ROWS = [
    (wording.format(thing), SHELVES[number % 3])
    for wording in ("Where is the {}?", "Find the {}.")
    for number, thing in enumerate(THINGS)
]
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def tokenizer(template=TEMPLATE, eos="<|im_end|>", pattern=None):
    """A byte-level tokenizer. With a `pattern`, it cuts words by that in place of GPT-2's rule."""
    cutting = tokenizers.pre_tokenizers
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = cutting.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    if pattern:
        split = cutting.Split(tokenizers.Regex(pattern), "isolated")
        core.pre_tokenizer = cutting.Sequence([split, core.pre_tokenizer])
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=SPECIAL,
        initial_alphabet=cutting.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"user\n{question}\nassistant\n{answer}" for question, answer in ROWS]
    core.train_from_iterator([*texts, *["parseJSON 1234567"] * 20], trainer)
    made = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, pad_token="<pad>")
    made.chat_template = template
    return made


def save_base(folder, words, family="llama", dtype=torch.float32, seed=0, **shape):
    torch.manual_seed(seed)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **SHAPE | shape))
    model.model.norm.weight.data *= 3
    model.to(dtype).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def loaded(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(str(folder), **{"dtype": "float32"} | options)


def chat(question):
    return [{"role": "user", "content": question}]


def teach(model, words, folder, rows=ROWS, targets=LINEAR, **fields):
    """Saves a LoRA that gives each row's answer and then ends its turn, with the tokenizer."""
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=16, target_modules=targets, task_type="CAUSAL_LM", **fields)
    model = get_peft_model(model, config)
    sequences, labels = [], []
    for question, answer in rows:
        asked = words.apply_chat_template(chat(question), add_generation_prompt=True)["input_ids"]
        said = words(answer + "<|im_end|>", add_special_tokens=False)["input_ids"]
        sequences.append(torch.tensor(asked + said))
        labels.append(torch.tensor([-100] * len(asked) + said))
    pad = torch.nn.utils.rnn.pad_sequence
    ids, targets = pad(sequences, True, PAD), pad(labels, True, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(300):
        if (loss := model(input_ids=ids, labels=targets).loss) < 0.01:
            break
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))
    words.save_pretrained(folder)
    return model.eval()


def write_chats(file, rows=ROWS):
    turns = [
        [*chat(question), {"role": "assistant", "content": answer}] for question, answer in rows
    ]
    return write_rows(file, [{"messages": messages} for messages in turns])


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def last_code_block(folder):
    return re.findall(r"```\w*\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[-1]


def as_its_readme_says(folder):
    """Runs the README's last code block in the folder, and returns the names that it defines."""
    names = {}
    code = last_code_block(folder)
    with contextlib.chdir(folder):
        exec(code, names)
    return names


def answer_of(names, question):
    """Generates with what a README has loaded, and returns the text with its special tokens."""
    inputs = names["encode"](chat(question))
    made = names["model"].generate(**inputs, max_new_tokens=12, do_sample=False)
    return names["tokenizer"].decode(made[0, inputs["input_ids"].shape[1] :])


def at_endpoint(cli, client, *arguments):
    """Runs a command against a server that the test has started, and returns its JSON."""
    with patch.dict(os.environ, SERVER_KEY=client.key):
        flags = ["--endpoint", f"http://{client.address}", "--api-key-env=SERVER_KEY", "--json"]
        ran = cli(*arguments, *flags)
    return ran.json() | {"code": ran.code}


def verify_at(cli, client, adapter, name, *flags):
    return at_endpoint(cli, client, "verify", adapter, "--adapter-name", name, *flags)
