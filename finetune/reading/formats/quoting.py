"""Decides which character, if any, encloses a file's fields."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from finetune.reading.formats.delimited import UnclosedQuote, split_records

Lines = Callable[[], Iterable[str]]


@dataclass
class _Fit:
    """How well a whole file reads with one quote character."""

    records: int = 0
    ragged: float = 0
    quoted: int = 0
    needs_quotes: bool = False
    spans_lines: bool = False
    stray_quote: bool = False
    bare_quote: bool = False


def find_quote(lines: Lines, delimiter: str, *, may_be_literal: bool) -> str | None:
    """With `may_be_literal`, as in a TSV file, a quote is just a character unless the whole file is quoted well."""
    if _opens_a_field(lines, delimiter, "'") and _has_single_quotes(lines, delimiter):
        return "'"
    if not may_be_literal:
        return '"'
    if not _opens_a_field(lines, delimiter, '"'):
        return None
    quoted, literal = _fit(lines, delimiter, '"'), _fit(lines, delimiter, None)
    if quoted.ragged != literal.ragged:
        return '"' if quoted.ragged < literal.ragged else None
    if quoted.spans_lines or quoted.stray_quote:
        return None
    return None if quoted.bare_quote and not any('""' in line for line in lines()) else '"'


def _opens_a_field(lines: Lines, delimiter: str, quote: str) -> bool:
    marks = (delimiter + quote, f"{delimiter} {quote}")
    return any(quote in line and (line[0] == quote or marks[0] in line or marks[1] in line) for line in lines())


def _has_single_quotes(lines: Lines, delimiter: str) -> bool:
    """Texts also start with an apostrophe, so this reading must be flawless or explain more than the usual one."""
    single = _fit(lines, delimiter, "'", strictly=True)
    if single.stray_quote or not single.quoted or single.ragged > single.records / 2:
        return False
    usual = min(_fit(lines, delimiter, quote).ragged for quote in ('"', None))
    if single.ragged != usual:
        return single.ragged < usual
    is_flawless = not single.bare_quote and not single.spans_lines
    return is_flawless and (single.needs_quotes or single.quoted > max(1, single.records / 2))


def _fit(lines: Lines, delimiter: str, quote: str | None, strictly: bool = False) -> _Fit:
    fit, widths = _Fit(), Counter[int]()
    try:
        for record in split_records(lines(), delimiter, quote):
            if record.blank:
                continue
            widths[len(record.fields)] += 1
            fit.quoted += record.quoted
            fit.needs_quotes |= record.needs_quotes
            fit.spans_lines |= record.spans_lines
            fit.stray_quote |= record.stray_quote
            fit.bare_quote |= record.bare_quote
            if strictly and fit.stray_quote:
                break
    except UnclosedQuote:
        return _Fit(ragged=float("inf"))
    fit.records = widths.total()
    fit.ragged = fit.records - max(widths.values(), default=0)
    return fit
