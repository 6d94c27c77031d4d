"""Reads a folder in BEIR's layout: a corpus, queries, and under `qrels` the judgements of each split."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from finetune.errors import FinetuneError
from finetune.notices import Place, Tally, logger
from finetune.reading.column_guessing import ColumnGuesser
from finetune.reading.column_names import SPLIT_NAMES, list_columns
from finetune.reading.column_profiles import is_number
from finetune.reading.columns import cell_text, first_named
from finetune.reading.tables import Cells, Table

FORMAT = "BEIR"
IDS = ("id", "doc_id", "docid", "document_id", "corpus_id", "pid", "query_id", "qid")
_TEXTS = ("text", "contents", "passage", "document", "content", "body", "abstract", "positive", "query")
_OF_A_JUDGEMENT = (("query_id", "qid"), ("corpus_id", "doc_id", "docid", "document_id", "pid"), ("score", "relevance"))
_COLUMNS = ["query", "positive", "relevance", "query_id", "document_id"]


class Document(NamedTuple):
    id: str
    text: str  # after any title
    untitled: str


def beir_folder(name: str) -> tuple[Path, str] | None:
    """With the split that `FOLDER:SPLIT` names."""
    folder, _, split = (name, "", "") if Path(name).exists() else name.rpartition(":")
    return (Path(folder), split) if folder and Path(folder, "qrels").is_dir() else None


def corpus_file(name: str) -> str:
    """That of a folder in this layout, or `name` itself."""
    has_corpus = Path(name).is_dir() and any(Path(name).glob("corpus.*"))
    return str(_file(Path(name), "corpus")) if has_corpus else name


def names_texts(columns: list[str]) -> bool:
    return first_named(columns, _TEXTS) is not None


def beir_table(name: str, role: str, table_of: Callable[[Path], Table]) -> Table:
    """A row for each document that is judged relevant to a query. Its cells also name the `corpus`."""
    folder, split = beir_folder(name) or (Path(name), "")
    qrels, corpus, of_queries = _qrels(folder, split, role), _file(folder, "corpus"), _file(folder, "queries")
    judged = dict(_judgements(table_of(qrels)))
    queries = _texts(table_of(of_queries), {query for query, _ in judged})
    documents = _texts(table_of(corpus), {document for _, document in judged})
    rows: list[tuple[Place, Cells]] = []
    unknown = Tally()
    for (query, document), (place, relevance) in judged.items():
        if relevance > 0 and not (queries.get(query) and document in documents):
            unknown.add(place)
        elif relevance > 0:
            cells = queries[query], documents[document], relevance, query, document
            rows.append((place, dict(zip(_COLUMNS, cells, strict=True)) | {"corpus": str(corpus)}))
    if not rows:
        raise FinetuneError(
            f"{qrels} has no score above 0 for a query of {of_queries.name} and a document of {corpus.name}. "
            "Check that the three files have the same ids."
        )
    if unknown:
        fault = f"whose query or document is not in {of_queries.name} or {corpus.name}"
        logger.warning("%s: left out %s.", qrels, unknown.describe(fault, str(qrels)))
    if hopeless := {query for query, _ in judged} - {query for (query, _), (_, score) in judged.items() if score > 0}:
        logger.warning("%s: left out %d queries with no relevant document.", qrels, len(hopeless))
    return Table(str(qrels), _COLUMNS, lambda: iter(rows), FORMAT)


def document_columns(table: Table) -> tuple[str | None, str]:
    """Those of any title, and of the text."""
    title = first_named(table.columns, ("title",))
    if (text := first_named(table.columns, _TEXTS)) is None:
        try:
            (text,) = ColumnGuesser(table).texts(1, label=title, group=None)
        except FinetuneError:
            raise FinetuneError(
                f"{table.path}: cannot tell which of {list_columns(table.columns)} holds the texts. Name it 'text'."
            ) from None
    return title, text


def documents_in(table: Table) -> Iterator[Document]:
    """Without a column of ids, they are empty."""
    number, (title, text) = first_named(table.columns, IDS), document_columns(table)

    def document(place: Place, cells: Cells) -> Document:
        try:
            name, heading, body = (cell_text(cells, each) if each else "" for each in (number, title, text))
        except ValueError as error:
            raise FinetuneError(f"{place}: {error}.") from None
        return Document(_id(name), f"{heading.strip()} {body.strip()}".strip(), body)

    return (document(*entry) for entry in table.entries())


def _id(text: str) -> str:
    """pandas and spreadsheets may write a whole number with a point."""
    return re.sub(r"^(\d+)\.0+$", r"\1", text.strip())


def _file(folder: Path, stem: str) -> Path:
    found = sorted(each for each in folder.iterdir() if each.name.partition(".")[0].lower() == stem)
    if not found:
        raise FinetuneError(f"{folder} has qrels as in BEIR's layout, but no {stem}.jsonl. Add it.")
    if len({each.name.removesuffix(".gz") for each in found}) > 1:
        raise FinetuneError(f"{folder} has {' and '.join(each.name for each in found)}. Keep one of them there.")
    return found[0]


def _qrels(folder: Path, split: str, role: str) -> Path:
    """No split stands in for another, or test queries could be learnt or could choose the model."""
    splits = {each.name.partition(".")[0].lower() for each in (folder / "qrels").iterdir()} - {""}
    if chosen := next((each for each in ([split.lower()] if split else SPLIT_NAMES[role]) if each in splits), None):
        return _file(folder / "qrels", chosen)
    remedy = " Leave --dev out to hold out some of the training queries." * (role == "dev" and not split)
    raise FinetuneError(
        f"{folder / 'qrels'} has no split {split or role!r}, but {', '.join(sorted(splits)) or 'none at all'}.{remedy} "
        f"To choose a split, write {folder}:SPLIT."
    )


def _judgements(table: Table) -> Iterator[tuple[tuple[str, str], tuple[Place, float]]]:
    """By query and document. Without names, the columns are those of BEIR, or TREC's with one more in second place."""
    if table.columns == ["1"] and len(str(table.head[0]["1"]).split()) == 4:  # TREC's, with spaces
        table = table.expanded(lambda _, cells: [dict(zip("1234", str(cells["1"]).split(), strict=False))])
        table = replace(table, columns=list("1234"))
    columns = [first_named(table.columns, names) for names in _OF_A_JUDGEMENT]
    if not table.has_header and len(table.columns) in (3, 4):
        columns = [table.columns[0], *table.columns[-2:]]
    if None in columns:
        raise FinetuneError(
            f"{table.path} has the columns {list_columns(table.columns)}. Name them query-id, corpus-id and score."
        )
    seen: dict[tuple[str, str], float] = {}
    for place, cells in table.entries():
        try:
            query, document, score = (cell_text(cells, str(each)).strip() for each in columns)
        except ValueError as error:
            raise FinetuneError(f"{place}: {error}.") from None
        query, document = _id(query), _id(document)
        if not is_number(score):
            raise FinetuneError(f"{place}: the score {score!r:.60} is not a number. Correct it.")
        if seen.setdefault((query, document), value := float(score.replace(",", "."))) != value:
            raise FinetuneError(f"{place}: an earlier row gives this query and document another score. Remove one.")
        yield (query, document), (place, value)


def _texts(table: Table, wanted: set[str]) -> dict[str, str]:
    if first_named(table.columns, IDS) is None:
        raise FinetuneError(f"{table.path} has no ids among {list_columns(table.columns)}. Name their column '_id'.")
    texts, seen = {}, set()
    for each in documents_in(table):
        if each.id in seen:
            raise FinetuneError(f"{table.path} has the id {each.id!r:.60} twice. Give each row its own.")
        seen.add(each.id)
        if each.id in wanted:
            texts[each.id] = each.text
    return texts
