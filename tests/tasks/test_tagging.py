import itertools
import json
import logging
import math
import random
import runpy
import sys
from collections import Counter

import places
import pytest
import reading
import tiny
import torch
import transformers
from seqeval import metrics as seqeval
from task_samples.tagging import sentences, write_conll
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import finetune
from evaluators.tagging import TaggingEvaluator, entities_of
from finetune.cli import main
from finetune.data.batching import Batcher
from finetune.errors import FinetuneError
from finetune.notices import Notices
from finetune.prediction.predictor import Predictor
from finetune.settings.options import RunSettings
from finetune.tasks.retraining import keep_earlier_head
from finetune.tasks.shared.windows import best_parts, cut_windows
from finetune.tasks.spec import BUILT_IN
from finetune.tasks.tagging.confidence import Chances, joins_of
from finetune.tasks.tagging.model import TaggingTask
from finetune.tasks.tagging.rows import parse_row
from finetune.tasks.tagging.schemes import in_scheme, scheme_in
from finetune.tasks.tagging.windows import WordWindows
from heads.layout import padded_view
from heads.tagging import TaggingHead
from heads.tags import SCHEMES

TAGS = ["O", "B-animal", "I-animal", "B-colour", "I-colour"]
HEADS = [{}, {"body": "lstm"}, {"crf": True}, {"body": "lstm", "crf": True}]


def tagger(max_length=10, **options):
    upstream = finetune.Upstream(tiny.transformer(), tiny.tokenizer(), max_length=max_length)
    return finetune.Model(upstream, TaggingHead(tiny.HIDDEN, TAGS, body_size=8, dropout=0.0, **options))


def oracle(tags_by_word, tags=TAGS, max_length=10):
    """A tagger without layers, which reads each word's tag off its token."""
    model = tagger(max_length)
    model[-1] = head = TaggingHead(tiny.HIDDEN, tags)
    model.upstream.transformer.encoder.layer = torch.nn.ModuleList()
    with torch.no_grad():
        embeddings = model.upstream.transformer.embeddings
        embeddings.position_embeddings.weight.zero_()
        embeddings.token_type_embeddings.weight.zero_()
        ids = torch.tensor([head.tags.index(tags_by_word.get(word, tags[0])) for word in tiny.VOCABULARY])
        embeddings.word_embeddings.weight.copy_(torch.eye(tiny.HIDDEN)[ids])
        head.classifier.weight.copy_(torch.eye(tiny.HIDDEN)[: len(head.tags)])
        head.classifier.bias.zero_()
    return Predictor(model)


TRUTH = {"very": "B-animal"} | dict.fromkeys(tiny.WORDS["animal"], "I-animal")
TRUTH |= dict.fromkeys(tiny.WORDS["colour"], "B-colour")


def document(count, seed=0):
    rows = sentences(count, seed)
    return {key: [value for row in rows for value in row[key]] for key in ("words", "tags")}


def read(tmp_path, content, name="data.txt", labelled=True, **options):
    if not isinstance(content, str):
        content = "\n".join(map(json.dumps, content))
    (tmp_path / name).write_text(content, encoding="utf-8")
    path = tmp_path / name
    return reading.read("tagging", path, **options)[0] if labelled else reading.inputs("tagging", path, **options)


@pytest.fixture
def warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("finetune").addHandler(handler)
    yield messages
    logging.getLogger("finetune").removeHandler(handler)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_scores_equal_seqevals_also_on_ill_formed_tags(prefixes):
    draw, tags = random.Random(0), ["O", "O", *(f"{p}-{kind}" for p in prefixes for kind in ("A", "B", "x-y"))]
    for _ in range(5):
        references = [draw.choices(tags, k=draw.randint(1, 12)) for _ in range(30)]
        predictions = [[tag if draw.random() < 0.7 else draw.choice(tags) for tag in each] for each in references]
        scores = TaggingEvaluator().evaluate(predictions, references)
        report = seqeval.classification_report(references, predictions, output_dict=True)
        for name, found in {"micro avg": scores, **scores["per_class"]}.items():
            expected = [report[name][key] for key in ("f1-score", "precision", "recall")]
            assert [found[key] for key in ("f1", "precision", "recall")] == pytest.approx(expected)
        assert scores["f1_macro"] == pytest.approx(report["macro avg"]["f1-score"])
        assert scores["accuracy"] == pytest.approx(seqeval.accuracy_score(references, predictions))
        assert next(iter(scores)) == "f1"


@pytest.mark.parametrize(
    ("scheme", "written"),
    [
        ("iob1", "I-A I-A I-A B-A I-B O I-B"),
        ("iob2", "B-A I-A I-A B-A B-B O B-B"),
        ("bioes", "B-A I-A E-A S-A S-B O S-B"),
        ("bilou", "B-A I-A L-A U-A U-B O U-B"),
        ("bmes", "B-A M-A E-A S-A S-B O S-B"),
    ],
)
def test_schemes_are_told_apart_and_converted(scheme, written):
    tags = written.split()
    assert scheme_in(lambda: [parse_row({"words": tags, "tags": tags}, 1, True, Notices())]) == scheme
    assert entities_of(tags) == [("A", 0, 3), ("A", 3, 4), ("B", 4, 5), ("B", 6, 7)]
    assert in_scheme(["B-A", "I-A", "I-A", "B-A", "I-B", "O", "I-B"], scheme) == tags


@pytest.mark.parametrize("scheme", [*SCHEMES, "plain"])
def test_the_crf_and_decoding_equal_brute_force(scheme):
    torch.manual_seed(0)
    single = SCHEMES.get(scheme, "B")[-1]
    head, without_crf = (
        TaggingHead(4, ["O", f"{single}-A", f"{single}-B"], scheme=scheme, crf=crf) for crf in (True, False)
    )
    for weight in head.crf.parameters():
        torch.nn.init.normal_(weight)
    start, step, end = (weight.tolist() for weight in (head.crf.start, head.crf.step, head.crf.end))
    lengths, emissions = [3, 1, 2], 3 * torch.randn(3, 3, len(head.tags))
    labels, expected = torch.full((3, 3), -100), []
    for row, length in enumerate(lengths):
        named = {p: [head.tags[i] for i in p] for p in itertools.product(range(len(head.tags)), repeat=length)}
        paths = [path for path, tags in named.items() if in_scheme(tags, scheme) == tags]
        emitted = torch.stack([emissions[row, range(length), path].sum() for path in paths])
        moves = [start[p[0]] + sum(step[a][b] for a, b in itertools.pairwise(p)) + end[p[-1]] for p in paths]
        scores = emitted + torch.tensor(moves)
        assert head.decode(emissions[row, :length]) == named[paths[scores.argmax()]]
        assert without_crf.decode(emissions[row, :length]) == named[paths[emitted.argmax()]]
        known = min(length, 2)  # the third word's label is ignored
        labels[row, :known] = torch.tensor(paths[-1][:known])
        agreeing = [path[:known] == paths[-1][:known] for path in paths]
        expected.append([scores.logsumexp(0), scores.logsumexp(0) - scores[agreeing].logsumexp(0)])
    mask, uncut = torch.arange(3) < torch.tensor(lengths)[:, None], torch.zeros(3, 2, dtype=torch.bool)
    found = [head.crf.log_partition(emissions, mask, uncut).float(), head.crf(emissions, labels, mask, uncut)]
    torch.testing.assert_close(torch.stack(found, 1), torch.tensor(expected))


@pytest.mark.parametrize("options", HEADS)
def test_no_split_or_padding_of_a_batch_changes_the_gradient(options):
    model = tagger(**options)
    model.metadata["window_overlap"] = 0  # so that windows start inside entities
    batcher = Batcher(model, TaggingTask(model).codec.encode)
    rows = [*sentences(3), document(5)]
    examples = batcher.encode(rows)

    def gradient(groups, view=dict):
        model.zero_grad()
        batches = [batcher.collate(group) for group in groups]
        assert sum(batch.targets for batch in batches) == sum(len(row["words"]) for row in rows)
        sum(model(view(batch.features))[0] * batch.targets for batch in batches).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])

    whole = gradient([examples])
    assert whole.isfinite().all()
    torch.testing.assert_close(gradient([[example] for example in examples]), whole, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gradient([examples], padded_view), whole, atol=1e-4, rtol=1e-4)


def test_each_token_belongs_to_the_window_where_it_has_most_context():
    for count, size, overlap in itertools.product((1, 8, 9, 30), (3, 8), (0, 1, 2)):
        windows = cut_windows(count, size, overlap)
        parts = best_parts(windows)
        assert [token for part in parts for token in part] == list(range(count))
        for window, part in zip(windows, parts, strict=True):
            for token in part:
                context = [min(token - each.start, each.stop - 1 - token) for each in (window, *windows)]
                assert context[0] == max(context) >= 0


def test_a_sentence_beyond_the_length_limit_has_a_tag_for_each_word_and_its_tail_counts():
    predictor, row = oracle(TRUTH), document(8)
    assert len(row["words"]) > 30
    assert predictor.predict([row["words"]])[0]["tags"] == row["tags"]
    entities = len(entities_of(row["tags"]))
    missed = {"words": [*row["words"], "the"], "tags": [*row["tags"], "B-colour"]}
    scores = predictor.evaluate([missed, row])
    assert (scores["precision"], scores["recall"]) == (1, pytest.approx(2 * entities / (2 * entities + 1)))


def test_a_20000_token_document_goes_through_in_small_batches():
    predictor, row = oracle(TRUTH, max_length=64), document(3400)
    assert len(row["words"]) > 20_000
    tokens = []
    predictor.model.upstream.register_forward_pre_hook(lambda _, given: tokens.append(given[0]["input_ids"].numel()))
    assert predictor.predict([" ".join(row["words"])])[0]["tags"] == row["tags"]
    assert predictor.evaluate([row])["f1"] == 1
    assert max(tokens) <= 2048


def test_scoring_and_predicting_give_the_same_tags_across_windows(tmp_path):
    predictor, rows = Predictor(tagger(body="lstm", crf=True), batch_size=3), [document(9), document(7, seed=1)]
    predictor.evaluate(rows, save_predictions=tmp_path / "saved")
    saved = [json.loads(line) for line in (tmp_path / "saved").read_text().splitlines()]
    assert [each["reference"] for each in saved] == [row["tags"] for row in rows]
    assert [each["prediction"] for each in saved] == [record["tags"] for record in predictor.predict(rows)]
    assert [each["words"] for each in saved] == [row["words"] for row in rows]


def subword_tokenizer(kind):
    special = {"special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    if kind == "wordpiece":
        backend, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**special)
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind == "byte-level":
        backend = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **special)
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        backend, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **special)
        backend.normalizer, backend.pre_tokenizer = normalizers.Nmt(), pre_tokenizers.Metaspace()
    backend.train_from_iterator(["the red cat and the blue dog"] * 3, trainer)
    backend.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")


@pytest.mark.parametrize("kind", ["wordpiece", "byte-level", "sentencepiece"])
def test_words_keep_their_own_subwords_after_words_that_the_tokenizer_drops(kind):
    tokenizer = subword_tokenizer(kind)
    cutter = WordWindows(finetune.Upstream(tiny.transformer(), tokenizer, max_length=12), None)
    words = ["red", "\u200b", "catdog", "\u00ad", "", "blue", "cat" * 30, "\ud83d", "dog"]
    found = [
        window.example["input_ids"][position]
        for window in cutter.cut([words])[0]
        for position in window.example["word_positions"][window.judged_part]
    ]
    assert len(found) == len(words)
    for place in (0, 2, 5, 6, 8):
        in_a_sentence = tokenizer(f"the {words[place]}", add_special_tokens=False)
        assert found[place] == in_a_sentence["input_ids"][in_a_sentence.word_ids().index(1)]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("crf", [False, True])
def test_an_entitys_score_is_the_probability_of_all_sequences_that_have_it(scheme, crf):
    torch.manual_seed(0)
    head = TaggingHead(4, ["O", *(f"{SCHEMES[scheme][-1]}-{kind}" for kind in "AB")], scheme=scheme, crf=crf)
    for weight in head.parameters():
        torch.nn.init.normal_(weight)
    scores, (start, step, end) = 2 * torch.randn(3, len(head.tags)).numpy(), head.transitions
    weights = {
        path: math.exp(start[path[0]] + step[path[:-1], path[1:]].sum() + end[path[-1]] + scores[range(3), path].sum())
        for path in itertools.product(range(len(head.tags)), repeat=3)
    }
    expected, total = Counter(), sum(weights.values())
    for path, weight in weights.items():
        expected.update(dict.fromkeys(entities_of([head.tags[i] for i in path]), weight / total))
    chances = Chances(scores, head.transitions)
    found = chances.of_entities(list(expected), head.tags, joins_of(head.tags))
    assert found == pytest.approx(list(expected.values()), abs=1e-5)
    words = [sum(weight for path, weight in weights.items() if path[word] == 1) / total for word in range(3)]
    assert chances.of_tags([1, 1, 1]) == pytest.approx(words, abs=1e-5)


def test_windows_do_not_change_an_entitys_score():
    words = document(8)["words"]
    cut, whole = (oracle(TRUTH, max_length=length).predict([words])[0]["entities"] for length in (10, 64))
    assert [each["score"] for each in cut] == pytest.approx([each["score"] for each in whole], abs=1e-5)


def test_tags_in_another_spelling_score_as_seqeval_scores_the_clean_ones(tmp_path):
    rows, predictor = sentences(12), oracle(TRUTH | {"red": "O", "cat": "B-colour"})
    expected = seqeval.f1_score([row["tags"] for row in rows], [each["tags"] for each in predictor.predict(rows)])
    odd = [
        row | {"tags": [f"{tag[2:].upper()}_{tag[0]}" if tag != "O" else "o" for tag in row["tags"]]} for row in rows
    ]
    assert 0 < expected < 1
    for data in (odd, write_conll(tmp_path / "odd.conll", odd)):
        assert predictor.evaluate(data)["f1"] == pytest.approx(expected)


def test_a_model_whose_classes_are_such_tags_keeps_them(tmp_path):
    predictor = oracle({"very": "B_x", "cat": "I_x"}, ["O", "B_x", "I_x"])
    path = write_conll(tmp_path / "old.conll", [{"words": ["a", "very", "cat"], "tags": ["O", "B_x", "I_x"]}])
    assert predictor.evaluate(path)["accuracy"] == 1
    predictor.model.metadata["columns"] = {"labels": ["B_x", "I_x", "O"], "words": "1"}
    assert predictor.evaluate(path)["accuracy"] == 1


def test_a_trained_head_keeps_its_rows_for_tags_that_it_spells_otherwise(tmp_path):
    earlier, model = tagger(), tagger()
    earlier[-1] = TaggingHead(tiny.HIDDEN, ["I_colour", "B_colour", "I_animal", "B_animal", "O"])
    earlier.save(tmp_path / "old")
    keep_earlier_head(model, RunSettings(model=str(tmp_path / "old")), "", None)
    assert model.head.tags == TAGS[::-1]
    torch.testing.assert_close(model.head.classifier.weight, earlier.head.classifier.weight)


def test_raw_text_gives_entities_with_character_offsets():
    text = " 東京 🙂 the very  cat,\tred."
    entities = [record["entities"] for record in oracle(TRUTH).predict([text, "", ["", "red"], []])]
    animal = {"label": "animal", "start": text.index("very"), "end": text.index(","), "text": "very  cat"}
    colour = {"label": "colour", "start": text.index("red"), "end": len(text) - 1, "text": "red"}
    assert all(0.9 < each.pop("score") < 1 for found in entities for each in found)
    assert entities == [[animal, colour], [], [colour | {"start": 1, "end": 2}], []]


def test_plain_tags_are_scored_by_accuracy():
    predictor = oracle({"cat": "NOUN"}, ["DET", "NOUN"])
    scores = predictor.evaluate([{"words": ["the", "cat", "dog"], "tags": ["DET", "NOUN", "NOUN"]}])
    assert next(iter(scores.items())) == ("accuracy", pytest.approx(2 / 3)) and "f1" not in scores
    assert predictor.predict(["a cat"]) == [
        {"words": ["a", "cat"], "tags": ["DET", "NOUN"], "offsets": [[0, 1], [2, 5]]}
    ]


def test_an_unseen_tag_is_named_and_counts_as_missed(warnings):
    scores = oracle(TRUTH).evaluate(
        [{"words": ["red", "one"], "tags": ["B-colour", "B-number"], "origin": "f, line 7"}]
    )
    assert scores["recall"] == 0.5 and scores["per_class"]["number"]["support"] == 1
    assert any("'B-number'" in message and "f, line 7" in message for message in warnings)


def test_misaligned_and_overlapping_spans_are_reported(tmp_path, warnings):
    spans = [[0, 8, "animal"], [5, 8, "colour"], {"start": 10, "end": 12, "label": "colour"}, [8, 9, "colour"]]
    rows = read(tmp_path, [{"text": "one", "spans": []}, {"text": "very cat blue", "spans": spans}])
    assert oracle(TRUTH).evaluate(rows)["accuracy"] == 1
    for fault, place in (("moved", "'lu' at 10:12"), ("overlap", "'cat' at 5:8"), ("no word", "8:9")):
        assert any(fault in message and "line 2" in message and place in message for message in warnings)


CONLLU = "# newdoc\n# text = del #\n" + "".join(
    f"{number}\t{form}\t_\t{tag}\tx{tag}" + "\t_" * 5 + "\n"
    for number, form, tag in [("1-2", "del", "_"), (1, "de", "P"), (2, "el", "D"), (2.1, "es", "V"), (3, "#", "S")]
)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("-DOCSTART- -X- O\n\n# id = 1\n# N O\n#a N B-X\n\n\nb  V O\n", {}, ["#/O #a/B-X", "b/O"]),
        ('#\tO\n"\tO\n\t\n\tO\n\xa0\tB-X\r\nb\tO\t\n', {}, ['#/O "/O', "/O \xa0/B-X b/O"]),
        ("# id 7\tdomain=en\n1 a N O\n2 b V B-X\n", {"label_column": "3"}, ["a/N b/V"]),
        ("word\ttag\na\tO\nb\tB-X\n", {}, ["a/O b/B-X"]),
        (CONLLU, {}, ["de/P el/D #/S"]),
        (CONLLU, {"label_column": "XPOS"}, ["de/xP el/xD #/xS"]),
        ([{"tokens": ["a", "b"], "pos_tags": ["N", "V"], "ner_tags": ["O", "B-X"]}], {}, ["a/O b/B-X"]),
    ],
)
def test_files_of_words_are_read(tmp_path, content, options, expected):
    rows = read(tmp_path, content, **options)
    assert [" ".join(map("/".join, zip(row["words"], row["tags"], strict=True))) for row in rows] == expected
    assert [row["words"] for row in read(tmp_path, content, labelled=False)] == [row["words"] for row in rows]


def test_tag_ids_get_their_names(tmp_path):
    (tmp_path / "names").write_text("O\nB-X\n")
    assert (
        read(tmp_path, [{"words": ["a", "b"], "tags": [1, 0]}], label_names=tmp_path / "names")[0]["tags"][0] == "B-X"
    )
    with pytest.raises(FinetuneError, match=r"line 1.*tag 2"):
        read(tmp_path, [{"words": ["a"], "tags": [2]}], label_names=tmp_path / "names")


def test_files_to_predict_may_hold_texts_or_bare_words(tmp_path):
    assert read(tmp_path, "a cat\nthe dog\n", labelled=False) == [{"text": "a cat"}, {"text": "the dog"}]
    assert read(tmp_path, "id,text\n1,a cat\n", "new.csv", labelled=False) == [{"text": "a cat"}]
    assert [row["words"] for row in read(tmp_path, "a\n#cat\n\ndog\n", labelled=False)] == [["a", "#cat"], ["dog"]]


def test_the_hold_out_keeps_documents_whole(tmp_path):
    rows = read(tmp_path, "".join(f"-DOCSTART- O\n\na{i} O\n\nb{i} B-X\n\n" for i in range(12)))
    kept, held = ({row["words"][0][1:] for row in part} for part in BUILT_IN["tagging"].reader.hold_out(rows, 0.25, 0))
    assert held and not kept & held


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a O\nb\nc O\n", "line 2: 1 field"),
        ("a\nb\n", "no column of tags"),
        ("a whole long text\tgood\n", "holds texts"),
        ("a B-X\nb I-X\nc O\n\nd 0\n", "line 5: the word 'd' has the tag '0'"),
        ("a O\nb O\n", "two or more"),
        ([{"words": ["a", "b"], "tags": ["O"]}], "line 1: 2 words, but 1 tags"),
        ([{"words": ["a"], "classes": ["O"]}], "--label-column"),
        ("O a\nB-X b\nO c\n", "Column 1 .* holds tags.*--text-column"),
        ([{"text": "ab", "spans": [[1, 3, "X"]]}], "line 1: the span 1:3"),
        ([{"text": "a b", "spans": [{"start": 0, "end": 1, "label": "X", "text": "b"}]}], "holds 'a', not 'b'"),
    ],
)
def test_bad_files_are_refused_with_their_line(tmp_path, content, message):
    with pytest.raises(FinetuneError, match=message):
        read(tmp_path, content)
        TaggingTask.build(RunSettings(), reading.checked("tagging", tmp_path / "data.txt"))


@pytest.mark.parametrize(
    ("content", "claimed"),
    [
        ("a O\nb B-X\n", True),
        ("a\tD\nb\tN\n\n" * 3, True),
        (CONLLU, True),
        ('{"tokens": ["a", "b"], "ner_tags": [0, 1]}', True),
        ('{"text": "a b", "label": [[0, 1, "X"]]}', True),
        ('{"text": "a b", "labels": [0, 1, 2]}', False),
        ('{"text": "a b", "label": "good", "entities": [[0, 1, "X"]]}', False),
        ("a cat\tyes\nthe dog\tno\n\n" * 3, False),
        ("cat\tanimal\ndog\tanimal\n\nred\tcolour\nblue\tcolour\n\none\tnumber\n", False),
        ("text,label\na cat,1\n", False),
        ('{"text": ', False),
    ],
)
def test_only_files_that_leave_no_doubt_are_claimed(tmp_path, content, claimed):
    (tmp_path / "data").write_text(content)
    assert reading.is_claimed("tagging", tmp_path / "data") == claimed


@pytest.mark.parametrize(
    ("scheme", "flags"), [("iob2", []), ("iob1", ["--crf"]), ("bioes", ["--body", "lstm", "--crf"])]
)
@pytest.mark.usual("iob2", "iob1")
def test_a_tiny_model_learns_through_the_command_line(tmp_path, capsys, scheme, flags):
    def written(name, rows):
        return str(write_conll(tmp_path / name, [row | {"tags": in_scheme(row["tags"], scheme)} for row in rows]))

    train, test = written("train", [*sentences(40), document(20, 1)]), written("test", sentences(10, 2))
    model, run = str(tiny.save_pretrained(tmp_path / "model")), str(tmp_path / "run")
    options = ["--max-length", "12", "--window-overlap", "4", "--epochs", "10", "--eval-steps", "0"]
    options += ["--lr", "1e-2", "--head-lr", "5e-2"]
    assert main(["train", "--model", model, "--train", train, "--output", run, *options, *flags]) == 0
    capsys.readouterr()
    assert main(["evaluate", run, test, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["f1"] > 0.85
    assert main(["predict", run, test]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [record["words"] for record in records] == [row["words"] for row in sentences(10, 2)]
    assert all(in_scheme(record["tags"], scheme) == record["tags"] for record in records)
    assert finetune.load(run).model.metadata["window_overlap"] == 4


def test_the_example_runs(bert_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", str(bert_folder), "--output", str(tmp_path), "--epochs", "1"])
    runpy.run_path(str(places.ROOT / "examples/tagging.py"))
    assert "'f1'" in capsys.readouterr().out
