import peft
import pytest
import torch
import transformers as hf
from checkpoints import nudged

import adapterbench
from adapterbench import InputError

BRIEF = {"num_inference_runs": 1, "max_new_tokens": 2}
LORA = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
IDS = torch.arange(1, 9)[None]


@pytest.fixture
def tokenizer(tiny_model):
    return hf.AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def adapted(tiny_model):
    def build(config=None):
        torch.manual_seed(0)
        base = hf.AutoModelForCausalLM.from_pretrained(tiny_model)
        return nudged(
            peft.get_peft_model(base, config or peft.LoraConfig(**LORA, lora_dropout=0.3))
        )

    return build


def state_of(model):
    return {
        "weights": {
            n: (p.data_ptr(), p.tolist(), p.requires_grad) for n, p in model.named_parameters()
        },
        "modules": {
            name: (
                id(m),
                m.training,
                sorted(vars(m)),
                list(m._forward_hooks),
                list(m._forward_pre_hooks),
            )
            for name, m in model.named_modules()
        },
        "active": model.active_adapters,
        "configs": repr([model.peft_config, model.config, model.generation_config]),
        "process": (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
        ),
    }


@pytest.mark.parametrize("fault", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_comes_back_as_it_was(adapted, tokenizer, suite, fault):
    model = adapted().train()
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["k_proj"]))
    model.set_adapter("other")
    calls = []

    def hook(*_):
        calls.append(None)
        if fault and len(calls) >= 12:
            raise fault

    model.get_input_embeddings().register_forward_hook(hook)
    before = state_of(model)
    try:
        result = adapterbench.measure(model, tokenizer, "Hi", num_threads=2, **BRIEF)
    except KeyboardInterrupt:
        assert fault is KeyboardInterrupt
    else:
        assert result.run_info.status.value == {None: "success", RuntimeError: "failed"}[fault]
        assert [name.rpartition(".")[2] for name in result.meta_info.adapted_modules] == [
            "k_proj"
        ] * 2
    assert state_of(model) == before
    assert list(suite.iterdir()) == []


def test_training_goes_on_to_the_same_loss(adapted, tokenizer):
    def train(measuring):
        model = adapted().train()
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
        for step in range(4):
            loss = model(input_ids=IDS, labels=IDS).loss
            loss.backward()
            if measuring and step == 1:
                assert not adapterbench.measure(model, tokenizer, ["Hi"], **BRIEF).run_info.error
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    assert train(True) == train(False)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["norm"]),
        peft.IA3Config(task_type="CAUSAL_LM"),
        peft.LNTuningConfig(task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(
            task_type="CAUSAL_LM",
            num_virtual_tokens=2,
            prefix_projection=True,
            encoder_hidden_size=8,
        ),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_the_figures_are_those_of_the_saved_folder(adapted, tokenizer, suite, config):
    model = adapted(config)
    model.save_pretrained(suite / "saved")
    (suite / "prompts.json").write_text('{"mine": ["Hi there"]}')
    saved = adapterbench.run("saved", prompts_file="prompts.json", **BRIEF).generation_info
    live = adapterbench.measure(model, tokenizer, {"mine": ["Hi there"]}, **BRIEF).generation_info
    assert live.quality.keys() == saved.quality.keys()
    for arm, quality in saved.quality.items():
        assert live.quality[arm].perplexity == pytest.approx(quality.perplexity, rel=1e-4)
    assert saved.quality["adapter"].perplexity != saved.quality["base"].perplexity


def test_a_merged_model_is_measured_unmerged_and_shows_itself(adapted, tokenizer, monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    model = adapted()
    model.merge_adapter()
    before = state_of(model)
    result = adapterbench.measure(model, tokenizer, ["<b>"], **BRIEF)
    assert state_of(model) == before
    assert result.generation_info.quality["adapter"].kl_divergence > 1e-4
    assert "The adapter " in str(result) == repr(result)
    assert ">Overhead</th>" in result._repr_html_()
    assert adapterbench.load(result.save("a.json")).to_dict() == result.to_dict()


def test_a_classifier(models):
    base = hf.AutoModelForSequenceClassification.from_pretrained(models / "classifier")
    model = nudged(peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")))
    tokenizer = hf.AutoTokenizer.from_pretrained(models / "classifier")
    result = adapterbench.measure(model, tokenizer, ["Hi"], num_inference_runs=1)
    assert result.generation_info.quality["adapter"].compared == "labels"


def test_bad_input(adapted, tokenizer):
    model = adapted()
    for arguments, settings, problem in [
        ((model.get_base_model(), tokenizer), {}, "a LlamaForCausalLM is no PeftModel"),
        ((model,), {}, "tokenizer: text-generation needs"),
        ((model, tokenizer), {"use_4bit": True}, "use_4bit: the model is loaded already"),
        ((model, tokenizer), {"sed": 1}, "sed: unknown key"),
        ((model, tokenizer, []), {}, "list one or more prompts"),
        ((model, tokenizer, [1]), {}, "prompt 1: 1 is not text"),
    ]:
        with pytest.raises(InputError, match=problem):
            adapterbench.measure(*arguments, **settings)
