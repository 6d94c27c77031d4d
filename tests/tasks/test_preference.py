"""DPO against plain torch, its reference, and its files."""

import json
import math
import shutil
import signal

import pytest
import reading
import tiny
import torch
import transformers
from decoders import CHAT, byte_level, decoder, targets, template, write_lines
from every_task import sample, steps
from fastapi.testclient import TestClient
from task_samples.preference import pairs
from torch.nn import functional

import finetune
import heads
from finetune import plugins
from finetune.errors import FinetuneError
from finetune.model.fast import token_scores
from finetune.serving.app import make_app
from finetune.settings.serving import ServingSettings
from finetune.tasks.choosing import task_of
from finetune.tasks.preference import reference
from finetune.tracking.metrics_file import MetricsFile

LM = transformers.AutoModelForCausalLM
TEMPLATE = template("{{ m.role }}\n{{ m.content }}<turn>")
QUICK = {"trial_batches": 0, "eval_steps": 0, "keep": "last", "lr": 0.02}


def say(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]


def margins(model, start, rows, beta=0.1):
    """Each answer alone, from the full logits."""

    def score(of, prompt, answer):
        asked, written = (tiny.tokenizer(decoder=True)(text)["input_ids"] for text in (prompt, f"{answer} [SEP]"))
        logits = of.eval()(torch.tensor([asked + written])).logits[0, len(asked) - 1 : -1]
        return -functional.cross_entropy(logits, torch.tensor(written), reduction="sum")

    def reward(prompt, answer):
        return beta * (score(model, prompt, answer) - score(start, prompt, answer).detach())

    return torch.stack([reward(row["prompt"], row["chosen"]) - reward(row["prompt"], row["rejected"]) for row in rows])


def assert_scored(scores, model, start, rows):
    expected = margins(model, start, rows).detach()
    assert expected.abs().min() > 1e-3
    wanted = {"reward_accuracy": (expected > 0).float().mean().item(), "reward_margin": expected.mean().item()}
    wanted["loss"] = -functional.logsigmoid(expected).mean().item()
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


def transformer_of(run):
    return finetune.Model.load(run).upstream.transformer


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("is_trained", [False, True])
def test_token_scores_and_their_gradients_are_those_of_the_full_logits(softcap, is_trained, monkeypatch):
    monkeypatch.setattr(token_scores, "_CPU_LOGITS_IN_A_CHUNK", 40)
    torch.manual_seed(0)
    states, wanted, factors = torch.randn(11, 5, requires_grad=True), torch.randint(13, (11,)), torch.randn(11)
    weight, bias = (torch.randn(shape, requires_grad=is_trained) for shape in ((13, 5), (13,)))
    logits = functional.linear(states, weight, bias)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    expected, inputs = (
        -functional.cross_entropy(logits, wanted, reduction="none"),
        [states, *[weight, bias] * is_trained],
    )
    expected = expected, torch.autograd.grad(expected, inputs, factors)
    for is_half, tolerance in (False, 1e-5), (True, 0.15):
        with torch.autocast("cpu", enabled=is_half):
            found = token_scores.token_scores(states, weight, bias, wanted, softcap)
        torch.testing.assert_close(
            (found, torch.autograd.grad(found, inputs, factors)), expected, atol=tolerance, rtol=0
        )


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"gradient_checkpointing": True}),
        ("gpt2", {"batch_size": 2, "accumulation_steps": 3}),
        ("gpt2", {"execution": "plain"}),
        ("opt", {"gradient_checkpointing": True}),
        ("gemma2", {}),
    ],
    ids=str,
)
def test_steps_equal_those_of_plain_torch_without_dropout(family, options, tmp_path, caplog):
    shape = {"gemma2": {"final_logit_softcapping": 1.0}, "opt": {"word_embed_proj_dim": 16, "ffn_dim": 32}}
    ours, theirs, start = (tiny.transformer(family, LM, dropout=0.3, **shape.get(family, {})) for _ in range(3))
    rows, optimizer, losses = pairs(5), torch.optim.SGD(theirs.parameters(), lr=0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := -functional.logsigmoid(margins(theirs, start, rows, beta=0.5)).mean()).backward()
        losses.append(loss.item())
        optimizer.step()

    model = finetune.Model(finetune.Upstream(ours, tiny.tokenizer(decoder=True)))
    model.metadata |= {"task": "preference", "preference_beta": 0.5}
    plain = {"scheduler": "constantlr", "max_grad_norm": 0, "weight_decay": 0, "lr": 0.05, "optimizer": torch.optim.SGD}
    finetune.Trainer(model, rows, output=tmp_path, epochs=3, log_steps=1, **plain | {"batch_size": 5} | options).fit()
    assert [loss for loss, _ in steps(tmp_path)] == pytest.approx([math.log(2), *losses[1:]], abs=1e-5)
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(theirs), atol=1e-5, rtol=0)
    if family in ("llama", "gpt2"):
        assert ("from its full logits" in caplog.text) == ("execution" in options)


@pytest.mark.parametrize("first, second", [(True, True), (True, False), (False, True)])
def test_the_reference_is_the_run_that_it_continues(first, second, tmp_path):
    options = sample("preference", tmp_path) | QUICK
    taught = finetune.train(output=tmp_path / "taught", **options | {"task": "causal-lm", "lora": first}).output
    others = pairs(6, seed=1)
    options |= {"model": taught, "task": None, "lora": second, "test": write_lines(tmp_path / "test.jsonl", others)}
    result = finetune.train(output=tmp_path / "run", **options)
    model, start = transformer_of(result.output), transformer_of(taught)
    assert_scored(result.scores, model, start, pairs(16))
    assert_scored(result.test_scores, model, start, others)
    assert_scored(finetune.load(result.output).evaluate(others), model, start, others)
    assert "Loading" not in (result.output / "log.out").read_text()


def test_a_saved_model_is_never_scored_against_another_start(tmp_path):
    options = sample("preference", tmp_path) | QUICK
    run, rows = finetune.train(output=tmp_path / "run", **options).output, pairs(4, seed=1)
    with pytest.raises(FinetuneError, match="does not say where that is"):
        finetune.load(finetune.export(run, tmp_path / "out")).evaluate(rows)
    tiny.save_pretrained(options["model"], "gpt2", kind=LM, seed=1)
    with pytest.raises(FinetuneError, match="now computes something else"):
        finetune.load(run).evaluate(rows)
    shutil.rmtree(options["model"])
    with pytest.raises(FinetuneError, match="which cannot be read"):
        finetune.load(run).evaluate(rows)
    assert finetune.load(run).predict(["the cat"]) == finetune.load(tmp_path / "out").predict(["the cat"])


def test_a_pause_among_the_references_or_the_steps_changes_nothing(tmp_path, monkeypatch):
    options = sample("preference", tmp_path) | QUICK | {"test": write_lines(tmp_path / "test.jsonl", pairs(6, seed=1))}
    whole, scores, batches = finetune.train(output=tmp_path / "whole", **options), reference._scores, []

    def counted(*given):
        batches.append(given)
        if len(batches) == 1:
            signal.raise_signal(signal.SIGUSR1)
        return scores(*given)

    monkeypatch.setattr(reference, "_scores", counted)
    with pytest.raises(finetune.Paused, match="after step 0"):
        finetune.train(output=tmp_path / "run", **options)
    shutil.rmtree(options["model"])
    with monkeypatch.context() as patch, pytest.raises(finetune.Paused, match="after step 1"):
        patch.setattr(MetricsFile, "on_step_end", lambda *_: signal.raise_signal(signal.SIGUSR1))
        finetune.resume(tmp_path / "run")
    with pytest.raises(FinetuneError, match=r"began with --preference-beta 0\.1"):
        finetune.resume(tmp_path / "run", preference_beta=0.2)
    resumed = finetune.resume(tmp_path / "run")
    assert len(batches) == 4  # one of the test file, two of the training file, and the probe
    assert (tiny.metrics(resumed.output), resumed.test_scores) == (tiny.metrics(whole.output), whole.test_scores)
    first = tiny.metrics(whole.output)[0]
    assert (first["step"], first["eval_reward_accuracy_dev"], first["loss_dev"]) == (0, 0.5, pytest.approx(math.log(2)))
    assert "Sample at step 3" in (resumed.output / "log.out").read_text()


def test_a_paused_run_of_chosen_answers_goes_on_as_that(tmp_path):
    options = sample("preference", tmp_path) | QUICK | {"lora": True, "output": tmp_path / "run"}
    with pytest.raises(finetune.Paused):
        finetune.train(until="2001-01-01", **options | {"task": "causal-lm"})
    assert "perplexity" in finetune.train(resume=True, **options | {"task": None}).scores


def test_a_plugin_of_this_name_keeps_working(tmp_path, monkeypatch):
    class Preference(finetune.Task):
        reads, output_per_text = "table", True

        @classmethod
        def make_head(cls, hidden_size, rows):
            return heads.MultipleChoiceHead(hidden_size)

        def encode(self, row):
            return {"texts": [(row["prompt"], row["chosen"]), (row["prompt"], row["rejected"])], "label": 0}

        def decode(self, output):
            return {"margin": float(output[0] - output[1])}

    monkeypatch.setitem(plugins._registered, "task", {})
    options = {"model": tiny.save_pretrained(tmp_path / "bert"), "train": pairs(4), "max_steps": 1, "dev_fraction": 0}
    model = finetune.load(finetune.train(output=tmp_path / "run", task=Preference, **options).output)
    with TestClient(make_app(model, "run", ServingSettings(), None)) as client:
        assert client.post("/predict", json={"inputs": pairs(1)}).json() == model.predict_file(pairs(1))
    plugins._registered["task"].clear()
    with pytest.raises(FinetuneError, match="a plugin that is not here"):
        finetune.load(tmp_path / "run")


def codec_for(max_length=None):
    model = decoder("llama", byte_level(TEMPLATE), max_length, max_position_embeddings=600)
    model.metadata["task"] = "preference"
    return task_of(model).codec


def test_only_the_answers_after_the_shared_start_are_scored(tmp_path):
    after = {"chosen": CHAT[4:], "rejected": say("sky", "again", "red", first="assistant")}
    starts = {"chosen": CHAT[:4], "rejected": [each | {"id": 7} for each in CHAT[:4]]}
    path = write_lines(tmp_path / "a.jsonl", [{key: starts[key] + rest for key, rest in after.items()}])
    codec, rows = codec_for(), reading.read("preference", path)[0]
    assert rows == [{"prompt": CHAT[:4], **after, "tools": None, "origin": f"{path}, line 1"}]
    (example,) = codec.encode(rows)
    scored = [codec.tokenizer.decode(targets(each)).strip() for each in example["inputs"]]
    assert scored == ["blue sky<turn>", "sky<turn>red<turn>"]
    assert example["for_decoding"]["targets"] == [len(targets(each)) for each in example["inputs"]]


def test_both_answers_keep_the_same_prompt_and_a_pair_that_the_cut_makes_equal_is_skipped(caplog):
    rows = [{"prompt": "be brief " * 9 + "a colour?", "chosen": "red", "rejected": "blue sky " * 3}]
    rows += [{"prompt": "red", "chosen": "blue " * 30 + "sky", "rejected": "blue " * 30 + "red"}]
    (example,) = codec_for(20).encode(rows)
    chosen, rejected = (each["input_ids"][: each["labels"].count(-100)] for each in example["inputs"])
    assert chosen == rejected and example["truncated"] and len(example["inputs"][1]["input_ids"]) == 20
    assert "two answers with the same tokens" in caplog.text


def test_an_answer_that_only_begins_like_its_prompt_stays_whole():
    row = {"prompt": "No", "chosen": "Nor is it.", "rejected": "Not a chance."}
    assert finetune.inspect([row])["first_rows"][0].items() >= row.items()


def test_pairs_that_teach_nothing_are_counted(tmp_path):
    good = {"chosen": say("a lamp?", "yes"), "rejected": say("a lamp?", "no")}
    bad = [good | {"rejected": each} for each in (good["chosen"], say("a desk?", "no"), say("a lamp?"), None)]
    report = finetune.inspect(write_lines(tmp_path / "a.jsonl", [good, *bad]))
    assert (report["task"], report["rows"]) == ("preference", 1)
    for told in ("1 row whose two answers are the same", "1 row whose two dialogues differ", "2 rows with no prompt"):
        assert told in json.dumps(report["warnings"])


@pytest.mark.parametrize(
    "change, error",
    [
        ({"train": [{"prompt": "the cat", "completion": "so red"}]}, "not read as preference pairs"),
        ({"train": [{"prompt": "a", "chosen": "so red", "rejected": ["not", "one"]}]}, "'rejected' holds 2 answers"),
        ({"train": [{"chosen": [{"role": "user"}], "rejected": say("a", "b")}]}, "line 1: message 1 needs a text"),
        ({"task": "causal-lm", "preference_beta": 0.2}, "--preference-beta does not apply"),
        ({"evaluator": "perplexity"}, "takes the pairs' margins"),
        ({"model": "bert"}, "preference is for decoder models"),
    ],
)
def test_what_cannot_work_is_refused(change, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_pretrained("bert")
    with pytest.raises(FinetuneError, match=error):
        finetune.train(output="run", **sample("preference", tmp_path) | change)
