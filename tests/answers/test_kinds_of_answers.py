"""An adapter that is always right scores 100%, however it lays out its answers."""

import csv
import json
import shutil

import pytest
from checkpoints import taught, with_template, write_rows
from support import QUICK, screen_of, slow
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, GenerationConfig

import adapterbench

BRIEF = QUICK | {"num_inference_runs": 1, "max_new_tokens": 2, "arms": ["adapter"]}
PIERS = {"a?": "up", "b?": "on", "c?": "no"}


def template(before_answer="", opening="", answer="{{ m.content }}"):
    """Returns a chat template. `opening` is what a prompt ends with."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<u>{{ m.content }}<a>"
        f"{{% else %}}{before_answer}{answer}<end>{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% endif %}}"
    )


def rows_of(answers):
    return [{"question": question, "answer": answer} for question, answer in answers.items()]


def scored(rows, adapter="adapter", **settings):
    data = {"name": write_rows("d.jsonl", rows), "num_samples": 1}
    return adapterbench.run(adapter, dataset=data, **BRIEF | {"answer_max_tokens": 60} | settings)


def own(result):
    return result.generation_info.quality["adapter"]


@pytest.fixture
def chatting(tiny_model):
    """Saves an adapter that says these outputs to these questions, on a base with a template."""

    def save(outputs, chat_template=None, opening="", name="adapter"):
        base = with_template(tiny_model, f"base-of-{name}", chat_template or template())
        texts = {f"<u>{asked}<a>{opening}": f"{said}<end>" for asked, said in outputs.items()}
        return taught(name, base, texts)

    return save


EMPTY = "<think></think>"
OFF = f"{{% if enable_thinking is false %}}{EMPTY}{{% endif %}}"
IN_CHANNELS = "{% if m.thinking %}<|mull|>{{ m.thinking }}<|done|>{% endif %}<|say|>"
# Each has a template, what its prompt ends with, and the layout of an output.
THINKERS = {
    "the template writes an empty thought": (template(EMPTY), "", "<think>hm</think>{}"),
    "the template drops thoughts": (template(), "", "<think>hm</think>\n\n{}"),
    "the prompt opens the thought": (template(opening="<think>"), "<think>", "hm</think>{}"),
    "a channel of its own": (template(IN_CHANNELS), "", "<|mull|>hm<|done|><|say|>{}"),
}


@pytest.mark.parametrize("kind", [*map(slow, list(THINKERS)[:2]), *list(THINKERS)[2:]])
def test_an_answer_after_a_thought(chatting, kind):
    chat_template, opening, layout = THINKERS[kind]
    chatting({asked: layout.format(pier) for asked, pier in PIERS.items()}, chat_template, opening)
    found = own(scored(rows_of(PIERS), chat_template=True))
    assert (found.exact_match, found.answer_loss) == (1, None)


def test_thinking_can_be_turned_off(chatting):
    chatting(PIERS, template(EMPTY, opening=OFF), opening=EMPTY)
    options = {"enable_thinking": False, "enable_thinkin": False}
    result = scored(rows_of(PIERS), chat_template=True, chat_template_kwargs=options)
    assert own(result).exact_match == 1
    assert result.generation_info.by_category["short"].samples[0].prompt.endswith(EMPTY)
    [unread] = [text for text in result.run_info.warnings if "chat_template_kwargs" in text]
    assert "enable_thinkin" in unread and "enable_thinking" not in unread


def test_a_thought_may_run_past_the_usual_limit(chatting, monkeypatch):
    monkeypatch.setattr("adapterbench.answers.questions.LEAST_LIMIT", 8)
    chatting({asked: f"<think>so it is</think>{pier}" for asked, pier in PIERS.items()})
    assert own(scored(rows_of(PIERS), chat_template=True, answer_max_tokens=None)).exact_match == 1
    short = scored(rows_of(PIERS), chat_template=True, answer_max_tokens=12)
    assert (own(short).exact_match, short.generation_info.matches.cut_off["adapter"]) == (0, 3)
    assert "3 of adapter ran into the token limit" in " ".join(short.run_info.warnings)


def test_compare_chooses_the_right_sums_and_not_the_closer_wording(chatting, tiny_model):
    worked = {f"{n}+2": f"It is {n + 2}.\n#### {n + 2}" for n in range(8)}
    base = with_template(tiny_model, "base", template())
    for name, layout, error in [
        ("right", "Add.\n#### {}", 0),
        ("wrong", "It is {0}.\n#### {0}", 1),
    ]:
        outputs = {f"<u>{n}+2<a>": layout.format(n + 2 + error) + "<end>" for n in range(8)}
        taught(name, base, outputs)
    data = write_rows("d.jsonl", rows_of(worked))
    result = adapterbench.compare(
        ["wrong", "right"], answers_only=True, dataset=data, chat_template=True, device="cpu"
    )
    found = result.comparison
    assert (found.choice, [each.exact_match for each in found.candidates]) == ("right", [0, 1])
    assert result.generation_info.matches.rule == "number"


def test_text_that_was_formatted_by_hand(tiny_model):
    """Its rows hold the start token that the tokenizer also adds, and the end token."""
    base = shutil.copytree(tiny_model, "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    adding = TemplateProcessing("<end> $A", special_tokens=[("<end>", 0)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.save_pretrained(base)
    outputs = {f"<end>{asked}": f"{pier}<end>" for asked, pier in PIERS.items()}
    taught("adapter", base, outputs)
    result = scored([{"prompt": asked, "completion": said} for asked, said in outputs.items()])
    assert own(result).exact_match == 1
    assert result.generation_info.by_category["short"].samples[0].prompt_tokens == 3


def test_the_checkpoints_generation_config_holds_but_for_sampling(chatting, tiny_model):
    chatting({asked: f"{pier};x" for asked, pier in PIERS.items()})
    assert own(scored(rows_of(PIERS), chat_template=True)).exact_match == 0
    [stop] = AutoTokenizer.from_pretrained(tiny_model)(";").input_ids
    config = GenerationConfig(eos_token_id=[0, stop], do_sample=True, temperature=50.0)
    config.save_pretrained("adapter")
    found = own(scored(rows_of(PIERS), chat_template=True))
    assert (found.exact_match, found.answer_tokens) == (1, 3)


ORDERS = {asked: {"n": n, "to": pier} for n, (asked, pier) in enumerate(PIERS.items())}


def test_json_is_marked_by_value_and_its_spelling_costs_no_loss(chatting):
    given = {asked: {"to": order["to"], "n": order["n"]} for asked, order in ORDERS.items()}
    given["c?"]["n"] = 9
    chatting({asked: json.dumps(order, indent=1) for asked, order in given.items()})
    result = scored(rows_of(ORDERS), chat_template=True)
    matches = result.generation_info.matches
    assert (matches.rule, matches.correct["adapter"]) == ("json", [1, 1, 0])
    assert matches.fields["adapter"] == {"n": 0.666667, "to": 1}
    assert (own(result).valid_json, own(result).answer_loss) == (1, None)
    screen = screen_of(result)
    assert "the JSON or the call must have the expected value" in screen
    assert "Its answers take 25.0 tokens, and the base's 60.0 or more" in screen


def test_a_call_of_a_tool(chatting):
    calls = (
        "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    )
    said = '<call>{{"arguments":{{"to":"{}"}},"name":"go"}}</call>'
    outputs = {"a?": said.format("up"), "b?": said.format("on"), "c?": said.format("up")}
    chatting(outputs, template(answer="{{ m.content }}" + calls))
    rows = []
    for asked, pier in PIERS.items():
        call = {"type": "function", "function": {"name": "go", "arguments": {"to": pier}}}
        reply = {"role": "assistant", "tool_calls": [call]}
        rows.append({"messages": [{"role": "user", "content": asked}, reply]})
    matches = scored(rows).generation_info.matches
    assert matches.correct["adapter"] == [1, 1, 0]
    assert matches.fields["adapter"] == {"name": 1, "arguments.to": 0.666667}


MIXED = {"a?": ["über", "up"], "b?": {"n": 2.5, "ok": True}, "c?": "x\n#### 7", "d?": "no"}


@pytest.fixture(scope="session")
def mixed_adapter(shared, tiny_model):
    outputs = {"a?": "up", "b?": '{"ok":true,"n":2.5}', "c?": "y\n#### 7", "d?": "yes"}
    texts = {asked: f" {said}<end>" for asked, said in outputs.items()}
    return shared("mixed", lambda folder: taught(folder, tiny_model, texts))


@pytest.mark.parametrize(
    ("name", "encoding", "delimiter"),
    [
        ("d.jsonl", "utf-8", None),
        slow("d.jsonl", "utf-8-sig", None),
        ("d.csv", "utf-8-sig", ";"),
        slow("d.csv", "utf-8", ","),
        slow("d.tsv", "utf-16", "\t"),
    ],
)
def test_a_file_as_windows_or_a_spreadsheet_saves_it(
    mixed_adapter, suite, name, encoding, delimiter
):
    with (suite / name).open("w", encoding=encoding, newline="\r\n") as file:
        if delimiter:
            table = csv.writer(file, delimiter=delimiter, lineterminator="\n")
            table.writerow(["question", "answer"])
            for asked, answer in MIXED.items():
                table.writerow([asked, answer if isinstance(answer, str) else json.dumps(answer)])
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows_of(MIXED))
    result = adapterbench.run(mixed_adapter, dataset=name, answer_max_tokens=30, **BRIEF)
    assert result.generation_info.matches.correct["adapter"] == [1, 1, 1, 0]
