import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEFAULT_MODEL, ROOT

from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.methods import known_methods
from adapterbench.experiment.suite import experiment_name, find_experiments, suite_root
from adapterbench.jsonfile import parse_json, read_json
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer, merge, packaged_defaults, parse_assignments
from schemas.descriptions import own_descriptions

keys = st.sampled_from("abc")
objects = st.dictionaries(keys, st.recursive(st.integers(), lambda v: st.dictionaries(keys, v)))
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\/*,]}\n True'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('k"/,'), inner, max_size=3),
    max_leaves=10,
)


def leaves(value, path=()):
    if not isinstance(value, dict):
        return {path: value}
    return {p: v for key, item in value.items() for p, v in leaves(item, (*path, key)).items()}


@given(objects, objects)
def test_merging_keeps_the_later_layer_and_invents_nothing(earlier, later):
    before = json.dumps([earlier, later])
    merged = merge(earlier, later)
    assert leaves(later).items() <= leaves(merged).items()
    assert leaves(merged).items() <= leaves(later).items() | leaves(earlier).items()
    assert all(merged[key] == earlier[key] for key in earlier.keys() - later.keys())
    assert merge(merged, later) == merged
    assert json.dumps([earlier, later]) == before


@given(documents)
def test_repairs_never_change_valid_json(document):
    assert parse_json(json.dumps(document, indent=1), "file") == document


def test_layers_apply_in_order(experiment, suite):
    defaults = {"seed": 1, "warmup_runs": 5, "num_threads": 3, "_why": "a comment"}
    (suite / "default_benchmark_params.json").write_text(json.dumps(defaults))
    settings = load_one(experiment(seed=2, warmup_runs=6), parse_assignments(["seed=3"])).settings
    assert (settings.pairing, settings.num_threads, settings.warmup_runs) == ("step", 3, 6)
    assert settings.seed == 3


def test_a_later_overall_length_replaces_only_the_lengths_of_categories():
    own = {"category_generation_params": {"short": {"max_new_tokens": 5, "num_beams": 2}}}

    def short(*layers):
        config = BenchmarkConfig.from_layers(*(Layer("test", values) for values in layers))
        params = config.generation_params("short")
        return params["max_new_tokens"], params["num_beams"]

    assert short(own, {"max_new_tokens": 9}) == (9, 2)
    assert short({"max_new_tokens": 9}, own) == (5, 2)
    assert short({"max_new_tokens": 9} | own) == (5, 2)


@pytest.mark.parametrize(
    ("assignment", "values"),
    [
        ("seed=7", {"seed": 7}),
        ("model_id=a/b=c", {"model_id": "a/b=c"}),
        ('arms=["control"]', {"arms": ["control"]}),
        ("use_4bit=True", {"use_4bit": True}),
        ("revision=1234567", {"revision": "1234567"}),
        ("a.b.c=null", {"a": {"b": {"c": None}}}),
    ],
)
def test_set(assignment, values):
    assert parse_assignments([assignment])[0].values == values


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_json_as_people_save_it(suite, encoding, line_end):
    text = '{\n// why\n"a": True, /* no */ "é": [None, "x, ]",],\n"a": true,\n}\n'
    (suite / "f.json").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert read_json(suite / "f.json") == {"a": True, "é": [None, "x, ]"]}


@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("fp16", "float16"), ("torch.bfloat16", "bfloat16"), ("FP32", "float32")],
)
def test_dtype_spellings(spelling, dtype):
    assert BenchmarkConfig(dtype=spelling).dtype == dtype


@pytest.mark.parametrize(
    ("folder", "name", "root"),
    [
        ("experiments/lora/llama-r8", "lora--llama-r8", ""),
        ("experiments/lora/llama/r8", "lora--llama-r8", ""),
        ("experiments/mine/experiments/ia3/a", "ia3--a", "experiments/mine"),
        ("elsewhere/adapter", "adapter", ""),
    ],
)
def test_name_and_suite_root(suite, folder, name, root):
    assert (experiment_name(suite / folder), suite_root(suite / folder)) == (name, suite / root)


def test_a_path_may_be_above_experiments(experiment):
    folders = [experiment(name=name) for name in ("ia3/a", "lora/a", "lora/b")]
    assert find_experiments(["experiments", "experiments/lora/a/"]) == folders


def test_two_folders_may_not_share_a_name(experiment):
    experiment(name="lora/a/b")
    with pytest.raises(InputError, match="would both be named lora--a-b"):
        load_one(experiment(name="lora/a-b"))


def test_the_defaults_file_has_every_setting():
    assert packaged_defaults().values.keys() == BenchmarkConfig.model_fields.keys()


def test_every_setting_is_described():
    described = own_descriptions(BenchmarkConfig)
    assert [key for key in BenchmarkConfig.model_fields if not described[key]] == []


def test_the_methods_read_from_source_are_those_of_peft():
    from peft import PeftType

    assert known_methods() == {member.value for member in PeftType}


@pytest.mark.parametrize("folder", find_experiments([ROOT / "experiments"]), ids=experiment_name)
def test_shipped_experiments_are_valid(folder):
    own = load_one(folder)
    is_default = (own.model, own.settings.engine) == (DEFAULT_MODEL, "transformers")
    assert is_default is folder.name.startswith("llama-")
