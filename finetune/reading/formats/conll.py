"""Reads CoNLL and CoNLL-U: a word on each line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from finetune.errors import FinetuneError
from finetune.reading.formats import text_files

_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")
_DOCUMENT_MARKER = re.compile(r"-DOCSTART-|# newdoc\b|#begin document ")
_SURE_COMMENT = re.compile(r"# \S+ = |# (newpar|id|sent_id)\b|#end document$")
_SPACES = re.compile("[ \t]+")
_WORD_HEADINGS = ("word", "words", "token", "tokens")
_TAG_HEADINGS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "pos")


@dataclass
class Sentence:
    line: int
    document: int
    words: list[list[str]] = field(default_factory=list)  # the fields of each


class Conll:
    """Fields are split at tabs if most lines have one, and otherwise at spaces."""

    def __init__(
        self, lines: Callable[[], Iterable[str]], path: str, delimiter: str | None = None, header: bool | None = None
    ) -> None:
        self._lines, self.path = lines, path
        if delimiter is None and sum(1 if "\t" in line.rstrip() else -1 for line in self._sure_words()) > 0:
            delimiter = "\t"
        self._delimiter = None if delimiter == " " else delimiter
        self.has_tabs = delimiter == "\t"
        widths = Counter(len(self._split(line)) for line in self._sure_words())
        self._width = max(widths, key=widths.__getitem__, default=2)
        ids = (_CONLLU_ID.fullmatch(self._split(line)[0]) for line in self._sure_words())
        self.is_conllu = self._width == len(_CONLLU_COLUMNS) and all(ids)
        self.columns = _CONLLU_COLUMNS if self.is_conllu else [str(number) for number in range(1, self._width + 1)]
        self._heading_line = 0
        if (first := next(self.sentences(), None)) and not self.is_conllu:
            names = [name.lower() for name in first.words[0]]
            if (names[0] in _WORD_HEADINGS and names[-1] in _TAG_HEADINGS) if header is None else header:
                self.columns, self._heading_line = names, first.line
        if next(self.sentences(), None) is None:
            raise FinetuneError(f"{path} has no words. Check that it was saved or exported in full.")

    def word_column(self, choice: str | None = None) -> int:
        """By default the first, or the second where the first numbers the words."""
        if choice is not None:
            return self._chosen(choice, "--text-column")
        numbered = (fields[0] == str(i) for each in self.sentences() for i, fields in enumerate(each.words, 1))
        return int(self.is_conllu or (len(self.columns) > 2 and all(numbered)))

    def tag_column(self, choice: str | None = None) -> int:
        if choice is not None:
            return self._chosen(choice, "--label-column")
        return self.columns.index("upos") if self.is_conllu else len(self.columns) - 1

    def sentences(self) -> Iterator[Sentence]:
        sentence, document, size = None, 0, 0
        for number, line in enumerate(self._lines(), start=1):
            is_marker = bool(_DOCUMENT_MARKER.match(line))
            if is_marker or not line.strip(" \t") or not line.strip(self._delimiter or " "):
                if sentence:
                    yield sentence
                sentence, document, size = None, document + is_marker, 0
                continue
            fields = self._split(line)
            is_no_word = len(fields) != self._width or fields[0].startswith("# ")
            if _SURE_COMMENT.match(line) or (line.startswith("# ") and is_no_word and not sentence):
                continue
            # In CoNLL-U: a comment, a range that repeats its words, or an empty node.
            if number == self._heading_line or (self.is_conllu and not fields[0].isdecimal()):
                continue
            if len(fields) != self._width:
                raise FinetuneError(
                    f"{self.path}, line {number}: {len(fields)} field(s), but most lines have {self._width}. Write a "
                    "word and its tag on each line and an empty line after each sentence, or use JSON Lines."
                )
            sentence = sentence or Sentence(number, document)
            sentence.words.append(fields)
            if (size := size + len(line)) > text_files.LONGEST_RECORD:
                raise text_files.too_long(f"{self.path}, line {sentence.line}")
        if sentence:
            yield sentence

    def _sure_words(self) -> Iterator[str]:
        return (line for line in self._lines() if line.strip(" \t") and not line.startswith(("#", "-DOCSTART-")))

    def _split(self, line: str) -> list[str]:
        # Not str.split(), for which a word that is a no-break space would vanish.
        return line.rstrip(" \t").split(self._delimiter) if self._delimiter else _SPACES.split(line.strip(" \t"))

    def _chosen(self, choice: str, flag: str) -> int:
        if choice.lower() in self.columns:
            return self.columns.index(choice.lower())
        if choice.isdecimal() and 1 <= int(choice) <= len(self.columns):
            return int(choice) - 1
        raise FinetuneError(f"{self.path} has no column {choice!r}. Give {flag} one of: {', '.join(self.columns)}.")
