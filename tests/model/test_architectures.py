"""Unlike architectures, each against its own plain forward. benchmarks/architectures.py has many more."""

import copy
import logging
import math
import random

import architectures
import pytest
import tiny_architectures as tiny
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

import finetune
import heads
from finetune.model.generation import generate
from finetune.tasks.choosing import task_of
from heads.layout import padded_view

LENGTHS = [9, 21, 6, 9, 14]


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "finetune")


def token_rows(lengths):
    draw = random.Random(0)
    return [{"input_ids": draw.choices(range(5, len(tiny.VOCABULARY)), k=length)} for length in lengths]


def tensors(row):
    return {name: torch.tensor([value]) for name, value in row.items()}


@pytest.mark.parametrize(
    ("family", "task", "lora"),
    [
        ("longformer", "classification", False),
        ("funnel", "masked-lm", False),
        ("canine", "tagging", True),
        ("mixtral", "causal-lm", False),
        ("mamba", "causal-lm", True),
        ("marian", "classification", True),
        ("pegasus", "seq2seq", False),
        ("gemma3", "classification", False),
        ("gemma3", "tagging", True),
        ("mistral3", "causal-lm", True),
    ],
)
@pytest.mark.usual("longformer", "mixtral", "pegasus", "gemma3-tagging")
def test_the_reported_the_reloaded_and_the_exported_loss_agree(family, task, lora, tmp_path):
    losses = architectures.measure(family, task, lora, tmp_path)
    assert losses.fault is None, losses


@pytest.mark.parametrize("family", ["mistral3", "qwen3_vl"])
def test_a_multimodal_writer_is_no_encoder(family, tmp_path):
    tiny.config(family).save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("cat dog\nred fox\n" * 5)
    with pytest.raises(finetune.FinetuneError, match=r"decoder kind.*--task causal-lm"):
        finetune.train(
            model=str(tmp_path / "model"), train=str(tmp_path / "texts.txt"), task="masked-lm", output=tmp_path / "run"
        )


@pytest.mark.parametrize("family", ["gemma3", "convbert"])
def test_a_body_that_sentence_transformers_would_run_otherwise_is_exported_with_code(family, tmp_path):
    upstream = finetune.Upstream(tiny.model(family, "AutoModel"), tiny.tokenizer(family))
    finetune.Model(upstream, heads.SimilarityHead(16)).save(tmp_path / "model")
    assert (finetune.export(tmp_path / "model", tmp_path / "export") / "modeling_finetuned.py").exists()


def test_a_padding_row_that_loading_would_clear_comes_back(tmp_path):
    upstream = finetune.Upstream(tiny.model("funnel", "AutoModel", pad_token_id=1))
    upstream.transformer.get_input_embeddings().weight.data[1] = 0.5
    upstream.save(tmp_path)
    assert_close(finetune.Upstream.load(tmp_path).state_dict(), upstream.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_lacks_learnt_weights_is_still_refused(tmp_path):
    model = tiny.model("marian")
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if ".fc1." not in k})
    with pytest.raises(finetune.FinetuneError, match="lacks 4 of the model's weights"):
        finetune.Upstream(tmp_path)


# Padding


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["fnet", "convbert", "funnel", "canine", "xlnet", "rwkv"])
def test_under_our_heads_each_row_gives_what_it_does_alone(family, fast):
    body, rows = tiny.model(family, "AutoModel"), token_rows(LENGTHS)
    expected = torch.cat([body(**tensors(row))[0][0] for row in rows])
    upstream = finetune.Upstream(body, tiny.tokenizer(family))
    upstream.choose_path(fast)
    assert_close(upstream(upstream.collate(rows))["token_embeddings"][0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["funnel", "canine"])
def test_a_row_too_short_for_a_pooling_model_runs_the_same_in_any_batch(family):
    upstream, rows = finetune.Upstream(tiny.model(family, "AutoModel")), token_rows([2, 13])
    with pytest.raises(RuntimeError):
        upstream.transformer(**tensors(rows[0]))
    alone, together = (upstream(upstream.collate(each))["token_embeddings"][0, :2] for each in (rows[:1], rows))
    assert_close(alone, together)


@pytest.mark.parametrize(
    ("family", "kind", "calls"),
    [
        ("xlnet", "Sequence", 1),
        ("xlnet", "Token", 1),
        ("gpt2", "Sequence", 1),  # its positions would count padding on the left
        ("fnet", "Sequence", 4),
        ("funnel", "Token", 4),
        ("convbert", "Token", 4),
    ],
)
def test_under_its_own_head_each_row_gives_what_it_does_alone(family, kind, calls):
    stock, tokenizer = tiny.model(family, f"AutoModelFor{kind}Classification"), tiny.tokenizer(family)
    tokenizer.padding_side, reference = "left", copy.deepcopy(stock)
    rows = [row | {"labels": [i % 2 for i in row["input_ids"]]} for row in token_rows(LENGTHS)]
    rows = rows if kind == "Token" else [row | {"labels": row["labels"][0]} for row in rows]
    alone = [reference(**tensors(row)) for row in rows]
    weights = torch.tensor(LENGTHS if kind == "Token" else [1] * len(rows))
    expected = torch.stack([each.loss for each in alone]) @ (weights / weights.sum())
    model, seen = finetune.Model(finetune.Upstream(stock, tokenizer)), []
    batch = model.upstream.collate(rows)
    model.upstream.choose_path()
    stock.register_forward_hook(lambda *_: seen.append(1))

    loss, logits = model(batch)

    assert len(seen) == calls
    for found, each in zip(logits, alone, strict=True):
        assert_close(found[: each.logits.shape[1]], each.logits[0], atol=1e-4, rtol=1e-4)
    assert_close(loss, expected)
    gradients = (
        torch.autograd.grad(value, each.get_input_embeddings().weight)
        for value, each in ((loss, stock), (expected, reference))
    )
    assert_close(*gradients, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["xlnet", "fnet"])
def test_a_run_with_its_own_head_scores_each_row_as_alone(family, tmp_path):
    stock, tokenizer = tiny.model(family, "AutoModelForSequenceClassification"), tiny.tokenizer(family)
    rows = [row | {"labels": number % 2} for number, row in enumerate(token_rows(LENGTHS))]
    result = finetune.Trainer(stock, rows, rows, tokenizer=tokenizer, output=tmp_path, max_steps=2).fit()
    alone = torch.stack([stock.eval()(**tensors(row)).loss for row in rows]).mean().item()
    assert [result.scores["loss"], finetune.load(tmp_path).evaluate(rows)["loss"]] == pytest.approx([alone] * 2, 1e-5)
    folder = finetune.export(tmp_path, tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(folder).padding_side == tokenizer.padding_side
    assert ("one text at a time" in (folder / "README.md").read_text()) == (family == "fnet")


@pytest.mark.parametrize(
    ("family", "factory", "options"),
    [("fnet", "AutoModelForQuestionAnswering", {}), ("big_bird", "AutoModel", {"block_size": 2})],
)
def test_the_log_says_where_a_row_depends_on_its_batch(family, factory, options, caplog):
    config = transformers.AutoConfig.for_model(family, **tiny.sized(family, **options))
    model = getattr(transformers, factory).from_config(config)
    finetune.Upstream(model).choose_path()
    assert "depends on its batch" in caplog.text
    assert getattr(model, "attention_type", "block_sparse") == "block_sparse"


@pytest.mark.parametrize(("family", "is_batched"), [("rwkv", False), ("bart", False), ("mamba", True), ("gpt2", True)])
def test_each_prompt_is_continued_as_it_is_alone(family, is_batched, caplog):
    model = tiny.model(family, "AutoModelForCausalLM")  # BART's decoder counts positions from the padding's start
    prompts = [row["input_ids"] for row in token_rows(LENGTHS)]
    expected = [generate(model, [prompt], 4, [2])[0] for prompt in prompts]
    assert generate(model, prompts, 4, [2]) == expected
    assert ("one prompt at a time" not in caplog.text) == is_batched


# Global attention, and other inputs for each token


def pair_rows():
    tokenizer = tiny.tokenizer("longformer")
    pairs = [("is one", "cat dog " * 9), ("the red fox is", "a " * 5)]
    return [{"input_ids": tokenizer(*pair)["input_ids"]} for pair in pairs]


def states_under(head, upstream, features):
    seen = []
    hook = head.register_forward_pre_hook(lambda _, inputs: seen.append(padded_view(inputs[0])))
    several = finetune.MultiHeadModel(upstream, {"it": head})
    finetune.Model(upstream, head)(features)
    several({**features, "head_name": "it"})
    hook.remove()
    assert_close(seen[0]["token_embeddings"], seen[1]["token_embeddings"])
    return seen[0]["token_embeddings"][seen[0]["attention_mask"].bool()]


class Tagger(heads.TaggingHead):
    def forward(self, features):
        return None, None


@pytest.mark.parametrize("form", ["packed", "left", "right"])
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("SequenceClassification", heads.ClassificationHead(16, ["a", "b"])),
        ("SequenceClassification", heads.RankingHead(16)),
        ("QuestionAnswering", heads.SpanHead(16)),
        ("TokenClassification", Tagger(16, ["a", "b"])),
    ],
)
def test_longformer_has_the_global_attention_that_its_own_heads_give_it(kind, head, form):
    stock, tokenizer, rows = tiny.model("longformer", f"AutoModelFor{kind}"), tiny.tokenizer("longformer"), pair_rows()
    expected = torch.cat([stock(**tensors(row), output_hidden_states=True).hidden_states[-1][0] for row in rows])
    upstream = finetune.Upstream(stock.longformer, tokenizer)
    padded = None if form == "packed" else dict(tokenizer.pad(rows, padding_side=form, return_tensors="pt"))
    assert_close(states_under(head, upstream, padded or upstream.collate(rows)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["longformer", "led"])
def test_a_mask_that_the_rows_bring_is_used_by_the_model_and_its_export(family, tmp_path):
    body = tiny.model(family, "AutoModel")
    upstream, head = finetune.Upstream(body, tiny.tokenizer(family)), heads.ClassificationHead(16, ["a", "b"])
    model, encoder = finetune.Model(upstream, head).eval(), body.get_encoder() if family == "led" else body
    model.save(tmp_path / "model")
    folder = finetune.export(tmp_path / "model", tmp_path / "export")
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
    for place, is_brought in ((3, True), (0, False)):
        marked = [
            row | {"global_attention_mask": [int(at == place) for at in range(len(row["input_ids"]))]}
            for row in pair_rows()
        ]
        rows = marked if is_brought else pair_rows()
        expected = torch.cat([head({"token_embeddings": encoder(**tensors(row))[0]})[1] for row in marked])
        assert_close(model(upstream.collate(rows))[1], expected)
        assert_close(torch.cat([exported(**tensors(row)).logits for row in rows]), expected)


def test_a_longformer_that_was_saved_without_global_attention_stays_so(tmp_path, caplog):
    def build():
        upstream = finetune.Upstream(tiny.model("longformer", "AutoModel"), tiny.tokenizer("longformer"))
        return finetune.Model(upstream, heads.ClassificationHead(16, ["a", "b"])).eval()

    old, continued, (row, _) = build(), build(), pair_rows()
    save_as_first_release(old, tmp_path / "old")
    continued.upstream.reload(tmp_path / "old")
    continued.save(tmp_path / "again")
    expected = old.head({"token_embeddings": old.upstream.transformer(**tensors(row))[0]})[1]
    assert not torch.allclose(old(old.upstream.collate([row]))[1], expected, atol=1e-3)
    marked = row | {"global_attention_mask": [1] * len(row["input_ids"])}
    for model in (finetune.Model.load(tmp_path / "old"), continued, finetune.Model.load(tmp_path / "again")):
        assert_close(model(model.upstream.collate([marked]))[1], expected)
    assert "trained without such inputs" in caplog.text


def save_as_first_release(model, folder):
    def describe(folder, module, config, others, describe=heads.storage.describe):
        describe(folder, module, {name: value for name, value in config.items() if name != "passes_all_inputs"}, others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(heads.storage, "describe", describe)
        model.save(folder)


def test_a_stock_longformer_head_keeps_its_global_attention_where_a_short_probe_shows_none(tmp_path):
    stock = tiny.model("longformer", "AutoModelForSequenceClassification", attention_window=48)
    for attention in (layer.attention.self for layer in stock.longformer.encoder.layer):
        for name in ("query", "key", "value"):  # as in a model that was just converted from RoBERTa
            getattr(attention, f"{name}_global").load_state_dict(getattr(attention, name).state_dict())
    (row,) = [row | {"labels": 1} for row in token_rows([48])]
    predictor = finetune.Predictor(finetune.Model(finetune.Upstream(stock)))
    assert predictor.evaluate([row])["loss"] == pytest.approx(stock(**tensors(row)).loss.item(), 1e-5)


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_input_with_several_numbers_for_each_token_reaches_the_body(is_padded):
    body = tiny.model("layoutlm", "AutoModel")
    rows = [row | {"bbox": [[i, i, 2 * i, 3 * i] for i in row["input_ids"]]} for row in token_rows(LENGTHS)]
    expected = torch.cat([body(**tensors(row))[0][0] for row in rows])
    upstream = finetune.Upstream(body)
    batch = upstream.collate(rows)
    found = padded_view(upstream(padded_view(batch) if is_padded else batch))
    assert_close(found["token_embeddings"][found["attention_mask"].bool()], expected, atol=1e-5, rtol=1e-4)


def test_an_input_that_cannot_reach_the_body_is_named_once(caplog):
    upstream = finetune.Upstream(tiny.model("gemma3", "AutoModel"))
    for _ in range(2):
        upstream(
            upstream.collate([row | {"pixel_values": [0.5], "note": 1, "labels": 0} for row in token_rows(LENGTHS)])
        )
    assert caplog.text.count("does not get pixel_values from the rows") == 1


# Losses beside that of the tokens


@pytest.mark.parametrize("family", ["mixtral", "bamba"])
def test_a_penalty_is_trained_but_is_no_part_of_the_perplexity(family, tmp_path):
    stock = tiny.model(family, **{"router_aux_loss_coef": 0.5} if family == "mixtral" else {})
    model = finetune.Model(finetune.Upstream(stock, tiny.tokenizer(family)))
    rows = [{"prompt": "cat " * count, "completion": "red fox"} for count in (1, 3, 6)]
    model.metadata["max_new_tokens"] = 3
    result = finetune.Trainer(model, rows, rows, output=tmp_path, max_steps=1).fit()  # with sample generations

    batch = model.upstream.collate(task_of(model).codec.encode(rows))
    plain = stock(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")})
    of_tokens = functional.cross_entropy(plain.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).item()
    assert plain.loss > of_tokens + 0.05
    assert result.scores["perplexity"] == pytest.approx(math.exp(of_tokens), 1e-5)
    assert_close(model.train()(batch)[0], plain.loss)


def test_the_sides_that_a_script_gives_its_tokenizer_are_saved(tmp_path):
    upstream = finetune.Upstream(tiny.model("bert", "AutoModel"), tiny.tokenizer("bert"))
    upstream.tokenizer.padding_side = upstream.tokenizer.truncation_side = "left"
    upstream.save(tmp_path / "saved")
    loaded = finetune.Upstream.load(tmp_path / "saved").tokenizer
    assert (loaded.padding_side, loaded.truncation_side) == ("left", "left")
