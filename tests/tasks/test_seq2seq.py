"""Sources and targets for an encoder-decoder, and the scores of generated texts."""

import json
import math
import pickle
import random
import runpy
import sys
from statistics import fmean

import places
import pytest
import sacrebleu
import tiny
import torch
import transformers
from rouge_score.rouge_scorer import RougeScorer
from task_samples import seq2seq

import finetune
from evaluators.generation import GenerationEvaluator
from finetune.cli import main
from finetune.runtime.processes import Runtime
from finetune.tasks.choosing import task_of
from finetune.tasks.spec import BUILT_IN

END = 2


def encoder_decoder(family="t5", max_length=None, **options):
    model = tiny.transformer(family, transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1, **options)
    return finetune.Model(finetune.Upstream(model, tiny.tokenizer(), max_length=max_length))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return seq2seq.write(tmp_path_factory.mktemp("seq2seq"))


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_the_libraries(seed):
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(["The", "cat", "sat,", "it's", "a_b", "7."], k=draw.randrange(4, 14)))

    predictions = ["", *(text() for _ in range(19))]
    groups = [[text() for _ in range(draw.randint(1, 3))] for _ in predictions]
    streams = [[group[min(i, len(group) - 1)] for group in groups] for i in range(3)]  # a repeat changes no score
    rouge = RougeScorer(["rougeL"])
    pairs = zip(groups, predictions, strict=True)
    expected = {
        "rouge_l": fmean(max(rouge.score(each, made)["rougeL"].fmeasure for each in group) for group, made in pairs),
        "bleu": sacrebleu.corpus_bleu(predictions, streams).score / 100,
        "chrf": sacrebleu.corpus_chrf(predictions, streams).score / 100,
    }
    found = GenerationEvaluator().evaluate(predictions, groups)
    assert list(found) == list(expected)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "other"),
    [("Кошка спит на окне", "кошка спит на полу"), ("猫在睡觉", "猫在睡着"), ("यह मेरी किताब है", "यह मेरी कुतुब है")],
)
def test_other_scripts_are_scored(text, other):
    evaluator = GenerationEvaluator()
    assert evaluator.evaluate([text], [text]) == pytest.approx({"rouge_l": 1, "bleu": 1, "chrf": 1})
    assert evaluator.evaluate([other], [text])["rouge_l"] == pytest.approx(0.75)


def test_nothing_to_score_is_nan():
    assert all(map(math.isnan, GenerationEvaluator().evaluate([], []).values()))


def test_a_cut_target_gets_no_end_token():
    rows = [{"source": "cat " * 9, "target": "red"}, {"source": "cat", "target": "red " * 9}]
    long_source, long_target = task_of(encoder_decoder(max_length=6)).codec.encode(rows)
    assert (long_source["input_ids"], long_source["labels"]) == ([0, 5, 5, 5, 5, END], [0, 10, END])
    assert long_target["labels"] == [0, 10, 10, 10, 10, 10]
    assert long_source["truncated"] and long_target["truncated"]


@pytest.mark.parametrize("beams", [1, 3])
def test_batched_generation_equals_unbatched(beams):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    model = encoder_decoder("bart", init_std=1.0, **sizes).eval()  # its positions are absolute
    model.metadata["beams"] = beams
    texts = ["cat", "red blue", "one " * 20, "owl is not so very grey", "five bee " * 4]
    tokenizer = model.upstream.tokenizer
    alone = [
        model.upstream.transformer.generate(
            torch.tensor([tokenizer(text).input_ids]), max_new_tokens=5, num_beams=beams
        )
        for text in texts
    ]
    expected = [{"text": tokenizer.decode(ids[0], skip_special_tokens=True)} for ids in alone]
    assert len({each["text"] for each in expected}) > 1
    assert finetune.Predictor(model).predict(texts, max_new_tokens=5) == expected


def test_references_are_grouped_over_batches_and_no_logits_are_kept(monkeypatch):
    model, seen, kept = encoder_decoder(vocab_size=30_000), [], []
    model.metadata["max_new_tokens"] = 2
    rows = [{"source": "cat", "target": ["red", "pink"]}, {"source": "dog a", "target": "one"}]
    rows.append({"source": "cat", "target": "blue"})
    monkeypatch.setattr(Runtime, "gather", lambda self, own: kept.append(own) or [own])
    finetune.Predictor(model, batch_size=2).evaluate(rows, lambda texts, groups: seen.extend(groups) or 0.0)
    assert seen == [["red", "pink", "blue"], ["one"]]
    assert len(task_of(model).codec.encode(rows)) == 4
    assert kept and len(pickle.dumps(kept)) < 2000


def test_rows_of_one_source_stay_on_one_side():
    rows = [{"source": f"source {i % 10}", "target": f"target {i}"} for i in range(40)]
    train, dev = BUILT_IN["seq2seq"].reader.hold_out(rows, 0.2, seed=0)
    assert len(dev) == 8
    assert not {row["source"] for row in train} & {row["source"] for row in dev}


def test_the_commands_learn(sample, tmp_path, capsys):
    targets = {"cat is a cat": "red blue green pink", "dog so very dog": "one two three four five"}
    path = str(tiny.write_csv(tmp_path / "rows.csv", [{"source": k, "target": v} for k, v in targets.items()]))
    run, options = str(tmp_path / "run"), ["--epochs", "60", "--lr", "0.02", "--eval-steps", "0", "--beams", "2"]
    assert main(["train", "--model", sample["model"], "--train", path, "--dev", path, "--output", run, *options]) == 0
    assert "Task: seq2seq" in capsys.readouterr().err
    assert main(["evaluate", run, path, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert list(scores) == ["rouge_l", "rouge_l_ci95_low", "rouge_l_ci95_high", "bleu", "chrf", "loss"]
    assert [scores[name] for name in ("rouge_l", "bleu", "chrf")] == pytest.approx([1, 1, 1])
    (tmp_path / "new.txt").write_text("\n".join(targets))
    assert main(["predict", run, str(tmp_path / "new.txt")]) == 0
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()] == list(targets.values())


def test_missing_scorers_are_named_before_training_and_tokenized_rows_need_none(sample, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(finetune.FinetuneError, match=r'pip install "\.\[generation\]"'):
        finetune.train(**sample, output=tmp_path / "refused")
    rows = [{"input_ids": [5, 6, END], "labels": [7, END]}]
    trainer = finetune.Trainer(encoder_decoder(), rows, rows, output=tmp_path / "tokenized", max_steps=1)
    assert list(trainer.fit().scores) == ["loss"]
    assert trainer.evaluate().keys() == {"loss"}


def test_the_example_runs(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", sample["model"], "--output", str(tmp_path), "--epochs", "1"])
    runpy.run_path(str(places.ROOT / "examples/seq2seq.py"))
    assert "rouge_l" in capsys.readouterr().out
