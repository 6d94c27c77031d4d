"""Plain text, completions and chats for a decoder."""

import json
import math
import pickle
import runpy
import sys

import places
import pytest
import reading
import tiny
import torch
from decoders import CHAT, byte_level, decoder, targets, template, write_lines
from task_samples import causal_lm

import finetune
from finetune.cli import main
from finetune.reading.inputs import Input
from finetune.runtime.processes import Runtime
from finetune.settings.options import RunSettings
from finetune.tasks.choosing import choose_task, task_of

END = 2


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return causal_lm.write(tmp_path_factory.mktemp("causal"))


@pytest.mark.parametrize("starts", [False, True])
@pytest.mark.parametrize("repeats", [1, 2, 9])
def test_each_token_of_a_long_text_is_a_target_once_and_only_the_last_block_ends(starts, repeats):
    tokenizer, text = byte_level(starts=starts), "red blue, green sky. " * repeats
    examples = task_of(decoder(tokenizer=tokenizer, max_length=9)).codec.encode([{"text": text}])
    assert [token for each in examples for token in targets(each)] == [*tokenizer(text).input_ids[1:], END]
    assert all(len(each["input_ids"]) <= 9 and not each["truncated"] for each in examples)
    assert all((each["input_ids"][0] == 0) == starts for each in examples)


def test_only_the_completion_is_learnt_and_a_cut_one_gets_no_end_token():
    tokenizer = byte_level(starts=True)
    task = task_of(decoder(tokenizer=tokenizer, max_length=10))
    whole, long_answer, long_prompt = task.codec.encode(
        [
            {"prompt": "a colour?", "completion": "red"},
            {"prompt": "a colour?", "completion": " red" * 20},
            {"prompt": "a" + " blue" * 20 + "?", "completion": "red"},
        ]
    )
    assert tokenizer.decode(whole["input_ids"]) == "<s>a colour? red</s>"
    assert tokenizer.decode(targets(whole)) == tokenizer.decode(targets(long_prompt)) == " red</s>"
    assert tokenizer.decode(targets(long_answer)) == " red" * 6
    assert tokenizer.decode(long_prompt["input_ids"]) == "<s>a" + " blue" * 5 + "? red</s>"
    assert [each["truncated"] for each in (whole, long_answer, long_prompt)] == [False, True, True]


def test_without_a_pad_token_real_end_tokens_keep_their_labels_and_only_filler_is_ignored():
    model = decoder()
    batch = model.upstream.collate(task_of(model).codec.encode([{"text": "cat dog"}, {"text": "red blue green pink"}]))
    assert batch["input_ids"][0].tolist() == [5, 6, END, END, END]
    assert batch["labels"].tolist() == [[-100, 6, END, -100, -100], [-100, 11, 12, 13, END]]


TEMPLATES = {
    "own end of turn": (template("<s>{{ m.role }}\n{{ m.content }}<turn>\n"), ["red<turn>blue sky<turn>"]),
    "markers": (
        template(
            "{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}</s>"
        ),
        ["red</s>blue sky</s>"],
    ),
    "spaces": (
        template("{% if m.role == 'assistant' %} {{ m.content }} </s>{% else %}[I] {{ m.content }} [/I]{% endif %}"),
        [" red </s> blue sky </s>"],
    ),
    "no end": (template("{{ m.role }}: {{ m.content }}\n"), [" red</s>", " blue sky</s>"]),
    "rewrites the past": (
        template("{{ m.role }}\n{% if loop.last %}(now){% endif %}{{ m.content }}<turn>"),
        ["red<turn>", "blue sky<turn>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_has_loss_on_its_answers_only_and_is_prompted_as_it_was_trained(name):
    tokenizer = byte_level(TEMPLATES[name][0], starts=True)
    task = task_of(decoder("llama", tokenizer, max_position_embeddings=600))
    examples = task.codec.encode([{"messages": CHAT}])
    assert [tokenizer.decode(targets(each)) for each in examples] == TEMPLATES[name][1]
    written = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert tokenizer.decode(examples[-1]["input_ids"]).removesuffix("</s>") == written.rstrip().removesuffix("</s>")
    prompt, same = (each["input_ids"] for each in task.codec.encode_inputs([CHAT[:-1], {"messages": CHAT}]))
    assert prompt == same == examples[-1]["input_ids"][: len(prompt)]
    assert examples[-1]["labels"][len(prompt) - 1] == -100 != examples[-1]["labels"][len(prompt)]


def test_every_answer_of_a_chat_that_is_too_long_is_learnt():
    tokenizer = byte_level(TEMPLATES["own end of turn"][0])
    examples = task_of(decoder(tokenizer=tokenizer, max_length=24)).codec.encode([{"messages": CHAT + CHAT[1:]}])
    assert "".join(tokenizer.decode(targets(each)) for each in examples) == "red<turn>blue sky<turn>" * 2
    assert max(len(each["input_ids"]) for each in examples) == 24


def test_a_chat_model_learns_to_stop_at_its_end_of_turn(tmp_path):
    tokenizer = byte_level(TEMPLATES["own end of turn"][0])
    model = decoder("llama", tokenizer, vocab_size=len(tokenizer))
    trainer = finetune.Trainer(model, [{"messages": CHAT}], output=tmp_path, epochs=40, lr=0.03)
    trainer.fit()
    assert finetune.load(tmp_path).predict([CHAT[:2], CHAT[:4]]) == [{"text": "red"}, {"text": "blue sky"}]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_batched_generation_equals_a_greedy_loop_on_each_prompt(family):
    model, texts = decoder(family).eval(), [row["text"] for row in tiny.rows(6, longest=30)]
    transformer, tokenizer = model.upstream.transformer, model.upstream.tokenizer
    transformer.generation_config.update(do_sample=True, repetition_penalty=5.0)
    expected = []
    for text in texts:
        ids, new = tokenizer(text).input_ids, []
        while len(new) < 6 and END not in new:
            new.append(int(transformer(torch.tensor([ids + new])).logits[0, -1].argmax()))
        expected.append({"text": tokenizer.decode(new, skip_special_tokens=True)})
    assert len({each["text"] for each in expected}) > 2
    prompts = [{"prompt": text} for text in texts]
    assert finetune.Predictor(model, batch_size=6).predict(prompts, max_new_tokens=6) == expected


def test_a_prompt_is_cut_to_leave_room_for_new_tokens(caplog):
    predictor = finetune.Predictor(decoder())
    assert len(predictor.predict(["cat " * 100, ""], max_new_tokens=20)) == 2
    assert "1 of 2 input texts" in caplog.text
    with pytest.raises(finetune.FinetuneError, match="from 1 to 64"):
        predictor.predict(["cat"], max_new_tokens=66)


def test_perplexity_is_weighted_by_token_and_no_logits_are_kept(monkeypatch):
    model, rows = decoder(vocab_size=30_000).eval(), tiny.rows(9, longest=30)
    total = count = 0
    for row in rows:
        ids = torch.tensor([*model.upstream.tokenizer(row["text"]).input_ids, END])
        logits = model.upstream.transformer(ids[None]).logits[0]
        total += torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum").item()
        count += len(ids) - 1
    kept = []
    monkeypatch.setattr(Runtime, "gather", lambda self, own: kept.append(own) or [own])
    scores = finetune.Predictor(model, batch_size=4).evaluate(rows)
    assert list(scores) == ["perplexity", "perplexity_ci95_low", "perplexity_ci95_high", "loss"]
    assert scores["perplexity"] == pytest.approx(math.exp(total / count), rel=1e-4)
    assert kept and len(pickle.dumps(kept)) < 1000


def test_the_commands_learn_to_answer_and_to_stop(sample, tmp_path, capsys):
    answers = {"cat": "red blue green", "dog is very so": "one two three", "fox a": "pink grey four five"}
    rows = [{"instruction": key, "input": "", "output": value} for key, value in answers.items()]
    path, run = write_lines(tmp_path / "rows.jsonl", rows), str(tmp_path / "run")
    options = ["--epochs", "40", "--lr", "0.02", "--eval-steps", "20"]
    assert main(["train", "--model", sample["model"], "--train", path, "--dev", path, "--output", run, *options]) == 0
    log = capsys.readouterr().err
    assert "Task: causal-lm" in log
    assert log.count("Sample at step") == 6
    assert "Sample at step 40: 'cat' -> 'red blue green'" in log
    assert main(["evaluate", run, path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["perplexity"] < 1.3
    assert main(["predict", run, path, "--max-new-tokens", "2"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == {"text": "red blue"}
    assert [each["text"] for each in finetune.load(run).predict(answers.keys())] == list(answers.values())
    again = finetune.train(model=run, train=path, dev=path, output=tmp_path / "again", max_steps=1, lr=0)
    assert again.scores["perplexity"] < 1.3


def test_samples_leave_training_as_it_is(tmp_path):
    watched, alone, rows = decoder(dropout=0.2), decoder(dropout=0.2), tiny.rows(4)
    options = {"max_steps": 3, "lr": 0.01, "keep": "last"}
    finetune.Trainer(watched, rows, rows[:1], output=tmp_path / "watched", eval_steps=1, **options).fit()
    finetune.Trainer(alone, rows, output=tmp_path / "alone", **options).fit()
    assert (tmp_path / "watched/log.out").read_text().count("Sample at step") == 3
    torch.testing.assert_close(watched.state_dict(), alone.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.txt", 'text\n\n"one, two\tthree\n', {}, [{"text": "text"}, {"text": '"one, two\tthree'}]),
        ("a.txt", "prompt;completion\na;b\n", {}, [{"prompt": "a", "completion": "b"}]),
        ("a.txt", "text, said he\nb\n", {}, [{"text": "text, said he"}, {"text": "b"}]),
        ("a.csv", "id,text\n1,NA\n2,\n", {}, [{"text": "NA"}]),
        ("a.csv", "p,q\na,b\n", {"text_column": ["q", "p"]}, [{"prompt": "b", "completion": "a"}]),
        ("a.csv", "p,q\na, b\n", {"text_column": "p", "label_column": "q"}, [{"prompt": "a", "completion": " b"}]),
        ("a.csv", "prompt,completion\na,b\n", {"text_column": "completion"}, [{"text": "b"}]),
        ("a.csv", "instruction,input,output\na,b,c\n", {}, [{"prompt": "a\n\nb", "completion": "c"}]),
        ("a.jsonl", json.dumps({"messages": CHAT}), {}, [{"messages": CHAT, "tools": None}]),
    ],
)
def test_files_are_read(name, content, options, expected, tmp_path):
    (tmp_path / name).write_text(content)
    rows, _ = reading.read("causal-lm", tmp_path / name, **options)
    assert [{key: row[key] for key in row if key != "origin"} for row in rows] == expected


def test_a_decoder_with_a_file_of_labels_still_classifies(sample, tmp_path):
    path = tiny.write_csv(tmp_path / "rows.csv", tiny.rows(20))
    settings = RunSettings(model=sample["model"])
    assert choose_task(settings, Input(path, settings)).name == "classification"


def test_faults_name_their_place_and_remedy(sample, bert_folder, tmp_path):
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    with pytest.raises(finetune.FinetuneError, match=r"chats.jsonl, line 1: .* no chat template"):
        finetune.train(model=sample["model"], train=path, output=tmp_path / "run")
    with pytest.raises(finetune.FinetuneError, match=r"for decoder models.*--task masked-lm"):
        finetune.train(**sample | {"model": bert_folder}, output=tmp_path / "run")
    task = task_of(decoder(tokenizer=byte_level(TEMPLATES["no end"][0])))
    for row, fault in [
        ({"messages": CHAT[:2]}, "no answer"),
        ({"messages": [{"role": "user"}]}, "message 1"),
        ({"prompt": "a"}, "'completion'"),
    ]:
        with pytest.raises(finetune.FinetuneError, match=f"line 7: .*{fault}"):
            task.codec.encode([row | {"origin": "line 7"}])


def test_the_example_runs(sample, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", sample["model"], "--output", str(tmp_path), "--epochs", "1"])
    runpy.run_path(str(places.ROOT / "examples/causal_lm.py"))
    assert "perplexity" in capsys.readouterr().out


def tool_template(arguments):
    return "{{ tools | tojson }}" + template(
        "<s>{{ m.role }}\n{% set body %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        f"{arguments}{{% endfor %}}<turn>{{% endset %}}"
        "{% if m.role == 'assistant' and not m.hidden %}{% generation %}{{ body }}{% endgeneration %}"
        "{% else %}{{ body }}{% endif %}"
    )


TOOLS = [{"type": "function", "function": {"name": "paint"}}]
SHAREGPT = [("human", "a colour?"), ("gpt", "red"), ("human", "again"), ("function_call", "")]
SHAREGPT += [("observation", "done"), ("gpt", "blue sky")]


@pytest.mark.parametrize(
    "written", ["{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}", "{{ ' ' + c.function.arguments }}"]
)
def test_the_targets_of_a_file_are_those_that_transformers_marks(written, tmp_path):
    function = {"name": "paint", "arguments": '{"colour": "blue"}'}
    turns = [{"from": role, "value": text or json.dumps(function)} for role, text in SHAREGPT]
    turns[1]["weight"] = 0
    path = write_lines(tmp_path / "a.jsonl", [{"conversations": turns, "system": "be brief", "tools": TOOLS}])
    taken = function | {"arguments": {"colour": "blue"}} if "tojson" in written else function
    chat = [*CHAT[:2], CHAT[2] | {"hidden": True}, {"role": "user", "content": "again"}]
    chat += [{"role": "assistant", "content": "", "tool_calls": [{"function": taken}]}]
    chat += [{"role": "tool", "content": "done"}, CHAT[4]]
    tokenizer = byte_level(tool_template(written))
    theirs = tokenizer.apply_chat_template(chat, tools=TOOLS, return_dict=True, return_assistant_tokens_mask=True)
    codec = task_of(decoder("llama", tokenizer, max_position_embeddings=600)).codec
    by_script = {"messages": [CHAT[0], *turns], "tools": TOOLS}
    for rows in reading.read("causal-lm", path)[0], [by_script, by_script | {"label": False}]:
        (ours,) = codec.encode(rows)
        assert ours["input_ids"] == theirs["input_ids"]
        assert [int(label != -100) for label in ours["labels"]] == theirs["assistant_masks"]
        assert (
            tokenizer.decode(targets(ours)).replace("paint ", "paint") == 'paint{"colour": "blue"}<turn>blue sky<turn>'
        )


def test_the_commands_take_preference_pairs_of_messages(tmp_path):
    tokenizer, model = byte_level(TEMPLATES["own end of turn"][0]), tmp_path / "model"
    decoder("llama", tokenizer, vocab_size=len(tokenizer)).upstream.transformer.save_pretrained(model)
    tokenizer.save_pretrained(model)
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": CHAT[:4], "chosen": CHAT[4:], "rejected": CHAT[2:3]}])
    options = {"task": "causal-lm", "epochs": 40, "lr": 0.03, "eval_steps": 40}
    finetune.train(model=model, train=pairs, dev=pairs, output=tmp_path / "run", **options)
    assert "Only the chosen answers" in (tmp_path / "run/log.out").read_text()
    predictor = finetune.load(tmp_path / "run")
    weighted = write_lines(tmp_path / "chats.jsonl", [{"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}])
    lists = write_lines(tmp_path / "lists.jsonl", [{"prompt": CHAT[:4], "completion": CHAT[4:]}])
    for path in pairs, weighted, lists:
        assert predictor.predict_file(path) == [{"text": "blue sky"}]
        assert predictor.evaluate(path)["perplexity"] < 1.3


def test_a_paused_run_of_the_release_goes_on_learning_answers_of_weight_zero():
    tokenizer = byte_level(TEMPLATES["own end of turn"][0])
    model = decoder("llama", tokenizer, max_position_embeddings=600)
    model.upstream.earlier_encoding = True
    (example,) = task_of(model).codec.encode([{"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}])
    assert tokenizer.decode(targets(example)) == "red<turn>blue sky<turn>"
