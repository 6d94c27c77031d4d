"""Reads lines that start or end with their label, as fastText and old research files have them."""

import re

from finetune.notices import Place
from finetune.reading.formats.text_files import TextFile
from finetune.reading.tables import Entries, Table

_MARKED = re.compile(r"(?<!\S)__label__(\S+?),?(?:\s+(?:,\s+)?|$)")
_CODE = re.compile(r"[A-Z]+:\w+|[-+]?\d{1,3}")
_ENDING = re.compile(r"\S@([^\W\d]+)\s*$")  # after a space, it would name a user
_TREC = re.compile(r"\d+ +Q?0 +\S+ +-?\d+\s*")  # a relevance judgement
_FEWEST_LINES = 10


def has_marked_labels(file: TextFile) -> bool:
    lines = [line for line in file.first_lines if line.strip()]
    # In a table with a column of such labels, a comma or a semicolon follows with no space.
    marked = sum(bool(re.match(r"\s*__label__[^\s,;|]+,?(\s|$)", line)) for line in lines)
    return marked > len(lines) / 2


def has_leading_codes(file: TextFile) -> bool:
    """Whether every line starts with one of a few codes, such as `-1` or `LOC:city`."""
    lines = [line.split(maxsplit=1) for line in file.first_lines if line.strip() and not _TREC.fullmatch(line)]
    codes = {words[0] for words in lines}
    return len(lines) >= _FEWEST_LINES and len(codes) <= len(lines) / 2 and all(map(_CODE.fullmatch, codes))


def has_final_labels(file: TextFile) -> bool:
    """Whether every line ends in one of a few words, as in `Sales rose .@positive`."""
    found = [_ENDING.search(line) for line in file.first_lines if line.strip()]
    return len(found) >= _FEWEST_LINES and all(found) and len({each[1] for each in found if each}) <= len(found) / 2


def last_word_table(file: TextFile) -> Table:
    def entries() -> Entries:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                text, label = line.rsplit("@", 1) if _ENDING.search(line) else (line, "")
                yield Place(file.name, number), {"text": text, "label": label.strip()}

    return Table(file.name, ["text", "label"], entries, "text@label lines")


def marked_table(file: TextFile) -> Table:
    """If any line has several labels, each row has a list of them."""
    has_several = any(len(_MARKED.findall(line)) > 1 for line in file.lines())

    def entries() -> Entries:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                labels = _MARKED.findall(line)
                label = (labels or None) if has_several else "".join(labels)
                yield Place(file.name, number), {"label": label, "text": _MARKED.sub("", line).strip()}

    return Table(file.name, ["label", "text"], entries, "fastText")


def first_word_table(file: TextFile) -> Table:
    def entries() -> Entries:
        for number, line in enumerate(file.lines(), 1):
            if words := line.split(maxsplit=1):
                yield Place(file.name, number), {"label": words[0], "text": "".join(words[1:])}

    return Table(file.name, ["label", "text"], entries, "label-first lines")
