"""The documents to search among. Rows only name their corpus, which is read afresh for each search."""

from collections import Counter
from collections.abc import Iterator

from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.notices import logger, recording
from finetune.reading.column_names import list_columns
from finetune.reading.formats.beir import Document, document_columns, documents_in
from finetune.reading.inputs import Input, absolute, is_pipe
from finetune.reading.tables import Table
from finetune.schema import Json
from finetune.settings.options import ReadingSettings


def corpus_at(name: str, settings: ReadingSettings) -> Json:
    """What a row keeps of it. One pass shows its faults before any training."""
    if is_pipe(name):
        raise FinetuneError("--corpus cannot be a pipe, since it is read several times. Save it to a file.")
    corpus = {"file": absolute(name), "encoding": settings.encoding}
    table, counts = _table(corpus), Counter[bool]()

    def counted(document: Document) -> str:
        counts[bool(document.text)] += 1
        return document.text

    found = digest(map(counted, documents_in(table)))
    columns = list_columns(list(filter(None, document_columns(table))))
    logger.info("The corpus %s has %d documents, in the columns %s.", name, counts.total(), columns)
    if counts[False]:
        logger.warning("%s: %d documents have no text.", name, counts[False])
    return corpus | {"digest": found}


def documents_of(corpus: Json) -> Iterator[Document]:
    with recording():  # its faults have been told
        return documents_in(_table(corpus))


def _table(corpus: Json) -> Table:
    return Input(corpus["file"], ReadingSettings(encoding=corpus["encoding"]), labelled=False).table()
