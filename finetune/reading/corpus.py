"""The documents to search among. Rows only name their corpus, which is read afresh for each search."""

import re
from collections import Counter
from collections.abc import Iterator

from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.notices import Place, logger, recording
from finetune.reading.column_names import canonical, list_columns
from finetune.reading.columns import first_named
from finetune.reading.formats import beir
from finetune.reading.formats.beir import Document, document_columns, documents_in
from finetune.reading.inputs import Input, absolute, is_pipe
from finetune.reading.tables import Entries, Table
from finetune.schema import Json
from finetune.settings.options import ReadingSettings


def corpus_at(name: str, settings: ReadingSettings) -> Json:
    """What a row keeps of it. One pass shows its faults before any training."""
    if is_pipe(name):
        raise FinetuneError("--corpus cannot be a pipe, since it is read several times. Save it to a file.")
    name = beir.corpus_file(name)
    corpus = {"file": absolute(name), "encoding": settings.encoding}
    table, counts = _table(corpus), Counter[bool]()

    def counted(document: Document) -> str:
        counts[bool(document.text)] += 1
        return document.text

    found = digest(map(counted, documents_in(table)))
    used = list(filter(None, document_columns(table)))
    place = f"in {list_columns(used)}" if len(table.columns) > 1 else "one on each row"
    logger.info("The corpus %s has %d documents, %s.", name, counts.total(), place)
    others = (each for each in table.columns if each not in used and canonical(each) not in beir.IDS)
    if unused := [each for each in others if table.profiles[each].has_letters]:
        logger.warning("%s: the text in %s is not searched. Only 'title' joins 'text'.", name, list_columns(unused))
    if counts[False]:
        logger.warning("%s: %d documents have no text.", name, counts[False])
    return corpus | {"digest": found}


def documents_of(corpus: Json) -> Iterator[Document]:
    with recording():  # its faults have been told
        return documents_in(_table(corpus))


def _table(corpus: Json) -> Table:
    """A text file's lines are whole documents, tabs and all, unless its first line names columns."""
    data = Input(corpus["file"], ReadingSettings(encoding=corpus["encoding"]), labelled=False)
    if data.suffix != ".txt" or data.has_structure or _is_header(data.texts[0].first_lines[0]):
        return data.table()

    def entries() -> Entries:
        for file in data.texts:
            yield from (
                (Place(file.name, n), {"text": line.strip()}) for n, line in enumerate(file.lines(), 1) if line.strip()
            )

    return Table(data.name, ["text"], entries, "plain text")


def _is_header(line: str) -> bool:
    """A sentence, too, may have the word "body" between two commas, but with a space after them."""
    names = re.split("[\t,;]", line)
    return beir.names_texts(names) and bool(not re.search("[,;] ", line) or first_named(names, (*beir.IDS, "title")))
