"""Reads the files of the tagging task into rows of `words` and `tags`, or of `text` and `spans`."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from finetune.data.columns import find_columns, text_rows
from finetune.data.conll import Conll, parse_conll
from finetune.data.delimiters import parse_delimiter
from finetune.data.json_lines import looks_like_json, parse_json_lines
from finetune.data.tables import read_table
from finetune.data.tagged_rows import SPAN_KEYS, TAG_KEYS, WORD_KEYS, parse_span
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError
from finetune.settings import ReadingSettings

logger = logging.getLogger("finetune")

Rows = list[dict[str, Any]]

_TEXT_KEYS = ("text", "sentence", "content")
_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_TYPED_TAG = re.compile("[BIESU]-.+")
_SAMPLED_LINES = 2000


def read_tagged(path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool) -> tuple[Rows, dict]:
    """The rows, and the choices that hold for other files of the same format."""
    text = read_text(path, settings.encoding)
    if len(settings.text_column or ()) > 1:
        raise FinetuneError("Tagging reads one text. Give --text-column one column.")
    is_json = _is_json(text, path)
    conll = None if is_json else _conll(text, path, settings, labelled)
    kind = "json" if is_json else "text" if conll is None else f"conll of {len(conll.columns)} columns"
    remembered = known if known.get("format") == kind else {}
    source = settings.text_column[0] if settings.text_column else remembered.get("words")
    target = settings.label_column or remembered.get("tags")
    if is_json:
        objects = parse_json_lines(text, path)
        keys = list(dict.fromkeys(key for each in objects.values() for key in each))
        source = _key(keys, source, (*WORD_KEYS, *_TEXT_KEYS), path, "--text-column", bool(settings.text_column))
        is_text = isinstance(next(each[source] for each in objects.values() if source in each), str)
        wanted = {"text" if is_text else "words": source}
        if labelled:
            usual = SPAN_KEYS if is_text else TAG_KEYS
            target = _key(keys, target, usual, path, "--label-column", bool(settings.label_column))
            wanted["spans" if is_text else "tags"] = target
        if not known and (group := getattr(settings, "group_column", None)):
            wanted["group"] = _key(keys, group, (), path, "--group-column", True)
        rows = [_json_row(each, wanted, f"{path}, line {line}") for line, each in objects.items()]
    elif conll is None:
        return _text_rows(text, path, settings), {}
    else:
        if getattr(settings, "group_column", None):
            raise FinetuneError("--group-column is for JSON Lines. In a CoNLL file, mark documents with -DOCSTART-.")
        words, tags = conll.word_column(source), conll.tag_column(target) if labelled else None
        if words == tags:
            raise FinetuneError(
                f"{path} has no column of tags beside its words. Put a tab or a space between a word and its tag, "
                "or check --text-column, --label-column and --delimiter."
            )
        rows = conll.rows(words, tags)
        spaces = [word.count(" ") for row in rows for word in row["words"]]
        if sum(spaces) > len(spaces):
            raise FinetuneError(
                f"Column {words + 1} of {path} holds texts, but tagging needs one word on each line. "
                "Check --task and --text-column, or give texts and their spans as JSON Lines."
            )
        source, target = str(words + 1), None if tags is None else str(tags + 1)
    names = _label_names(settings) if settings.label_names else known.get("names")
    if labelled:
        _name_tags(rows, names)
    if labelled and not known:
        logger.info("Read %d texts from %s: words in column %r, tags in %r.", len(rows), path, source, target)
    return rows, {"format": kind, "words": source, "tags": target, "names": names}


def sign_of_tagging(text: str, path: str) -> str | None:
    """What shows, at the start of a file, that it is for tagging."""
    start = "\n".join(text.split("\n", _SAMPLED_LINES)[:_SAMPLED_LINES])
    if _is_json(start, path):
        return _sign_in_json(list(parse_json_lines(start, path).values()))
    conll = parse_conll(start, path)
    if conll.is_conllu:
        return "it is a CoNLL-U file"
    if len(conll.columns) < 2 or _holds_texts(conll):
        return None
    # A list of words that is sorted by class has empty lines too, but one class between them.
    mixed = sum(len({fields[-1] for fields in sentence.words}) > 1 for sentence in conll.sentences)
    has_sentences = mixed >= 3 and 2 * mixed > len(conll.sentences) and (conll.has_tabs or len(conll.columns) <= 4)
    return "it has a word and its tag on each line" if has_sentences or _has_entity_tags(conll) else None


def _sign_in_json(objects: Sequence[Mapping[str, Any]]) -> str | None:
    def lengths(key: str) -> list[int]:
        return [len(value) if isinstance(value := each.get(key), list) else -1 for each in objects]

    for counts in map(lengths, WORD_KEYS):
        if min(counts) >= 0 and max(counts) > 1 and any(lengths(key) == counts for key in TAG_KEYS):
            return "it has a tag for each word"
    for key in SPAN_KEYS:
        spans = [span for each in objects if isinstance(each.get(key), list) for span in each[key]]
        # Next to a class, or to a question, spans are only a remark.
        has_other_target = any(isinstance(objects[0].get(name), str | int) for name in ("label", "question"))
        if spans and all(map(parse_span, spans)) and objects[0].keys() & _TEXT_KEYS and not has_other_target:
            return "its texts have labelled spans"
    return None


def _is_json(text: str, path: str) -> bool:
    return looks_like_json(text) or Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson")


def _conll(text: str, path: str, settings: ReadingSettings, labelled: bool) -> Conll | None:
    """None for a file of texts to predict."""
    delimiter = None if settings.delimiter is None else parse_delimiter(settings.delimiter)
    suffix = Path(path).suffix.lower()
    if labelled or suffix in _CONLL_SUFFIXES:
        return parse_conll(text, path, delimiter, settings.header)
    try:
        conll = parse_conll(text, path, delimiter, settings.header)
    except FinetuneError:
        return None
    has_sentences = 1 < len(conll.sentences) < sum(len(sentence.words) for sentence in conll.sentences)
    is_conll = has_sentences or _has_entity_tags(conll) or (conll.has_tabs and suffix != ".tsv")
    return conll if conll.is_conllu or (is_conll and not _holds_texts(conll)) else None


def _holds_texts(conll: Conll) -> bool:
    lines = [fields for sentence in conll.sentences for fields in sentence.words]
    return 10 * sum(any(" " in value.strip() for value in fields) for fields in lines) > len(lines)


def _has_entity_tags(conll: Conll) -> bool:
    tags = {fields[-1] for sentence in conll.sentences for fields in sentence.words}
    return len(conll.columns) > 1 and "O" in tags and len(tags) > 1 and all(map(_TYPED_TAG.fullmatch, tags - {"O"}))


def _text_rows(text: str, path: str, settings: ReadingSettings) -> Rows:
    if settings.text_column or settings.delimiter or Path(path).suffix.lower() in (".csv", ".tsv"):
        table = read_table(
            path,
            header=settings.header,
            delimiter=settings.delimiter,
            encoding=settings.encoding,
            known_columns=[name for name in settings.text_column or ("text",) if not name.isdigit()],
        )
        columns = find_columns(table, text=settings.text_column, need_label=False)
        if len(columns.text) > 1:
            raise FinetuneError(f"{path} has two columns of text. Choose one with --text-column.")
        return [{"text": row["text"]} for row in text_rows(table, columns)]
    return [{"text": line} for line in text.removesuffix("\n").split("\n")]


def _key(keys: list[str], choice: str | None, usual: Sequence[str], path: str, flag: str, insists: bool) -> str:
    for key in (choice, *(() if insists else usual)):
        if key in keys:
            return str(key)
    wanted = repr(choice) if insists else " or ".join(map(repr, usual))
    raise FinetuneError(f"{path} has no key {wanted}. Give {flag} one of: {', '.join(keys)}.")


def _json_row(values: Mapping[str, Any], wanted: Mapping[str, str], origin: str) -> dict[str, Any]:
    row = {name: values.get(key) for name, key in wanted.items()}
    for name, value in row.items():
        if value is None and name != "group":
            remedy = "Write [] for a text without entities" if name == "spans" else "Fill it in, or remove the line"
            raise FinetuneError(f"{origin}: {wanted[name]!r} is missing. {remedy}.")
    if row.get("group") is not None:
        row["group"] = str(row["group"])
    return row | {"origin": origin}


def _label_names(settings: ReadingSettings) -> list[str]:
    return [line.strip() for line in read_text(str(settings.label_names), settings.encoding).rstrip().split("\n")]


def _name_tags(rows: Rows, names: Sequence[str] | None) -> None:
    by_id = {str(number): name for number, name in enumerate(names or ())}
    for row in rows:
        if by_id and isinstance(row.get("tags"), list):
            row["tags"] = [by_id.get(str(tag), tag) for tag in row["tags"]]
            if strays := [tag for tag in row["tags"] if str(tag).isdecimal() and tag not in by_id.values()]:
                raise FinetuneError(
                    f"{row['origin']}: --label-names has no line for the tag {strays[0]}. "
                    f"Its ids go from 0 to {len(by_id) - 1}."
                )
