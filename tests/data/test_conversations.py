"""Each layout gives the conversation that its trainer saw."""

import json
import shutil

import pytest
from checkpoints import plain_loss
from support import prompts_and_answers, run_here
from transformers import AutoTokenizer

from adapterbench.experiment.loading import load_one


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(role, value):
    return {"from": role, "value": value}


RULES, ASK, SAY = turn("system", "Be brief."), turn("user", "Tide?"), turn("assistant", "High.")
WORSE = turn("assistant", "No idea.")
TOOL = {"name": "tide", "parameters": {}}
OFFERED = {"tools": [{"type": "function", "function": TOOL}]}
CALL = {"name": "tide", "arguments": {"at": 3}}
CALLS = turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
AS_OPENAI = [{"type": "function", "function": CALL | {"arguments": '{"at": 3}'}}]
SHARE_GPT = [shared("human", "Tide?"), shared("gpt", "High.")]
LAYOUTS = {
    "a system column": ({"conversations": SHARE_GPT, "system": "Be brief."}, [RULES, ASK], "High."),
    "its own system turn": (
        {"messages": [RULES, ASK, SAY], "system": "Other"},
        [RULES, ASK],
        "High.",
    ),
    "parts": (
        {"messages": [turn("user", [{"type": "text", "text": "Tide?"}]), SAY]},
        [ASK],
        "High.",
    ),
    "OpenAI's calls": (
        {"messages": [ASK, turn("assistant", None, tool_calls=AS_OPENAI)], **OFFERED},
        [ASK | OFFERED],
        CALLS,
    ),
    "LLaMA-Factory's calls": (
        {
            "conversations": [
                SHARE_GPT[0],
                shared("function_call", json.dumps(CALL)),
                shared("observation", "3"),
                SHARE_GPT[1],
            ],
            "tools": json.dumps([TOOL]),
        },
        [ASK | OFFERED, CALLS, turn("tool", "3")],
        "High.",
    ),
    "a history": (
        {
            "instruction": "Tide?",
            "output": "High.",
            "system": "Be brief.",
            "history": [["Tide?", "No idea."]],
        },
        [RULES, ASK, WORSE, ASK],
        "High.",
    ),
    "an implicit prompt": ({"chosen": [ASK, SAY], "rejected": [ASK, WORSE]}, [ASK], "High."),
    "an explicit prompt": ({"prompt": [ASK], "chosen": [SAY], "rejected": [WORSE]}, [ASK], "High."),
    "a repeated prompt": ({"prompt": "Tide?", "chosen": [ASK, SAY]}, [ASK], "High."),
    "one chosen turn": ({"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1]}, [ASK], "High."),
}


@pytest.fixture
def with_text(experiment):
    def write(content, name="d.jsonl", **settings):
        folder = experiment(prompts_file=None, dataset=name, **settings)
        (folder / name).write_text(content)
        return folder

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(with_text, layout):
    row, prompt, answer = LAYOUTS[layout]
    found = load_one(with_text(json.dumps(row), chat_template="instruction" in row))
    assert (found.prompts, prompts_and_answers(found)) == ({"all": [prompt]}, [(prompt, answer)])
    assert ['not used: "rejected"' in text for text in found.warnings] == [True] * (
        "rejected" in row
    )


def test_without_a_template_the_system_prompt_is_a_paragraph(with_text):
    row = {"system": "Be brief.", "prompt": "Tide?", "completion": " High."}
    assert prompts_and_answers(load_one(with_text(json.dumps(row)))) == [
        ("Be brief.\n\nTide?", " High.")
    ]


def test_tools_and_calls_reach_the_template_and_the_loss(with_text, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{{ tools[0].function.name }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    tokenizer.save_pretrained(model)
    info = run_here(
        with_text(json.dumps(LAYOUTS["OpenAI's calls"][0]), model=model)
    ).generation_info
    prompt = "tide[user]Tide?[assistant]"
    assert info.by_category["short"].samples[0].prompt == prompt
    expected = plain_loss(model, None, [(prompt, prompt + 'tide{"at": 3}')])
    assert info.quality["base"].answer_loss == pytest.approx(expected, abs=1e-4)


def test_a_base_without_a_template_trains_on_chat_data(with_text):
    row = LAYOUTS["an implicit prompt"][0]
    folder = with_text(json.dumps(row), sequence_length=16, num_inference_runs=1)
    assert run_here(folder, "training").training.arms["adapter"].step_time > 0


def test_a_table_with_a_space_after_each_comma(with_text):
    spaced = 'id, prompt, completion\n1, Tide?, High.\n2, Wind?,  Low.\n3, "A, b", " c"\n'
    expected = [("Tide?", "High."), ("Wind?", " Low."), ("A, b", " c")]
    assert prompts_and_answers(load_one(with_text(spaced, "d.csv"))) == expected


def test_a_first_row_without_a_prompt_is_named(with_text):
    found = load_one(with_text('{"completion": "a"}\n{"prompt": "b", "completion": "c"}'))
    assert prompts_and_answers(found) == [("b", "c")]
    assert '1 of its rows lack "prompt" and are left out. The first is line 1.' in found.warnings[0]


def test_the_timed_conversation_keeps_the_spaces_that_its_trainer_saw(with_text):
    turns = [{"role": "system", "content": "Be brief. "}, {"role": "user", "content": "Tide?\n"}]
    assert load_one(with_text(json.dumps({"messages": turns}))).prompts == {"all": [turns]}
