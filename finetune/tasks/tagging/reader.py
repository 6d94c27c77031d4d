"""Reads the files of the tagging task into rows of `words` and `tags`, or of `text` and `spans`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from finetune.errors import FinetuneError
from finetune.notices import Notices, logger
from finetune.reading.column_names import folded
from finetune.reading.column_profiles import count_words
from finetune.reading.columns import find_columns, text_rows
from finetune.reading.earlier import is_earlier
from finetune.reading.formats.conll import Conll, Sentence
from finetune.reading.formats.dialects import parse_delimiter
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading, Sample, Stream, group_choice
from finetune.reading.storage import Rows, collect
from finetune.schema import Json, Row
from finetune.tasks.shared.label_names import as_published, label_names
from finetune.tasks.tagging.rows import parse_row, parse_span
from finetune.tasks.tagging.schemes import are_entity_tags, check_entity_tags, has_slips
from finetune.tasks.tagging.spellings import respellings
from finetune.tasks.tagging.tables import choices, from_table, is_table, sign_in
from finetune.tasks.tagging.word_rows import FEWEST_DOCUMENTS, WORD_NAMES
from heads.tags import ENTITY_TAG, scheme_of

_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_SAMPLED_LINES = 2000
_SAMPLED_SENTENCES = 500


class TaggingReader(Reader):
    unit = "texts"
    target = "tags"

    def recognise(self, sample: Sample) -> str | None:
        if is_table(sample.data, {}, labelled=True):
            return None if sample.table is None else sign_in(sample.table, sample.settings)
        file = sample.data.texts[0]
        conll = Conll(lambda: file.first_lines[:_SAMPLED_LINES], file.name)
        sentences = list(conll.sentences())
        if conll.is_conllu:
            return "it is a CoNLL-U file"
        if len(conll.columns) < 2 or _holds_texts(sentences):
            return None
        # A list of words that is sorted by class has empty lines too, but one class between them.
        mixed = sum(len({fields[-1] for fields in sentence.words}) > 1 for sentence in sentences)
        has_sentences = mixed >= 3 and 2 * mixed > len(sentences) and (conll.has_tabs or len(conll.columns) <= 4)
        has_entities = are_entity_tags(_column(sentences, -1))
        return "it has a word and its tag on each line" if has_sentences or has_entities else None

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        if len(data.settings.text_column or ()) > 1:
            raise FinetuneError("Tagging reads one text. Give --text-column one column.")
        if is_table(data, known, labelled):
            rows, decided = from_table(data, known, labelled)
        elif labelled or _is_conll(data, known):
            rows, decided = _from_conll(data, known, labelled)
        else:
            rows, decided = _from_texts(data, known)
        names = label_names(data.settings, {}) or known.get("names")
        if labelled and names:
            by_id = {str(number): name for number, name in enumerate(names)}
            rows = (_with_named_tags(row, by_id) for row in rows)
        decided["names"] = names  # in place, since the rows add to it
        return rows, decided

    def read(self, data: Input, known: Json) -> Reading:
        name, rows, decided, counts = super().read(data, known)
        trained = known.get("labels", ())
        changes: dict[str, str] = {}
        # A model that was built in a script remembers no file, and may have such tags as plain classes.
        if (trained or data.role == "train") and not is_earlier() and (changes := respellings(counts, trained)):
            shown = ", ".join(f"{tag!r} as {new!r}" for tag, new in islice(changes.items(), 3))
            logger.info("%s: the tags mark entities, so reading %s%s.", name, shown, ", ..." * (len(changes) > 3))
        if changes := changes or as_published(counts, known, name):
            rows = collect(_respelt(row, changes) for row in rows)
            counts = Counter(tag for row in rows for tag in self.labels_of(row))
        marks_entities = scheme_of(trained) != "plain" if trained else data.role == "train" and has_slips(counts)
        if marks_entities and not all(map(ENTITY_TAG.fullmatch, counts)):
            for row in rows:
                check_entity_tags(parse_row(row, 0, True, Notices()))
        return Reading(name, rows, decided | {"labels": sorted(counts)}, counts)

    def describe(self, reading: Reading) -> str:
        decided = reading.decided
        sentences = f", sentences by {decided['sentence']!r}" if decided.get("sentence") else ""
        return f"words in column {decided['words']!r}, tags in {decided['tags']!r}{sentences}"

    def check(self, reading: Reading) -> None:
        if len(reading.labels) < 2:
            raise FinetuneError(
                f"{reading.name} has only the tags {list(reading.labels)}. "
                "A tagger needs two or more; check --label-column."
            )
        if all(map(str.isdecimal, reading.labels)):
            logger.warning("The tags are numbers, so no entities are scored. --label-names gives them names.")

    def foresee_notices(self, rows: Rows, notices: Notices) -> None:
        for row in rows:
            parse_row(row, 0, True, notices)

    def labels_of(self, row: Row) -> Iterable[str]:
        return parse_row(row, 0, True, Notices()).tags or ()  # errors come now, and warnings with tokenizing

    def text_columns(self, decided: Json) -> Sequence[str]:
        # Words and raw text are equally good to predict from.
        name = decided.get("words", "text")
        return [] if folded(name) in (*WORD_NAMES, "text") or name.isdecimal() else [name]

    def split_key(self, row: Row) -> Row:
        has_entities = bool(row["spans"]) if "spans" in row else any(tag != "O" for tag in row["tags"])
        text = row["text"] if "text" in row else " ".join(row["words"])
        return {"text": text, "label": has_entities, "group": row.get("group")}


def _open_conll(data: Input) -> Iterator[Conll]:
    delimiter = None if data.settings.delimiter is None else parse_delimiter(data.settings.delimiter)
    return (Conll(file.lines, file.name, delimiter, data.settings.header) for file in data.texts)


def _from_conll(data: Input, known: Json, labelled: bool) -> Stream:
    if group_choice(data.settings, known):
        raise FinetuneError("--group-column is for JSON Lines. In a CoNLL file, mark documents with -DOCSTART-.")
    files = list(_open_conll(data))
    first, form = files[0], f"conll of {len(files[0].columns)} columns"
    if other := next((each for each in files if len(each.columns) != len(first.columns)), None):
        raise FinetuneError(f"{other.path} and {first.path} differ in their columns, and so cannot be read as one.")
    data.format, data.columns = "CoNLL-U" if first.is_conllu else "CoNLL", first.columns
    source, target = choices(data, known, form)
    words, tags = first.word_column(source), first.tag_column(target) if labelled else None
    _check_columns(first, words, tags)
    if data.role == "train" and source is None and len(first.columns) > 2 and not is_earlier():
        _refuse_sentence_numbers(first, words)

    def sentences() -> Iterator[tuple[int, Sentence]]:
        return ((number, sentence) for number, file in enumerate(files) for sentence in file.sentences())

    has_documents = not known and len({(number, each.document) for number, each in sentences()}) >= FEWEST_DOCUMENTS

    def rows() -> Iterator[Row]:
        for number, sentence in sentences():
            row: Row = {"words": [fields[words] for fields in sentence.words]}
            row["origin"] = f"{files[number].path}, line {sentence.line}"
            if tags is None:
                row["cells"] = {}  # a prediction holds its words
            else:
                row["tags"] = [fields[tags].strip() for fields in sentence.words]
            yield row | ({"group": f"{number}.{sentence.document}"} if has_documents else {})

    return rows(), {"format": form, "words": str(words + 1), "tags": None if tags is None else str(tags + 1)}


def _check_columns(conll: Conll, words: int, tags: int | None) -> None:
    if words == tags:
        raise FinetuneError(
            f"{conll.path} has no column of tags beside its words. Put a tab or a space between a word and its tag, "
            "or check --text-column, --label-column and --delimiter."
        )
    found = _column(list(islice(conll.sentences(), _SAMPLED_SENTENCES)), words)
    if sum(word.count(" ") for word in found) > len(found):
        raise FinetuneError(
            f"Column {words + 1} of {conll.path} holds texts, but tagging needs one word on each line. "
            "Check --task and --text-column, or give texts and their spans as JSON Lines."
        )
    if are_entity_tags(found):
        raise FinetuneError(
            f"Column {words + 1} of {conll.path} holds tags, such as {max(set(found), key=len)!r}, where the words "
            "should be. Give the words' column with --text-column and the tags' with --label-column."
        )


def _refuse_sentence_numbers(conll: Conll, words: int) -> None:
    if all(map(str.isdecimal, _column(list(islice(conll.sentences(), _SAMPLED_SENTENCES)), words))):
        raise FinetuneError(
            f"Column {words + 1} of {conll.path} holds numbers where the words should be. If they number the "
            "sentences, put tabs between the columns, and name them sentence, word and tag in a first line. "
            "Otherwise give --text-column."
        )


def _is_conll(data: Input, known: Json) -> bool:
    """Whether a file to predict has a word on each line, and not a text."""
    if data.suffix in _CONLL_SUFFIXES:
        return True
    try:
        conll = next(_open_conll(data))
        sentences = list(islice(conll.sentences(), _SAMPLED_SENTENCES))
    except FinetuneError:
        return False
    if conll.is_conllu or _holds_texts(sentences):
        return conll.is_conllu
    last = _column(sentences, -1)
    if len(conll.columns) > 1 and (are_entity_tags(last) or set(last) <= set(known.get("labels", ()))):
        return True
    if conll.has_tabs and data.suffix != ".tsv":
        return True
    # Sentences can have equally many words by chance, so columns between spaces must end in tags.
    has_sentences = 1 < len(sentences) < len(last)
    return has_sentences and (len(conll.columns) == 1 or conll.has_tabs or _are_capitals(last))


def _from_texts(data: Input, known: Json) -> Stream:
    settings = data.settings
    names = ["text", *([known["words"]] if known.get("format") == "json" else [])]
    first_line = folded(data.texts[0].start.lstrip().partition("\n")[0])
    has_names = any(folded(name) in re.split(r'"?\s*[,;\t]\s*"?|"', first_line) for name in names)
    has_columns = settings.text_column or settings.delimiter or settings.header or data.suffix in (".csv", ".tsv")
    if has_columns or (has_names and settings.header is None):
        table = data.table(*names)
        columns = find_columns(table, text=settings.text_column, need_label=False)
        if len(columns.text) > 1:
            raise FinetuneError(f"{table.path} has two columns of text. Choose one with --text-column.")
        return text_rows(table, columns), {"words": columns.text[0]}
    return ({"text": line, "cells": {"text": line}} for file in data.texts for line in file.lines()), {"words": "1"}


def _column(sentences: Sequence[Sentence], index: int) -> list[str]:
    return [fields[index] for sentence in sentences for fields in sentence.words]


def _holds_texts(sentences: Sequence[Sentence]) -> bool:
    lines = [fields for sentence in sentences for fields in sentence.words]
    texts = sum(any(" " in value.strip() for value in fields) for fields in lines)
    texts += sum(len(fields) == 1 and count_words(fields[0]) > 3 for fields in lines)  # in a script without spaces
    return 10 * texts > len(lines)


def _are_capitals(values: Sequence[str]) -> bool:
    cases = Counter(value.isupper() for value in values if value.lower() != value.upper())
    return cases[True] > len(values) / 2 and not cases[False]


def _respelt(row: Row, changes: Mapping[str, str]) -> Row:
    if "tags" in row:
        return row | {"tags": [changes.get(str(tag).strip(), tag) for tag in row["tags"]]}
    spans = filter(None, map(parse_span, row["spans"]))
    return row | {"spans": [[start, end, changes.get(f"B-{name}", f"B-{name}")[2:]] for start, end, name in spans]}


def _with_named_tags(row: Row, by_id: Mapping[str, str]) -> Row:
    if not isinstance(row.get("tags"), list):
        return row
    tags = [by_id.get(str(tag), tag) for tag in row["tags"]]
    if strays := [tag for tag in tags if str(tag).isdecimal() and tag not in by_id.values()]:
        raise FinetuneError(
            f"{row['origin']}: --label-names has no line for the tag {strays[0]}. "
            f"Its ids go from 0 to {len(by_id) - 1}."
        )
    return row | {"tags": tags}
