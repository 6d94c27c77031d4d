"""Turns a file's bytes into text."""

import codecs
import logging
import re
from pathlib import Path

from finetune.errors import FinetuneError

logger = logging.getLogger("finetune")

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}
_BINARY_SIGNATURES = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "a gzip archive",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF document",
}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
_SAVE_AS_TEXT = "Save the data as CSV, TSV or JSON Lines"
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(path: str, encoding: str | None = None) -> str:
    """The file's text, with no byte-order mark and every line end as a line feed."""
    data = _read_bytes(path)
    for signature, kind in _BINARY_SIGNATURES.items():
        if data.startswith(signature):
            raise FinetuneError(f"{path} is {kind}, not a text file. {_SAVE_AS_TEXT}.")

    encoding = encoding or next((name for marks, name in _BYTE_ORDER_MARKS.items() if data.startswith(marks)), None)
    if encoding:
        text = _decode(data, encoding, path)
        _refuse_binary(text, path)
    else:
        _refuse_binary(data[:8192].decode("latin-1"), path)
        text = _decode_unmarked(data, path)

    text = _with_line_feeds(text.lstrip("\ufeff"))
    if not text or text.isspace():
        raise FinetuneError(f"{path} is empty. Check that it was saved or exported in full.")
    return text


def _read_bytes(path: str) -> bytes:
    file = Path(path)
    try:
        if file.is_dir():
            raise FinetuneError(f"{path} is a folder. Name a CSV, TSV or JSON Lines file.")
        return file.read_bytes()
    except FileNotFoundError:
        raise FinetuneError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise FinetuneError(f"{path} cannot be read: {error.strerror}.") from None


def _refuse_binary(text: str, path: str) -> None:
    start = text[:8192]
    # Text exports hold a stray NUL now and then.
    if len(_CONTROL_CHARACTER.findall(start)) > max(2, len(start) // 50):
        raise FinetuneError(
            f"{path} is not a text file. {_SAVE_AS_TEXT}; "
            "for UTF-16 with no byte-order mark, pass --encoding utf-16-le."
        )


def _decode(data: bytes, encoding: str, path: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _with_line_feeds(data[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise FinetuneError(f"{path}, line {line}: the text is not valid {encoding}. {_NAME_THE_ENCODING}") from None
    except (LookupError, UnicodeError):
        raise FinetuneError(f"--encoding {encoding} is not a known text encoding. Try utf-8 or cp1252.") from None


def _decode_unmarked(data: bytes, path: str) -> str:
    try:
        return _decode(data, "utf-8", path)
    except FinetuneError:
        if not _could_be_cp1252(data):
            raise
    text = _decode(data, "cp1252", path)
    logger.warning("%s is not UTF-8, so it is read as cp1252. If that is wrong, pass --encoding.", path)
    return text


def _could_be_cp1252(data: bytes) -> bool:
    """Nearly any bytes decode as cp1252, so rule out damaged UTF-8 and the encodings of other scripts."""
    runs = re.findall(rb"[\x80-\xff]+", data)
    high_bytes = sum(map(len, runs))
    in_valid_utf8 = len(b" ".join(runs).decode("utf-8", "ignore").replace(" ", "").encode())
    in_long_runs = sum(len(run) for run in runs if len(run) >= 3)
    return max(in_valid_utf8, in_long_runs) <= high_bytes / 2


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
