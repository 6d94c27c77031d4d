"""The documents to search among. Rows only name their corpus, which is read afresh for each search."""

from collections.abc import Iterator

from finetune.digest import digest
from finetune.notices import recording
from finetune.reading.formats.beir import Document, documents_in
from finetune.reading.inputs import Input, absolute
from finetune.schema import Json
from finetune.settings.options import ReadingSettings


def corpus_at(name: str, settings: ReadingSettings) -> Json:
    """What a row keeps of it. One pass shows its faults before any training."""
    corpus = {"file": absolute(name), "encoding": settings.encoding}
    return corpus | {"digest": digest(each.text for each in _documents(corpus))}


def documents_of(corpus: Json) -> Iterator[Document]:
    with recording():  # its faults have been told
        return _documents(corpus)


def _documents(corpus: Json) -> Iterator[Document]:
    return documents_in(Input(corpus["file"], ReadingSettings(encoding=corpus["encoding"]), labelled=False).table())
