"""Drawing texts at random, and ending them at a stop."""

import json
from collections import Counter

import pytest
import tiny
import torch
import transformers
from decoders import decoder
from fastapi.testclient import TestClient

import finetune
from finetune.cli import main
from finetune.model.generation import generate
from finetune.serving.app import make_app
from finetune.settings.generation import SamplingSettings
from finetune.settings.serving import ServingSettings

PROMPTS = [row["text"] for row in tiny.rows(6)]
DRAWN = {"temperature": 1.5, "top_p": 0.95, "seed": 3, "max_new_tokens": 12}


def writer(family):
    if family != "t5":
        return decoder(family)
    model = tiny.transformer(family, transformers.AutoModelForSeq2SeqLM, decoder_start_token_id=1, num_decoder_layers=2)
    model = finetune.Model(finetune.Upstream(model, tiny.tokenizer()))
    model.metadata["beams"] = 2
    return model


def texts(model, prompts=PROMPTS, batch_size=None, **options):
    return [each["text"] for each in finetune.Predictor(model, batch_size=batch_size).predict(prompts, **options)]


@pytest.mark.parametrize("top_p", [None, 0.6])
def test_tokens_are_drawn_by_their_probabilities(top_p):
    model, count = decoder("llama").upstream.transformer.eval(), 4000
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1)
    chances, order = (model(torch.tensor([[7, 9]])).logits[0, -1].detach() / 0.5).softmax(0).sort(descending=True)
    chances[chances.cumsum(0) - chances >= (top_p or 2)] = 0
    sampling = SamplingSettings(temperature=0.5, top_p=top_p)
    drawn = Counter((each or [2])[0] for each in generate(model, [[7, 9]] * count, 1, [2], sampling=sampling))
    found = torch.tensor([drawn[token] / count for token in order.tolist()])
    torch.testing.assert_close(found, chances / chances.sum(), atol=0.045, rtol=0)  # over five standard errors
    assert not found[chances == 0].any()


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_seed_decides_a_text_whatever_its_batch(family):
    model, state = writer(family), torch.get_rng_state()
    drawn = texts(model, **DRAWN)
    assert drawn == texts(model, PROMPTS[::-1], batch_size=1, **DRAWN)[::-1]
    assert drawn != texts(model, **DRAWN | {"seed": 4})
    assert len(set(texts(model, PROMPTS[:1] * 8, **DRAWN | {"seed": None}))) > 1
    assert texts(model, temperature=0, max_new_tokens=5) == texts(model, max_new_tokens=5)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("family, options", [("gpt2", DRAWN), ("t5", DRAWN), ("t5", {"max_new_tokens": 6})])
def test_a_text_ends_before_its_first_stop(family, options):
    model = writer(family)
    whole = texts(model, **options)
    longest = max(whole, key=len)
    stops = [longest[4:9], "never", PROMPTS[0]]  # across two tokens
    expected = [text.split(stops[0])[0] for text in whole]
    assert texts(model, stop=stops, **options) == texts(model, stop=stops[0], **options) == expected != whole


def test_generating_ends_when_every_text_has_stopped():
    model, calls = decoder(), []
    word = texts(model, PROMPTS[:1], max_new_tokens=30)[0].split()[0]
    model.upstream.transformer.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert texts(model, PROMPTS[:1], max_new_tokens=30, stop=word) == [" "] and len(calls) == 1


def test_the_command_and_the_server_draw_as_python_does(tmp_path, capsys):
    decoder().save(tmp_path / "model")
    model, options = finetune.load(tmp_path / "model"), DRAWN | {"stop": ["red", "the"]}
    expected = model.predict(PROMPTS, **options)
    (tmp_path / "a.txt").write_text("\n".join(PROMPTS))
    flags = "--temperature 1.5 --top-p 0.95 --seed 3 --max-new-tokens 12 --stop red --stop the"
    assert main(["predict", str(tmp_path / "model"), str(tmp_path / "a.txt"), *flags.split()]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected
    with TestClient(make_app(model, "run", ServingSettings(), None)) as client:
        assert client.post("/predict", json={"inputs": PROMPTS[2:4], **options}).json() == expected[2:4]
        assert client.post("/predict", json={"inputs": ["a"], "temperature": 1, "stop": "so"}).status_code == 200
        for bad in {"temperature": -1}, {"seed": 0}, {"stop": ["a"] * 17}:
            assert client.post("/predict", json={"inputs": ["a"], **bad}).status_code == 422


@pytest.mark.parametrize(
    "options, error",
    [
        ({"top_p": 0.9}, "--top-p .* has no effect"),
        ({"temperature": 0, "seed": 1}, "--seed .* has no effect"),
        ({"temperature": float("nan")}, "must be at least 0"),
        ({"temperature": 1, "top_p": 0}, "must be above 0"),
        ({"stop": ["a", ""]}, "is empty"),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(finetune.FinetuneError, match=error):
        texts(decoder(), **options)
    with pytest.raises(finetune.FinetuneError, match="no use for the option"):
        finetune.Predictor(tiny.classifier()).predict(PROMPTS, **options)
