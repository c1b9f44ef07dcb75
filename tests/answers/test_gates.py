"""No gate passes what it did not judge, whatever is damaged."""

import json
import random
import shutil

import pytest
from checkpoints import with_template, write_rows
from safetensors.torch import load_file, save_file
from support import QUICK, slow, without_ram

import adapterbench
from adapterbench.stats.ruling import YES, Ruling
from benchmarks.small_labeller import LABEL_ROWS

# This template gives the labellers the text that they were trained on.
TEMPLATE = (
    "{% for m in messages %}{% if REFUSES %}{{ raise_exception('No.') }}{% endif %}"
    "{{ m.content if m.role == 'user' else ' ' + m.content + '\\n' }}{% endfor %}"
)


def spoil_weights(folder):
    file = folder / "adapter_model.safetensors"
    save_file({key: float("nan") * tensor for key, tensor in load_file(file).items()}, file)


class Pair:
    """A reference and a candidate with their data. A method that takes `rng` damages one thing."""

    def __init__(self, suite, labellers, tiny_model, old, new):
        self.old = shutil.copytree(labellers / old, suite / "old")
        self.new = shutil.copytree(labellers / new, suite / "new")
        self.old_rows = [dict(row) for row in LABEL_ROWS]
        self.rows = [dict(row) for row in LABEL_ROWS]
        self.settings = QUICK | {"num_inference_runs": 2, "answer_max_tokens": 5}
        self._suite = suite
        self._model = tiny_model

    def one_row(self, rng):
        row = rng.choice(self.rows)
        row |= rng.choice(
            [
                {"completion": None},
                {"completion": " other"},
                {"completion": {"a": 1}},
                {"completion": " long" * 80},
                {"prompt": "long " * 80},
                {"prompt": ""},
            ]
        )

    def most_rows(self, rng):
        for row in rng.sample(self.rows, rng.choice([40, 47, 48])):
            row["completion"] = None

    def the_template(self, rng):
        refuses = rng.choice(["m.content == '03 a:'", "m.content == 'no'", "m.role != 'user'"])
        base = with_template(
            self._model, self._suite / "chat", TEMPLATE.replace("REFUSES", refuses)
        )
        self.settings |= {"model_id": str(base), "chat_template": True}
        for row in [*self.rows, *self.old_rows]:
            row["completion"] = row["completion"].strip()

    def the_weights(self, rng):
        self._break(self.new, rng)

    def the_reference(self, rng):
        self._break(self.old, rng)

    def _break(self, folder, rng):
        if rng.random() < 0.5:
            spoil_weights(folder)
        else:
            (folder / "adapter_model.safetensors").write_bytes(b"half a file")

    def compare(self, cli, *flags):
        settings = self.settings | {"dataset.name": write_rows("new.jsonl", self.rows)}
        options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
        return cli("compare", "old", "new", *options, "--set=dataset.num_samples=1", *flags)

    def exits(self, cli):
        """Returns the exit status of each gate. A run that fails leaves no result for `diff`."""
        codes = [
            self.compare(cli, "--threshold=1e9").code,
            self.compare(cli, "--answers-only", "--min-exact-match=0.9", "--threshold=1e9").code,
        ]
        for folder, rows in [(self.old, self.old_rows), (self.new, self.rows)]:
            data = {"name": write_rows("d.jsonl", rows), "num_samples": 1}
            try:
                result = adapterbench.run(folder, dataset=data, arms=["adapter"], **self.settings)
            except adapterbench.InputError:
                return codes
            without_ram(result).save(f"{folder.name}.json")
        for flag in ("--strict", "--min-exact-match=0.9"):
            codes.append(cli("diff", "old.json", "new.json", "--threshold=1e9", flag).code)
        return codes


@pytest.fixture
def pair(suite, labellers, tiny_model):
    return lambda old="good", new="worse": Pair(suite, labellers, tiny_model, old, new)


DAMAGES = ["one_row", "most_rows", "the_template", "the_weights", "the_reference"]


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 20))])
def test_a_worse_candidate_never_passes(pair, cli, seed):
    damaged = pair()
    getattr(damaged, DAMAGES[seed % len(DAMAGES)])(random.Random(seed))
    assert 0 not in damaged.exits(cli)


@pytest.mark.parametrize("old", [slow("good"), "worse"])
def test_the_same_weights_and_a_better_retrain_pass(pair, cli, old):
    assert pair(old, "good").exits(cli) == [0, 0, 0, 0]


def test_a_row_that_the_template_refuses_costs_only_itself(pair, cli, suite, tiny_model):
    damaged = pair()
    damaged.the_template(random.Random(1))
    # Each brings the base's tokenizer, as a trainer's checkpoints do.
    for file in (suite / "chat").glob("*"):
        if file.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(file, damaged.old)
            shutil.copy(file, damaged.new)
    found = damaged.compare(cli, "--answers-only", "--threshold=5", "--json").json()
    assert [each["exact_match"] for each in found["candidates"]] == [1, round(31 / 47, 6)]
    assert found["passed"] is False
    assert "leave out 1 of 48 rows. The first is line 10" in " ".join(found["warnings"])


def test_one_answer_in_48_rows_is_too_few_to_pass(pair, cli):
    same = pair("good", "good")
    for row in same.rows[1:]:
        row["completion"] = None
    ran = same.compare(cli, "--answers-only", "--threshold=5")
    assert (ran.code, "rests on too few rows" in ran.said) == (1, True)


def test_a_reference_that_does_not_work_lets_nothing_pass(pair, cli):
    same = pair("good", "good")
    spoil_weights(same.old)
    ran = same.compare(cli, "--threshold=1e9", "--markdown")
    # The workflow for pull requests looks for these words, and then runs the candidate alone.
    assert (ran.code, "there is no reference" in ran.said) == (1, True)


def test_diff_judges_the_rows_in_common(pair, cli):
    edited = pair()
    edited.rows[0]["completion"] = " other"
    edited.exits(cli)
    ran = cli("diff", "old.json", "new.json", "--threshold=1e9")
    assert (ran.code, "exact match fell by 34.0 points" in ran.said) == (1, True)


def test_ship_advises_nothing_for_an_adapter_that_is_not_finite(pair, cli, scoring):
    spoil_weights(pair().new)
    ran = cli("ship", "new", *scoring, "--json")
    assert (ran.code, ran.json()["choice"]) == (1, None)
    assert ran.json()["advice"].startswith("Ship nothing")


def test_a_failure_outweighs_a_doubt_and_a_doubt_is_no_yes():
    doubt = Ruling.could_not_tell("no rows")
    rulings = [YES & YES, YES & doubt, doubt & Ruling.no("worse")]
    assert [ruling.as_json for ruling in rulings] == [True, None, False]
    with pytest.raises(TypeError, match="three values"):
        bool(doubt)
