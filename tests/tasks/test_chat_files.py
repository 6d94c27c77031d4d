"""Chats and preference pairs in the layouts that tools write. No model is needed."""

import csv
import json
import random

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import reading

import finetune
from finetune.errors import FinetuneError
from finetune.reading.earlier import reading_as_earlier

ITEMS = ("kettle", "lamp", "chair", "printer", "jacket", "blender")
GOOD, BAD = "Yes, it ships today.", "Go away and look for yourself."


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def asked(item):
    return f"Is the {item} in stock?"


def exchange(item, answer=GOOD):
    return [say("user", asked(item)), say("assistant", answer)]


@pytest.fixture
def write(tmp_path):
    def write(rows, kind="jsonl"):
        path = tmp_path / f"rows.{kind}"
        if kind == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        elif kind == "json":
            path.write_text(json.dumps(rows, indent=1))
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                cells = ([each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows)
                csv.writer(file).writerows([rows[0], *cells])
        return str(path)

    return write


def learnt(data, task="causal-lm", known=None, **options):
    rows, _ = reading.read(task, data, known, **options)
    return [{key: value for key, value in row.items() if value and key != "origin"} for row in rows]


def random_chats(seed):
    """As they should be read. Each has one answer to learn, or a call and the answer after it."""
    draw = random.Random(seed)
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": kind}}}}}
        for name, key, kind in [("weather", "city", "string"), ("count", "n", "integer")]
    ]

    def text():
        return " ".join(draw.choices(["it's", '"so"', "a, b", "{x}", "[1]", "北京", "one\ntwo", "} {", "null"], k=4))

    rows = []
    for number in range(6):
        chat = [say("system", text())] * draw.randint(0, 1)
        for _ in range(draw.randint(0, 2)):
            chat += [say("user", text()), say("assistant", text(), context_only=True)]
        chat.append(say("user", text()))
        if number % 3:
            made = call("weather", city=text()) if number % 3 == 1 else call("count", n=number)
            chat += [say("assistant", "", tool_calls=[made]), say("tool", text())]
        rows.append({"messages": [*chat, say("assistant", text())]} | ({"tools": tools} if number % 3 else {}))
    return rows


def as_openai(row):
    chat = [{key: value for key, value in each.items() if key != "context_only"} for each in row["messages"]]
    weights = [{"weight": 0} if "context_only" in each else {} for each in row["messages"]]
    return {"messages": [each | weight for each, weight in zip(chat, weights, strict=True)], "tools": row.get("tools")}


def as_parts_and_texts(row):
    def message(each):
        if "tool_calls" in each:
            function = each["tool_calls"][0]["function"]
            as_text = function | {"arguments": json.dumps(function["arguments"])}
            return say("assistant", None, tool_calls=[{"type": "function", "function": as_text}])
        first, space, rest = each["content"].partition(" ")
        parts = [{"type": "text", "text": text} for text in (first, space + rest)]
        return each | {"role": each["role"].replace("system", "developer"), "content": parts}

    return as_openai(row) | {"messages": list(map(message, as_openai(row)["messages"]))}


def as_legacy(row):
    def message(each):
        if "tool_calls" in each:
            return say("assistant", None, function_call=each["tool_calls"][0]["function"])
        return each | {"role": each["role"].replace("tool", "function")}

    functions = [each["function"] for each in row.get("tools", ())]
    return {"messages": list(map(message, as_openai(row)["messages"])), "functions": functions}


def as_sharegpt(row):
    def message(each):
        if "tool_calls" in each:
            return {"from": "function_call", "value": json.dumps(each["tool_calls"][0]["function"])}
        role = {"user": "human", "assistant": "gpt", "tool": "observation"}[each["role"]]
        return {"from": role, "value": each["content"]} | ({"weight": 0} if "context_only" in each else {})

    chat = row["messages"]
    return {
        "conversations": [message(each) for each in chat if each["role"] != "system"],
        "system": chat[0]["content"] if chat[0]["role"] == "system" else "",
        "tools": json.dumps([each["function"] for each in row.get("tools", ())]),
    }


def as_prompt_and_completion(row):
    chat = [{key: value for key, value in each.items() if key != "context_only"} for each in row["messages"]]
    end = max(place for place, each in enumerate(chat) if each["role"] == "user") + 1
    return {"prompt": chat[:end], "completion": chat[end:], "tools": row.get("tools")}


def as_implicit_pair(row):
    prompt, completion, tools = as_prompt_and_completion(row).values()
    return {"rejected": [*prompt, say("assistant", BAD)], "chosen": prompt + completion, "tools": tools}


def as_openai_pair(row):
    prompt, completion, tools = as_prompt_and_completion(row).values()
    request = {"messages": prompt, "tools": tools or []}
    return {"input": request, "preferred_output": completion, "non_preferred_output": [say("assistant", BAD)]}


LAYOUTS = [
    *(as_openai, as_parts_and_texts, as_legacy, as_sharegpt),
    *(as_prompt_and_completion, as_implicit_pair, as_openai_pair),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usual("0-")
def test_the_same_chats_give_the_same_rows_in_every_layout_and_format(layout, seed, write, tmp_path):
    expected = random_chats(seed)
    rows = list(map(layout, expected))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), structs := tmp_path / "structs.parquet")
    frame = pandas.read_parquet(structs)
    frame.to_csv(tmp_path / "numpy.csv", index=False)
    pandas.DataFrame(rows).to_csv(tmp_path / "python.csv", index=False)
    files = [
        structs,
        tmp_path / "numpy.csv",
        tmp_path / "python.csv",
        *(write(rows, k) for k in ("jsonl", "json", "csv")),
    ]
    for data in [*files, frame, datasets.Dataset.from_list(rows), rows]:
        assert learnt(data) == expected, data
        assert finetune.inspect(data)["task"] == ("preference" if "_pair" in layout.__name__ else "causal-lm"), data


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="datasets 4 has no such feature")
def test_parquet_with_json_features_keeps_texts_and_true_nulls(tmp_path):
    chat = [say("user", "12"), say("assistant", "", tool_calls=[call("f", a=None, b=1)])]
    whole = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list([{"messages": chat}], features=whole).to_parquet(tmp_path / "whole.parquet")
    assert learnt(tmp_path / "whole.parquet") == [{"messages": chat}]
    inner = datasets.Features(messages=datasets.List({"role": datasets.Value("string"), "content": datasets.Json()}))
    mixed = [say("user", asked("lamp")), say("assistant", [{"type": "text", "text": GOOD}])]
    datasets.Dataset.from_list([{"messages": mixed}], features=inner).to_parquet(tmp_path / "inner.parquet")
    assert learnt(tmp_path / "inner.parquet") == [{"messages": exchange("lamp")}]
    with reading_as_earlier(True):
        assert learnt(tmp_path / "inner.parquet")[0]["messages"][0]["content"] == json.dumps(asked("lamp"))


def test_calls_in_a_row_belong_to_one_answer(write):
    turns = [("Human", "hi"), ("GPT", "wait"), *(("function_call", json.dumps({"name": name})) for name in "fg")]
    path = write([{"conversations": [{"from": role, "value": text} for role, text in turns]}], "json")
    assert learnt(path) == [
        {"messages": [say("user", "hi"), say("assistant", "wait", tool_calls=[call("f"), call("g")])]}
    ]


def test_chats_with_nothing_to_learn_are_counted_and_still_predicted(write):
    picture = [say("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), say("assistant", GOOD)]
    unwanted = [say("user", "hi"), say("assistant", BAD, weight=0)]
    chats = [exchange("lamp"), unwanted, [say("user", "hi")], picture]
    report = finetune.inspect(write([{"messages": each} for each in chats]))
    assert report["rows"] == 1
    assert "2 rows with no assistant's answer to learn (lines 2, 3) and 1 row with an image" in report["warnings"][0]
    known = {"form": "chat", "source": ["messages"], "target": None}
    with pytest.raises(FinetuneError, match=r"line 4: message 1 has a part of the type 'image_url'"):
        reading.inputs("causal-lm", write([{"messages": each} for each in chats]), known)
    assert (
        len(reading.inputs("causal-lm", write([{"messages": each, "label": False} for each in chats[:3]]), known)) == 3
    )


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"messages": [say("user", "hi")]}, "nothing to learn from, only 1 row with no assistant's answer"),
        ({"messages": [say("user", "hi"), {"role": "assistant"}]}, "line 1: message 2 needs"),
        ({"messages": [say("user", "hi"), say("assistant", "a", weight=0.5)]}, "line 1: message 2 has the weight 0.5"),
        ({"messages": [say("user", "a"), say("assistant", "", function_call={"name": "f", "arguments": "{"})]}, "JSON"),
        ({"messages": exchange("lamp"), "tools": "a hammer"}, "line 1: the tools must be"),
        ({"conversations": [{"from": "Ann", "value": "hi"}]}, "line 1: message 1 is from 'Ann'"),
        ({"messages": exchange("<image>"), "image": "a.png"}, "1 row with an image"),
        ({"chosen": GOOD, "rejected": BAD}, "preference pairs.* add a column 'prompt'"),
    ],
)
def test_inspect_refuses_what_no_model_could_learn(row, fault, write):
    with pytest.raises(FinetuneError, match=fault):
        finetune.inspect(write([row]))


@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", "TRUE", "FALSE"),
        ("label", 1, 0),
        ("kto_tag", "desirable", "undesirable"),
        ("feedback", "thumbs up", "thumbs-down"),
        ("rating", 1, -1),
        ("is_rejected", False, True),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_an_answer_that_is_marked_bad_is_never_a_target(column, good, bad, kind, write):
    marked = [(item, *each) for item in ITEMS for each in [(GOOD, good), (BAD, bad)]]
    chats = write([{"messages": exchange(item, answer), column: mark} for item, answer, mark in marked], kind)
    assert learnt(chats) == [{"messages": exchange(item)} for item in ITEMS]
    assert f"left out 6 rows with an answer that '{column}' marks as bad" in str(finetune.inspect(chats)["warnings"])
    texts = write([{"prompt": asked(item), "completion": answer, column: mark} for item, answer, mark in marked], kind)
    assert learnt(texts) == [{"prompt": asked(item), "completion": GOOD} for item in ITEMS]
    assert learnt(texts, "seq2seq") == [{"source": asked(item), "target": GOOD} for item in ITEMS]
    assert learnt(texts, "masked-lm", text_column="completion") == [{"text": GOOD}] * 6
    assert finetune.inspect(texts)["task"] == "causal-lm"


def test_classes_are_no_marks(write):
    assert len(learnt(write([{"text": asked(item), "label": n % 2} for n, item in enumerate(ITEMS)]), "masked-lm")) == 6
    assert len(learnt(write([{"messages": exchange(item), "label": n} for n, item in enumerate(ITEMS)]))) == 6
    with pytest.raises(FinetuneError, match="line 3: 'label' marks answers as good or bad, but here it is 'so-so'"):
        learnt(write([{"messages": exchange("lamp"), "label": mark} for mark in ("good", "bad", "so-so")]))


TEXT_PAIRS = {
    "plain": lambda q: {"prompt": q, "chosen": GOOD, "rejected": BAD},
    "implicit": lambda q: {"chosen": f"{q} {GOOD}", "rejected": f"{q} Yesterday, maybe."},
    "prompt repeated": lambda q: {"prompt": q, "chosen": f"{q} {GOOD}", "rejected": f"{q} {BAD}"},
    "alpaca": lambda q: {"instruction": q, "input": "", "output": BAD, "rejected": BAD, "chosen": GOOD},
    "longer names": lambda q: {"source": "web", "Question": q, "Response Rejected": BAD, "chosenResponse": GOOD},
    "only the worse is named": lambda q: {"query": q, "response": GOOD, "rejected_response": BAD},
    "scored": lambda q: {"query": q, "preferred": GOOD, "dispreferred": BAD, "score": len(q) / 7},
}
CHAT_PAIRS = {
    "lists": lambda q: {
        "prompt": [say("user", q)],
        "chosen": [say("assistant", GOOD)],
        "rejected": [say("assistant", BAD)],
    },
    "texts after a chat": lambda q: {"messages": [say("user", q)], "chosen": GOOD, "rejected": BAD},
    "whole chats": lambda q: {
        "prompt": q,
        **{key: [say("user", q), say("assistant", text)] for key, text in [("chosen", GOOD), ("rejected", BAD)]},
    },
    "sharegpt": lambda q: {
        "conversations": [{"from": "human", "value": q}],
        **{key: {"from": "gpt", "value": text} for key, text in [("chosen", GOOD), ("rejected", BAD)]},
    },
}


@pytest.mark.parametrize("name", TEXT_PAIRS | CHAT_PAIRS)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_of_a_preference_pair_the_chosen_answer_is_learnt(name, kind, write):
    path = write([(TEXT_PAIRS | CHAT_PAIRS)[name](asked(item)) for item in ITEMS], kind)
    assert "holds preference pairs. Only the chosen" in str(finetune.inspect(path, task="causal-lm")["warnings"])
    known = reading.read("causal-lm", path)[1]
    prompts = reading.inputs("causal-lm", path, known)
    if name in TEXT_PAIRS:
        expected = [{"prompt": asked(item), "completion": GOOD} for item in ITEMS]
        assert prompts == [{"prompt": asked(item)} for item in ITEMS]
    else:
        expected = [{"messages": exchange(item)} for item in ITEMS]
        assert [row["messages"] for row in prompts] == [exchange(item)[:1] for item in ITEMS]
    assert learnt(path) == learnt(path, known=known) == expected
    assert learnt(path, "seq2seq") == [{"source": asked(item), "target": GOOD} for item in ITEMS]
    assert reading.inputs("seq2seq", path, known) == [{"source": asked(item)} for item in ITEMS]
    with pytest.raises(FinetuneError, match=r"holds preference pairs\. Use --task causal-lm"):
        learnt(path, "masked-lm")


@pytest.mark.parametrize("name", TEXT_PAIRS | CHAT_PAIRS)
def test_preference_pairs_choose_their_task_and_are_read_whole(name, write):
    path = write([(TEXT_PAIRS | CHAT_PAIRS)[name](asked(item)) for item in ITEMS], "csv")
    report, wanted = finetune.inspect(path), [asked("kettle"), GOOD, "Yesterday, maybe." if name == "implicit" else BAD]
    if name in CHAT_PAIRS:
        wanted = [[say(role, text)] for role, text in zip(("user", "assistant", "assistant"), wanted, strict=True)]
    assert report["task"] == "preference"
    assert [report["first_rows"][0][key] for key in ("prompt", "chosen", "rejected")] == wanted


def test_a_transcript_is_parted_at_its_last_answer(write):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Any lamps?\n\nAssistant:"
    path = write([{"chosen": f"{start} We have some.", "rejected": f"{start} We have no time."}])
    assert learnt(path) == [{"prompt": start, "completion": "We have some."}]


def test_a_stock_opening_is_no_prompt(write):
    rows = [{"ask": asked(item), "chosen": f"Let me see. {GOOD}", "rejected": f"Let me see. {BAD}"} for item in ITEMS]
    assert learnt(write(rows))[0] == {"prompt": asked("kettle"), "completion": f"Let me see. {GOOD}"}


@pytest.mark.parametrize("answers", [{"rejected": BAD}, {"response_a": BAD, "response_b": GOOD, "winner": "b"}])
def test_no_guess_falls_on_an_answer_that_may_be_rejected(answers, write):
    rows = [{"prompt": asked(item)} | {key: f"{text} {item}" for key, text in answers.items()} for item in ITEMS]
    with pytest.raises(FinetuneError, match="may hold rejected answers"):
        learnt(write(rows))


def test_a_damaged_first_cell_is_named_and_a_mark_is_no_answer(write):
    rows = [{"messages": exchange(item), "label": True} for item in ITEMS]
    with pytest.raises(FinetuneError, match="line 2: a chat must be"):
        finetune.inspect(write([{"messages": '[{"role": "us', "label": True}, *rows], "csv"))
    with pytest.raises(FinetuneError, match="Leave out --label-column"):
        learnt(write(rows), label_column="label")


def test_options_keep_their_meaning_on_preference_pairs(write):
    path = write([{"a": asked(item), "b": f"the {item} is new", "chosen": GOOD, "rejected": BAD} for item in ITEMS])
    with pytest.raises(FinetuneError, match="Give --text-column its name and --label-column chosen"):
        finetune.inspect(path)
    report = finetune.inspect(path, task="causal-lm", text_column="a", label_column="chosen")
    assert report["first_rows"][0]["completion"] == GOOD and "preference pairs" in str(report["warnings"])
    assert learnt(path, text_column="a")[0] == {"text": asked("kettle")}


@pytest.mark.parametrize(
    "more",
    [{"chosen": True, "rejected": False}, {"good": GOOD, "bad": BAD}, {"history": [{"from": "human", "value": "hi"}]}],
)
def test_a_file_to_classify_stays_one(more, write):
    path = write([{"text": asked(item), "label": "ab"[n % 2], **more} for n, item in enumerate(ITEMS)])
    assert finetune.inspect(path)["task"] == "classification"


def test_a_model_of_chats_is_scored_on_texts_as_it_is_asked(write):
    known = {"form": "chat", "source": ["prompt"], "target": "completion"}
    path = write([{"prompt": asked("lamp"), "completion": GOOD}])
    assert learnt(path, known=known) == [{"messages": exchange("lamp")}]


def test_json_to_write_is_no_chat(write):
    trip = json.dumps([{"from": "Oslo", "value": 3}])
    assert learnt(write([{"prompt": "a", "completion": trip}])) == [{"prompt": "a", "completion": trip}]


def test_seq2seq_refuses_a_chat_of_several_answers(write):
    with pytest.raises(FinetuneError, match=r"line 1: .* --task causal-lm"):
        learnt(write([{"messages": exchange("lamp") + exchange("chair")}]), "seq2seq")


def test_a_paused_run_of_the_release_keeps_its_rows(write):
    chat = [say("developer", "hi"), say("assistant", BAD, weight=0)]
    with reading_as_earlier(True):
        rows, decided = reading.read("causal-lm", write([{"messages": chat, "label": False, "system": "a"}]))
        assert rows[0]["messages"] == chat and decided == {"form": "chat", "source": ["messages"], "target": None}
        assert learnt(write([TEXT_PAIRS["plain"]("a b c")])) == [{"text": "a b c"}]
        assert learnt(write([{"prompt": "a", "completion": BAD, "label": False}])) == [
            {"prompt": "a", "completion": BAD}
        ]
        assert learnt(write([{"text": json.dumps(chat)}], "csv")) == [{"text": json.dumps(chat)}]


def test_models_of_the_release_read_their_files_as_before(write):
    known = {"form": "text", "source": ["prompt"], "target": None}
    assert learnt(write([CHAT_PAIRS["whole chats"]("a")]), known=known) == [{"text": "a"}]
    printed = json.dumps(exchange("lamp"))
    assert learnt(write([{"prompt": printed}]), known=known) == [{"text": printed}]


def test_chats_need_no_other_column_and_no_key(write):
    chats = [exchange(item) + exchange(item) * (item == "lamp") for item in ITEMS]
    wanted = [{"messages": chat} for chat in chats]
    assert learnt(write(chats)) == learnt(write(chats, "json")) == wanted
    assert finetune.inspect(write(wanted, "csv"))["rows"] == len(ITEMS)


def test_a_role_may_be_an_author_and_a_system_column_have_parts(write):
    chat = [{"author": each["role"], "content": each["content"]} for each in exchange("lamp")]
    rows = [{"system": [{"text": "Be brief."}], "messages": chat}]
    assert learnt(write(rows)) == [{"messages": [say("system", "Be brief."), *exchange("lamp")]}]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"status": "accepted"}, {"status": "rejected"}),
        ({"quality": "good"}, {"quality": "bad"}),
        ({"reward": 1.0}, {"reward": -1.0}),
        ({"metadata": {"label": True}}, {"metadata": {"label": False}}),
    ],
)
def test_marks_under_other_names(write, good, bad):
    rows = [{"messages": exchange("lamp"), **good}, {"messages": exchange("lamp", BAD), **bad}]
    assert learnt(write(rows)) == [{"messages": exchange("lamp")}]


def test_a_status_may_be_neither_good_nor_bad(write):
    rows = [{"messages": exchange("lamp"), "status": each} for each in ("approved", "rejected", "pending")]
    assert len(learnt(write(rows))) == 2


def test_doubts_about_a_history_and_a_nested_label(write):
    rows = [
        {"instruction": asked(item), "output": f"{GOOD} {item}", "history": [[item, "no"]], "meta": {"label": item[-1]}}
        for item in ITEMS
    ]
    (warning,) = finetune.inspect(write(rows), task="causal-lm")["warnings"]
    assert "'history' (more text), 'meta.label' (more answers or labels)" in warning


def test_the_error_for_a_translation_names_its_fields(write):
    path = write([{"id": n, "translation": {"en": asked(item), "de": item}} for n, item in enumerate(ITEMS)])
    with pytest.raises(FinetuneError, match=r"'translation\.en', 'translation\.de'"):
        learnt(path, "seq2seq")


def test_a_model_of_one_answer_of_a_pair_reads_it_again(write):
    path = write([{"chosen": f"{asked(item)} {GOOD}", "rejected": f"{asked(item)} {BAD}"} for item in ITEMS])
    rows, known = reading.read("masked-lm", path, text_column=("chosen",))
    assert reading.inputs("masked-lm", path, known) == [{"text": row["text"]} for row in rows]


def test_a_damaged_first_chat_is_named_and_hides_no_other():
    chat = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
    with pytest.raises(finetune.FinetuneError, match="row 1: message 1 needs a text"):
        finetune.inspect([{"conversations": [{"from": "human"}, chat[1]]}, {"conversations": chat}])
