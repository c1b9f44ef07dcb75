import json
import shutil
import socket
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, run_here
from transformers import AutoTokenizer

from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments

TEXTS = ["Why, then?", "NA", 'Café; a "word"', "2024-01-01", "007"]
ROWS = [{"id": n, "prompt": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,prompt\n0,"Why, then?"\n1,NA\n2,"Café; a ""word"""\n3,2024-01-01\n4,007\n'
SEMICOLONS = 'id;prompt\n0;Why, then?\n1;NA\n2;"Café; a ""word"""\n3;2024-01-01\n4;007\n'


@pytest.fixture
def with_data(experiment):
    def write(name, content, settings=None, **dataset):
        folder = experiment(prompts_file=None, dataset={"name": name, **dataset}, **settings or {})
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder

    return write


def prompts_of(folder, *assignments):
    return load_one(folder, parse_assignments(assignments)).prompts


AS_SAVED = {
    "plain.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "plain.csv": CSV,
    "mac.CSV": CSV.replace("\n", "\r"),
    "excel.csv": ("sep=;\n" + SEMICOLONS + ";\n;\n").encode("utf-8-sig"),
    "titled.csv": "My prompts,\n\n" + CSV.replace("id,prompt", "Id, Prompt "),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").replace("é\t", "é;").encode("utf-16"),
    "one-column.csv": 'prompt\nWhy, then?\nNA\n\n"Café; a ""word"""\n2024-01-01\n007',
    "lines.txt": "\r\n\r\n".join(TEXTS).encode("utf-16"),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it(with_data, name):
    assert prompts_of(with_data(name, AS_SAVED[name])) == {"all": TEXTS}


def test_parquet_is_read_without_a_connection(with_data, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: attempts.append(args) or [])
    folder = with_data("data[1].parquet", b"")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "data[1].parquet")
    assert prompts_of(folder) == {"all": TEXTS}
    assert attempts == []


def test_a_bad_column_is_found_without_torch(with_data):
    folder = with_data("data.parquet", b"", column="promt")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "data.parquet")
    command = [sys.executable, "-X", "importtime", ROOT / "run.py", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, 'Did you mean "prompt"' in done.stderr) == (2, True)
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_a_repository_with_configs_and_splits(experiment, suite):
    """The layout of a data set on the hub, through the same call."""
    (suite / "set").mkdir()
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    card = json.dumps({"configs": [{"config_name": "v2", "data_files": files}]})
    (suite / "set" / "README.md").write_text(f"---\n{card}\n---\n")
    for split in ("train", "test"):
        (suite / "set" / f"{split}.jsonl").write_text(json.dumps({"question": split}))
    folder, chosen = experiment(), ("dataset=set", "dataset.config=v2")
    assert prompts_of(folder, *chosen) == {"all": ["train"]}
    assert prompts_of(folder, *chosen, "dataset.split=test") == {"all": ["test"]}
    with pytest.raises(InputError, match=r'no split "tset"\. Did you mean "test"'):
        prompts_of(folder, *chosen, "dataset.split=tset")
    with pytest.raises(InputError, match=r"v3.* not found.*v2"):
        prompts_of(folder, "dataset=set", "dataset.config=v3")
    with pytest.raises(InputError, match="is a folder"):
        load_one(experiment(prompts_file=None, dataset="set"))


def test_sampling_follows_the_seed_and_holds_only_the_sample(with_data):
    rows = [{"text": f"{n} " + "x" * 1000} for n in range(10_000)]
    folder = with_data("big.jsonl", rows, num_samples=40)
    tracemalloc.start()
    sample = prompts_of(folder)["all"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    numbers = [int(text.split()[0]) for text in sample]
    assert peak < 1_000_000
    assert (len(set(numbers)), {n // 2500 for n in numbers}) == (40, {0, 1, 2, 3})
    assert sample == prompts_of(folder)["all"] != prompts_of(folder, "seed=1")["all"]
    assert prompts_of(folder, "dataset.max_rows=3")["all"] == [row["text"] for row in rows[:3]]


def test_instructions_with_an_optional_input(with_data):
    rows = [{"instruction": "Add.", "input": "1 {2}"}, {"instruction": "Greet.", "input": ""}]
    folder = with_data(
        "alpaca.jsonl", [*rows, {"instruction": "Go."}, {"instruction": " ", "input": "x"}]
    )
    assert prompts_of(folder)["all"] == [
        "### Instruction:\nAdd.\n\n### Input:\n1 {2}\n\n### Response:\n",
        "### Instruction:\nGreet.\n\n### Response:\n",
        "### Instruction:\nGo.\n\n### Response:\n",
    ]
    own = json.dumps("{{Q}} {instruction}\n\nWith {input}")
    first, second, *_ = prompts_of(folder, f"dataset.template={own}")["all"]
    assert (first, second) == ("{Q} Add.\n\nWith 1 {2}", "{Q} Greet.")


def test_categories_by_length_or_by_column(with_data):
    rows = [{"text": "x" * n, "kind": kind} for n, kind in [(70, "a"), (4, 2), (5, None), (4, "a")]]

    def lengths(**dataset):
        categories = run_here(with_data("d.jsonl", rows, **dataset)).generation_info.by_category
        return {name: [s.prompt_tokens for s in c.samples] for name, c in categories.items()}

    assert lengths() == {"short": [4, 5, 4], "medium": [70]}
    assert lengths(length_limits=[4, 8]) == {"short": [4, 4], "medium": [5], "long": [70]}
    assert lengths(category_column="kind") == {"a": [70, 4], "2": [4], "none": [5]}


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"prompt": "Hi"}, True),
        ({"instruction": "Hi", "input": ""}, True),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant"}]}, False),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt"}]}, False),
    ],
)
def test_a_chat_template(with_data, tiny_model, tmp_path, row, chat):
    with pytest.raises(InputError, match="has no chat template"):
        run_here(with_data("d.jsonl", [row], {"chat_template": chat}))
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}[bot]{% endif %}"
    )
    tokenizer.save_pretrained(model)
    result = run_here(with_data("d.jsonl", [row], {"chat_template": chat, "model": model}))
    [sample] = result.generation_info.by_category["short"].samples
    assert (sample.prompt, sample.prompt_tokens) == ("[user]Hi[bot]", 13)


BAD = [
    ("a.csv", CSV.encode("cp1252"), {}, r"a\.csv: line 4: not UTF-8"),
    ("a.csv", "id,prompt\n0,Why, then?\n", {}, "line 2: 3 cells, where the header has 2"),
    ("a.csv", 'id,prompt\n0,ok\n1,"open\n2,more\n', {}, "line 3: unexpected end"),
    ("a.csv", "id,body\n0,Hi\n", {}, 'set dataset.column .* "id", "body"'),
    ("a.csv", "prompt,prompt\na,b\n", {}, 'two columns are named "prompt"'),
    ("a.csv", "prompt\n", {}, "no row holds a prompt"),
    ("a.csv", "```csv\nprompt\nHi\n```\n", {}, "line 4: remove Markdown's fence"),
    ("a.jsonl", "", {}, "no row holds a prompt"),
    ("a.jsonl", JSONL + '{"prompt": "cut', {}, "line 6: .* not valid JSON"),
    ("a.jsonl", '{"prompt": {"a": 1}}', {}, "line 1: prompt: .* not text"),
    ("a.jsonl", '{"prompt": [1]}', {}, "line 1: 1 is no message"),
    ("a.jsonl", "3", {}, "line 1: 3 is not a row"),
    ("a.jsonl", JSONL, {"template": "{prompt.__class__}"}, "dataset.template: there is no column"),
    ("a.jsonl", JSONL, {"template": "plain"}, "names no column"),
    ("a.jsonl", JSONL, {"category_column": "kind"}, "category_column: there is no column"),
    ("a.jsonl", JSONL, {"column": "a", "template": "{b}"}, "column and template"),
    ("a.jsonl", JSONL, {"colum": "a"}, 'dataset.colum: unknown key. Did you mean "column"'),
    ("a.jsonl", JSONL, {"chat_template": True}, "belongs at the top level"),
    ("a.jsonl", JSONL, {"length_limits": [9, 3]}, "length_limits"),
    ("a.txt", "x" * (2**22 + 1), {}, "line 1: over the limit"),
    ("a.parquet", "not parquet", {}, "cannot be loaded"),
    ("a.xlsx", "PK", {}, r"is not a \.jsonl"),
    ("../../../../a.csv", CSV, {}, "outside the suite"),
]


@pytest.mark.parametrize(("name", "content", "dataset", "message"), BAD, ids=[c[3] for c in BAD])
def test_bad_data_names_the_cause(with_data, name, content, dataset, message):
    with pytest.raises(InputError, match=message):
        load_one(with_data(name, content, **dataset))


def test_the_later_source_of_prompts_wins(experiment, suite):
    (suite / "mine.txt").write_text("Mine")
    assert prompts_of(experiment(), "dataset=mine.txt") == {"all": ["Mine"]}
    with pytest.raises(InputError, match="prompts_file, dataset: both are set"):
        load_one(experiment(dataset="mine.txt"))
    with pytest.raises(InputError, match=r"dataset\.name: missing"):
        prompts_of(experiment(), "dataset.column=a")


def test_a_list_with_nan_loads_like_the_same_rows_in_lines(with_data):
    rows = [{"prompt": f"Row {n}", "score": float("nan")} for n in range(20_000)]
    in_lines = prompts_of(with_data("d.jsonl", rows))
    assert prompts_of(with_data("d.json", json.dumps(rows, indent=1))) == in_lines


@pytest.mark.parametrize(("rows", "lines"), [(200, 0), (20_001, 1)])
def test_a_long_data_set_says_that_it_is_being_read(with_data, capsys, rows, lines):
    prompts_of(with_data("rows.txt", "Hi\n" * rows))
    assert capsys.readouterr().err.count("Reading the data set") == lines
