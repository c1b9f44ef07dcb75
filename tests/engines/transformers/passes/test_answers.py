import shutil

import numpy as np
import pytest
from checkpoints import ROWS, pairs_of, plain_loss, save_adapter, write_rows
from peft import LoraConfig
from support import prompts_and_answers, run_here, screen_of
from transformers import AutoTokenizer

from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import parse_assignments
from adapterbench.stats.answers import loss_change
from benchmarks.small_model import LORA

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture
def with_rows(experiment):
    def write(rows=ROWS, adapter=LORA, dataset=None, **settings):
        options = {"num_inference_runs": 1, "max_new_tokens": 1, "prompts_file": None} | settings
        folder = experiment(
            adapter, dataset={"name": "d.jsonl", "num_samples": 2, **(dataset or {})}, **options
        )
        write_rows(folder / "d.jsonl", rows)
        return folder

    return write


def test_an_ordinary_run_scores_its_own_larger_sample(with_rows, tiny_model):
    folder = save_adapter(with_rows(), tiny_model, LoraConfig(), steps=30)
    result = run_here(folder)
    base, adapter, merged = result.generation_info.quality.values()
    assert base.answer_loss == pytest.approx(plain_loss(tiny_model, None, pairs_of(ROWS)), abs=1e-4)
    expected = plain_loss(tiny_model, folder, pairs_of(ROWS))
    assert (adapter.answer_loss, merged.answer_loss) == pytest.approx((expected,) * 2, abs=1e-4)
    assert adapter.loss_change_ci[0] < adapter.loss_change < adapter.loss_change_ci[1] < 0
    assert f"Its loss on 30 answers is {expected:.3f}" in screen_of(result)
    assert len(run_here(with_rows(answer_samples=7)).generation_info.answers.tokens) == 7
    assert run_here(with_rows(quality=False)).generation_info.answers is None


USER, ASSISTANT = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": " So "}


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"messages": [USER, ASSISTANT]}, False),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": " So "}]},
            False,
        ),
        ({"prompt": [USER], "completion": [ASSISTANT]}, False),
        ({"question": "Hi", "Answer": " So "}, True),
    ],
)
def test_in_a_chat_only_the_last_answer_counts(with_rows, tiny_model, tmp_path, row, chat):
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    info = run_here(with_rows([row], model=model, chat_template=chat)).generation_info
    expected = plain_loss(model, None, [("[user]Hi;[assistant]", "[user]Hi;[assistant] So ;")])
    assert info.quality["base"].answer_loss == pytest.approx(expected, abs=1e-4)
    assert (info.answers.tokens, info.quality["adapter"].loss_change_ci) == ([5], None)


@pytest.mark.parametrize(("end", "scored"), [(";\n", ";"), (" ;\n!", " ;"), ("\n", "\n")])
def test_what_follows_the_end_of_turn_is_not_scored(with_rows, tiny_model, tmp_path, end, scored):
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE.replace(";", "{{ " + repr(end) + " }}")
    tokenizer.save_pretrained(model)
    info = run_here(with_rows([{"messages": [USER, ASSISTANT]}], model=model)).generation_info
    prompt = f"[user]Hi{end}[assistant]"
    expected = plain_loss(model, None, [(prompt, f"{prompt} So {scored}")])
    assert info.quality["base"].answer_loss == pytest.approx(expected, abs=1e-4)


def test_what_cannot_be_scored_is_counted(with_rows):
    odd = [
        {"prompt": "a"},
        {"prompt": "b", "completion": None},
        {"prompt": "c", "completion": "x" * 300},
    ]
    result = run_here(with_rows([*ROWS[:3], *odd]))
    assert len(result.generation_info.answers.tokens) == 3
    warnings = " ".join(result.run_info.warnings)
    assert "2 of 6 rows have no answer" in warnings and "leave out 1 of 4 rows" in warnings
    assert (
        "cannot be scored for random weights"
        in run_here(with_rows(random_weights=True)).run_info.warnings[0]
    )
    broken = run_here(with_rows(adapter=LORA | {"init_lora_weights": False, "lora_alpha": 1e40}))
    assert list(broken.generation_info.answers.losses) == ["base"]


def test_the_answer_column_can_be_named(with_rows):
    rows = [{"prompt": "a ", "completion": "b", "gold": 7}]
    assert prompts_and_answers(load_one(with_rows(rows, dataset={"answer_column": "gold"}))) == [
        ("a ", "7")
    ]
    with pytest.raises(InputError, match=r'answer_column: there is no column "glod".*"gold"'):
        load_one(with_rows(rows, dataset={"answer_column": "glod"}))
    assert load_one(with_rows(rows, dataset={"template": "{prompt} {completion}"})).examples == []


def test_a_table_keeps_the_space_that_starts_an_answer(experiment, suite):
    (suite / "d.csv").write_text('prompt,completion\n"two\nlines", a\nq, "b, c"\nr," d"\n')
    examples = prompts_and_answers(load_one(experiment(), parse_assignments(["dataset=d.csv"])))
    assert examples == [("two\nlines", " a"), ("q", "b, c"), ("r", " d")]


def test_the_interval_holds_over_samples_of_examples():
    rng, held = np.random.default_rng(0), 0
    for _ in range(300):
        tokens = rng.integers(1, 40, 60)
        reference = tokens * rng.uniform(1, 4, 60)
        low, high = loss_change(reference + tokens * rng.normal(-0.1, 0.3, 60), reference, tokens)[
            1
        ]
        held += low < -0.1 < high
        assert high - low < 0.3
    assert held >= 0.92 * 300
