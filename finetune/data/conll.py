"""Reads CoNLL and CoNLL-U: a word on each line, and an empty line after each sentence."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from finetune.errors import FinetuneError

_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_DOCUMENT_MARKER = re.compile(r"-DOCSTART-|# newdoc\b|#begin document ")
_SURE_COMMENT = re.compile(r"# \S+ = |# (newpar|id|sent_id)\b|#end document$")
_WORD_HEADINGS = ("word", "words", "token", "tokens")
_TAG_HEADINGS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos")
_FEWEST_DOCUMENTS = 10  # fewer are too coarse to hold out whole


@dataclass
class Sentence:
    line: int
    document: int
    words: list[list[str]] = field(default_factory=list)  # the fields of each


@dataclass
class Conll:
    path: str
    columns: list[str]
    sentences: list[Sentence]
    has_tabs: bool

    @property
    def is_conllu(self) -> bool:
        return self.columns == _CONLLU_COLUMNS

    def word_column(self, choice: str | None = None) -> int:
        """By default the first, or the second where the first numbers the words."""
        if choice is not None:
            return self._chosen(choice, "--text-column")
        numbered = (fields[0] == str(i) for each in self.sentences for i, fields in enumerate(each.words, 1))
        return int(self.is_conllu or (len(self.columns) > 2 and all(numbered)))

    def tag_column(self, choice: str | None = None) -> int:
        if choice is not None:
            return self._chosen(choice, "--label-column")
        return self.columns.index("upos") if self.is_conllu else len(self.columns) - 1

    def rows(self, word_column: int, tag_column: int | None) -> list[dict[str, Any]]:
        has_documents = len({sentence.document for sentence in self.sentences}) >= _FEWEST_DOCUMENTS
        return [
            {
                "words": [fields[word_column] for fields in sentence.words],
                "origin": f"{self.path}, line {sentence.line}",
            }
            | ({} if tag_column is None else {"tags": [fields[tag_column].strip() for fields in sentence.words]})
            | ({"group": str(sentence.document)} if has_documents else {})
            for sentence in self.sentences
        ]

    def _chosen(self, choice: str, flag: str) -> int:
        if choice.lower() in self.columns:
            return self.columns.index(choice.lower())
        if choice.isdecimal() and 1 <= int(choice) <= len(self.columns):
            return int(choice) - 1
        raise FinetuneError(f"{self.path} has no column {choice!r}. Give {flag} one of: {', '.join(self.columns)}.")


def parse_conll(text: str, path: str, delimiter: str | None = None, header: bool | None = None) -> Conll:
    """Fields are split at tabs if most lines have one, and otherwise at spaces."""
    lines = text.split("\n")
    sure_words = [line for line in lines if line.strip(" \t") and not line.startswith(("#", "-DOCSTART-"))]
    if delimiter is None and 2 * sum("\t" in line.rstrip() for line in sure_words) > len(sure_words):
        delimiter = "\t"

    def split(line: str) -> list[str]:
        # Not str.split(), for which a word that is a no-break space would vanish.
        return line.rstrip(" \t").split(delimiter) if delimiter else re.split("[ \t]+", line.strip(" \t"))

    width = max(widths := Counter(len(split(line)) for line in sure_words), key=widths.__getitem__, default=2)
    is_conllu = width == len(_CONLLU_COLUMNS) and all(_CONLLU_ID.fullmatch(split(line)[0]) for line in sure_words)
    columns = _CONLLU_COLUMNS if is_conllu else [str(number) for number in range(1, width + 1)]
    sentences: list[Sentence] = []
    document, inside = 0, False
    for number, line in enumerate(lines, start=1):
        is_marker = bool(_DOCUMENT_MARKER.match(line))
        if is_marker or not line.strip(" \t"):
            document, inside = document + is_marker, False
            continue
        fields = split(line)
        is_no_word = len(fields) != width or fields[0].startswith("# ")
        if _SURE_COMMENT.match(line) or (line.startswith("# ") and is_no_word and not inside):
            continue
        if is_conllu and not fields[0].isdecimal():  # a comment, a range that repeats its words, or an empty node
            continue
        if len(fields) != width:
            raise FinetuneError(
                f"{path}, line {number}: {len(fields)} field(s), but most lines have {width}. Write a word and its "
                "tag on each line and an empty line after each sentence, or use JSON Lines."
            )
        is_heading = fields[0].lower() in _WORD_HEADINGS and fields[-1].lower() in _TAG_HEADINGS
        if not sentences and not is_conllu and (is_heading if header is None else header):
            columns, header = [name.lower() for name in fields], False
            continue
        if not inside:
            sentences.append(Sentence(number, document))
        sentences[-1].words.append(fields)
        inside = True
    if not sentences:
        raise FinetuneError(f"{path} has no words. Check that it was saved or exported in full.")
    return Conll(path, columns, sentences, delimiter == "\t")
