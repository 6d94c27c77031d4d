"""Turns a file's bytes into lines of text."""

from __future__ import annotations

import codecs
import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import TextIO

from finetune.errors import FinetuneError
from finetune.reading.formats.files import File

logger = logging.getLogger("finetune")

LONGEST_RECORD = 50_000_000
"""Characters in a line, a quoted field, a sentence or a JSON value."""

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_BINARY_SIGNATURES = {b"PK\x03\x04": "a zip archive", b"%PDF-": "a PDF document", b"SQLite format": "a database"}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
_SAVE_AS_DATA = "Save the data as CSV, JSON Lines, Parquet or Excel"
_CHUNK = 1 << 20
_START = 200_000


class TextFile:
    """Text with no byte-order mark, and every line end as a line feed. The whole file is checked at once."""

    def __init__(self, file: File, encoding: str | None = None) -> None:
        self._file, self.name, self.suffix = file, file.name, file.suffix
        for signature, kind in _BINARY_SIGNATURES.items():
            if file.start.startswith(signature):
                raise FinetuneError(f"{file.name} is {kind}, not a text file. {_SAVE_AS_DATA}.")
        declared = encoding or _marked_encoding(file.start)
        self.encoding = declared or "utf-8"
        self._refuse_binary(declared or "latin-1")
        self.is_guessed = False
        if (line := self._first_bad_line(self.encoding)) is None:
            return
        if declared or not self._could_be_western():
            raise FinetuneError(
                f"{self.name}, line {line}: the text is not valid {self.encoding}. "
                "Save it as UTF-8, or name its encoding with --encoding."
            )
        self.encoding, self.is_guessed = "latin-1" if self._first_bad_line("cp1252") else "cp1252", True

    @cached_property
    def start(self) -> str:
        """Enough to judge the format by. It may end inside a line."""
        with self.open() as stream:
            return stream.read(_START)

    @property
    def first_lines(self) -> list[str]:
        lines = self.start.split("\n")
        return lines[:-1] if len(self.start) == _START and len(lines) > 1 else lines

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        with self._file.open() as raw, io.TextIOWrapper(raw, self.encoding) as stream:
            if stream.read(1) != "\ufeff":
                stream.seek(0)
            yield stream

    def lines(self) -> Iterator[str]:
        """Without their line ends."""
        with self.open() as stream:
            for number, line in enumerate(iter(partial(stream.readline, LONGEST_RECORD + 1), ""), 1):
                if len(line) > LONGEST_RECORD:
                    raise too_long(f"{self.name}, line {number}")
                yield line.removesuffix("\n")

    def whole(self) -> str:
        with self.open() as stream:
            if len(text := stream.read(LONGEST_RECORD + 1)) > LONGEST_RECORD:
                raise too_long(self.name)
        return text

    def refuse_empty(self) -> None:
        if not self.start.strip() and not any(map(str.strip, self.lines())):
            raise FinetuneError(f"{self.name} is empty. Check that it was saved or exported in full.")

    def _refuse_binary(self, encoding: str) -> None:
        try:
            start = self._file.start.decode(encoding, "replace")
        except (LookupError, UnicodeError):
            raise FinetuneError(f"--encoding {encoding} is not a known text encoding. Try utf-8 or cp1252.") from None
        # Text exports hold a stray NUL now and then.
        if len(_CONTROL_CHARACTER.findall(start)) > max(2, len(start) // 50):
            raise FinetuneError(
                f"{self.name} is not a text file. {_SAVE_AS_DATA}; "
                "for UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            )

    def _chunks(self) -> Iterator[bytes]:
        with self._file.open() as stream:
            yield from iter(partial(stream.read, _CHUNK), b"")

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder = codecs.getincrementaldecoder(encoding)()
        done = 0
        try:
            for chunk in self._chunks():
                decoder.decode(chunk)
                done += len(chunk)
            chunk = b""
            decoder.decode(chunk, final=True)
        except UnicodeDecodeError as error:
            return self._line_at(done + len(chunk) - len(error.object) + error.start, encoding)
        except UnicodeError:  # such as UTF-16 that lacks its mark
            return 1
        return None

    def _line_at(self, position: int, encoding: str) -> int:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), translate=True)
        line = 1
        for chunk in self._chunks():
            if position <= 0:
                break
            line += decoder.decode(chunk[:position], final=position <= len(chunk)).count("\n")
            position -= len(chunk)
        return line

    def _could_be_western(self) -> bool:
        """Nearly any bytes decode as cp1252, so rule out damaged UTF-8 and the encodings of other scripts."""
        high_bytes = in_valid_utf8 = in_long_runs = 0
        for chunk in self._chunks():
            runs = re.findall(rb"[\x80-\xff]+", chunk)
            high_bytes += sum(map(len, runs))
            in_valid_utf8 += len(b" ".join(runs).decode("utf-8", "ignore").replace(" ", "").encode())
            in_long_runs += sum(len(run) for run in runs if len(run) >= 3)
        return max(in_valid_utf8, in_long_runs) <= high_bytes / 2


def read_text(path: str, encoding: str | None = None) -> str:
    """All of a small file."""
    file = TextFile(File(path), encoding)
    file.refuse_empty()
    warn_of_guesses([file])
    return file.whole()


def warn_of_guesses(files: Sequence[TextFile]) -> None:
    if guessed := [file for file in files if file.is_guessed]:
        others = f" (and {len(guessed) - 1} more)" * (len(guessed) > 1)
        logger.warning(
            "%s%s is not UTF-8, so it is read as %s. If that is wrong, pass --encoding.",
            *(guessed[0].name, others, guessed[0].encoding),
        )


def too_long(place: str) -> FinetuneError:
    return FinetuneError(
        f"{place}: a record has more than {LONGEST_RECORD:,} characters, which is the limit. "
        "Split it, or check the file's line ends and quotes."
    )


def _marked_encoding(start: bytes) -> str | None:
    for marks, name in _BYTE_ORDER_MARKS.items():
        if start.startswith(marks):
            return name
    # With no mark, UTF-16 shows in the zero byte of each Latin letter, digit and line end.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(3, len(start) // 10) and min(even, odd) < max(even, odd) / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
