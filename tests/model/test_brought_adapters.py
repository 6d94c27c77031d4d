"""Models that come with peft's adapters, against peft under plain torch."""

import copy
import logging

import peft
import pytest
import tiny
import torch
import transformers

import finetune
import heads
from finetune.model.collation import collate_padded

CLASSIFIER, WRITER = transformers.AutoModelForSequenceClassification, transformers.AutoModelForCausalLM
LABELLED = [{"input_ids": [0, 5 + i % 7, 9 + i % 3, 2][: 3 + i % 2], "label": i % 3} for i in range(8)]
TEXTS = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in LABELLED]
LORA = {"r": 2, "target_modules": ["query", "value"]}
ON_LLAMA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}


def wrapped(config, **options):
    return lambda model: peft.get_peft_model(model, copy.deepcopy(config), **options)


def added_beside_a_thawed_head(model):
    model.add_adapter(peft.LoraConfig(**LORA))
    model.classifier.requires_grad_(True)
    model.bert.pooler.requires_grad_(True)
    return model


def added_with_modules_to_save(model):
    model.add_adapter(peft.LoraConfig(**LORA, modules_to_save=["classifier"]), "mine")
    return model


CASES = {
    "classifier": ("bert", wrapped(peft.LoraConfig(**LORA, task_type="SEQ_CLS", bias="all"))),
    "DoRA, named": ("bert", wrapped(peft.LoraConfig(**LORA, task_type="SEQ_CLS", use_dora=True), adapter_name="a")),
    "IA3": ("bert", wrapped(peft.IA3Config(task_type="SEQ_CLS"))),
    "add_adapter": ("bert", added_beside_a_thawed_head),
    "add_adapter, modules_to_save": ("bert", added_with_modules_to_save),
    "output layer": ("llama", wrapped(peft.LoraConfig(**ON_LLAMA, use_rslora=True, modules_to_save=["lm_head"]))),
    "tokens": ("llama", wrapped(peft.LoraConfig(**ON_LLAMA, trainable_token_indices=[5, 6]))),
    "PiSSA": ("llama", wrapped(peft.LoraConfig(**ON_LLAMA, init_lora_weights="pissa"))),
    "tied table": ("llama", wrapped(peft.LoraConfig(r=2, target_modules=["embed_tokens"], task_type="CAUSAL_LM"))),
}
CHANGE_THE_BASE = ("PiSSA", "tied table")  # peft cannot load the first alone, nor merge the second


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    bert, llama = tmp_path_factory.mktemp("bert"), tmp_path_factory.mktemp("llama")
    options = {"kind": WRITER, "tie_word_embeddings": True}
    return {"bert": tiny.save_pretrained(bert), "llama": tiny.save_pretrained(llama, "llama", **options)}


def built(case, bases, **loading):
    family, adapt = CASES[case]
    torch.manual_seed(0)
    if family == "llama":
        return adapt(WRITER.from_pretrained(bases[family], **loading)), TEXTS, tiny.tokenizer(decoder=True)
    return adapt(CLASSIFIER.from_pretrained(bases[family], num_labels=3, **loading)), LABELLED, tiny.tokenizer()


def trainer_of(model, rows, tokenizer, output, **options):
    options = {"max_steps": 3, "batch_size": 8, "keep": "last", "scheduler": "constantlr", "max_grad_norm": 0} | options
    sgd = lambda groups: torch.optim.SGD(groups, lr=0.3)  # noqa: E731
    return finetune.Trainer(model, rows, rows, tokenizer=tokenizer, output=output, optimizer=sgd, **options)


def loss_of(model, rows):
    with torch.no_grad():
        return model.eval()(**collate_padded(rows, 1)).loss.item()


class Pause(finetune.Callback):
    def on_step_end(self, run):
        run.request_pause()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.usual("classifier", "add_adapter,", "PiSSA", "tied")
def test_it_trains_resumes_reloads_and_exports(case, bases, tmp_path, caplog):
    reference, rows, _ = built(case, bases)
    optimizer = torch.optim.SGD([each for each in reference.parameters() if each.requires_grad], lr=0.3)
    start = loss_of(reference, rows)
    for _ in range(3):
        optimizer.zero_grad()
        reference(**collate_padded(rows, 1)).loss.backward()
        optimizer.step()
    assert loss_of(reference, rows) < start
    expected = pytest.approx(loss_of(reference, rows), abs=2e-5)

    with pytest.raises(finetune.Paused):
        trainer_of(*built(case, bases), tmp_path / "run", callbacks=[Pause()]).fit()
    model, _, tokenizer = built(case, bases)
    assert trainer_of(model, rows, tokenizer, tmp_path / "run", resume=True).fit().scores["loss"] == expected
    assert loss_of(model, rows) == expected
    assert not [record for record in caplog.records if record.name == "finetune" and record.levelno >= logging.WARNING]
    assert not (tmp_path / "run/0_Upstream/model.safetensors").exists()
    assert finetune.load(tmp_path / "run").evaluate(rows)["loss"] == expected

    kind = WRITER if rows is TEXTS else CLASSIFIER
    assert loss_of(kind.from_pretrained(finetune.export(tmp_path / "run", tmp_path / "whole")), rows) == expected
    if case not in CHANGE_THE_BASE:
        alone = finetune.export(tmp_path / "run", tmp_path / "alone", adapter=True)
        base = kind.from_pretrained(bases[CASES[case][0]], **({} if rows is TEXTS else {"num_labels": 3}))
        assert loss_of(peft.PeftModel.from_pretrained(base, alone), rows) == expected


def test_a_base_in_bf16_is_scored_as_it_is_loaded_again(bases, tmp_path):
    WRITER.from_pretrained(bases["llama"], dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    model, rows, tokenizer = built("output layer", {"llama": tmp_path / "base"})
    reported = trainer_of(model, rows, tokenizer, tmp_path / "run").fit().scores["loss"]
    assert model.base_model.model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert finetune.load(tmp_path / "run").evaluate(rows)["loss"] == pytest.approx(reported, abs=1e-5)


def test_it_goes_under_a_head_of_ours(bases, tmp_path):
    body = peft.get_peft_model(transformers.AutoModel.from_pretrained(bases["bert"]), peft.LoraConfig(**LORA))
    model = finetune.Model(
        finetune.Upstream(body, tiny.tokenizer()), heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS)
    )
    rows = tiny.rows(8)
    reported = trainer_of(model, rows, None, tmp_path / "run").fit().scores["loss"]
    assert finetune.load(tmp_path / "run").evaluate(rows)["loss"] == pytest.approx(reported, abs=1e-5)
    assert (finetune.export(tmp_path / "run", tmp_path / "out", adapter=True) / "adapter_config.json").exists()


def test_another_adapter_is_not_the_same_run(bases, tmp_path):
    trainer_of(*built("add_adapter", bases), tmp_path).fit()
    model, rows, tokenizer = built("add_adapter", bases)
    model.peft_config["default"].lora_alpha = 1
    with pytest.raises(finetune.FinetuneError, match="lora_alpha was 8 and is now 1"):
        trainer_of(model, rows, tokenizer, tmp_path, resume=True).fit()


def test_what_could_not_be_loaded_again_is_refused(bases, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(finetune.FinetuneError, match="PromptTuningConfig works outside the model's layers"):
        trainer_of(peft.get_peft_model(WRITER.from_pretrained(bases["llama"]), config), TEXTS, None, tmp_path)
    model, rows, tokenizer = built("classifier", bases)
    model.merge_adapter()
    with pytest.raises(finetune.FinetuneError, match="merged or switched off"):
        trainer_of(model, rows, tokenizer, tmp_path).fit()


@pytest.mark.parametrize(
    ("family", "sizes", "adapted", "left"),
    [
        ("mamba", {"state_size": 4}, "mixer.in_proj", "mixer.out_proj"),
        ("mixtral", {"num_local_experts": 2}, "self_attn.q_proj", "experts.gate_up_proj"),
    ],
)
def test_the_log_says_what_has_adapters(family, sizes, adapted, left, tmp_path, caplog):
    config = transformers.AutoConfig.for_model(family, vocab_size=30, hidden_size=16, num_hidden_layers=1, **sizes)
    config = tiny.config(family, **sizes) if family == "mixtral" else config
    WRITER.from_config(config).save_pretrained(tmp_path / "base")
    upstream = finetune.Upstream(WRITER.from_pretrained(tmp_path / "base"))
    with caplog.at_level(logging.INFO, "finetune"):
        upstream.add_lora(rank=2)
    with_adapters, without = caplog.messages[-1].split("These have no adapter")
    assert adapted in with_adapters and left in without and left not in with_adapters
    reported = trainer_of(finetune.Model(upstream), TEXTS, None, tmp_path / "run").fit().scores["loss"]
    assert all(each.any() for name, each in upstream.named_parameters() if "lora_B" in name)
    assert finetune.load(tmp_path / "run").evaluate(TEXTS)["loss"] == pytest.approx(reported, abs=1e-5)
