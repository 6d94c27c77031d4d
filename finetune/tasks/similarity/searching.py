"""Where the rows' queries find their positives, among the rows' own documents and those of a corpus."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evaluators.similarity import SEARCH_DEPTH
from finetune.errors import FinetuneError
from finetune.reading.corpus import documents_of
from finetune.reading.holdout import short_hash, text_hash
from finetune.reading.storage import in_chunks
from finetune.schema import Json, Pairs, Row
from finetune.tasks.similarity.nearest import Nearest

Embed = Callable[[list[str]], np.ndarray]


class Judgement(NamedTuple):
    """A row. Its texts go by `names`: ids that are equal for equal documents, and whose order settles ties."""

    query: Any
    vectors: np.ndarray
    names: Sequence[Any]
    relevance: float = 1.0


def searched(judgements: Sequence[Judgement]) -> Pairs:
    """Among the rows' own documents."""
    return _Search(judgements, ()).pairs({})


def searched_with_corpus(rows: Sequence[Row], vectors: Sequence[np.ndarray], embed: Embed) -> Pairs:
    corpus, has_ids = rows[0]["corpus"], "document_id" in rows[0]
    if any(row.get("corpus") != corpus for row in rows):
        raise FinetuneError("The rows to score belong to different corpora. Score each set apart.")
    judgements = [
        Judgement(row["query_id"], each, [None, row["document_id"]], row["relevance"])
        if has_ids
        else Judgement(row["texts"][0], each, list(map(_name, row["texts"])))
        for row, each in zip(rows, vectors, strict=True)
    ]
    known = {name for each in judgements for name in each.names[1:]}
    others = {name for name, _ in _new_documents(corpus, has_ids, known)}
    if "sample" in corpus:
        others = set(heapq.nsmallest(corpus["sample"], others, key=short_hash))
    search = _Search(judgements, others)
    queries: dict[str, set[Any]] = defaultdict(set)  # by their texts
    for row, each in zip(rows, judgements, strict=True):
        queries[_name(row["texts"][0])].add(each.query)
    echoes: dict[Any, set[Any]] = defaultdict(set)

    def noted(name: str, text: str) -> tuple[str, str]:
        for query in queries.get(_name(text), ()):
            echoes[query].add(name)
        return name, text

    for row, each in zip(rows, judgements, strict=True):
        noted(each.names[1], row["texts"][1])
    chosen = (noted(*each) for each in _new_documents(corpus, has_ids, known) if each[0] in others)
    for chunk in in_chunks(chosen, lambda each: len(each[1])):
        search.add([name for name, _ in chunk], embed([text for _, text in chunk]))
    return search.pairs(echoes)


def _new_documents(corpus: Json, has_ids: bool, known: set[str]) -> Iterator[tuple[str, str]]:
    """The names and texts of those that the rows lack. A row may have a document without its title."""
    seen = set(known)
    for each in documents_of(corpus):
        names = [each.id] if has_ids else [_name(each.text), _name(each.untitled)]
        if seen.isdisjoint(names) and (has_ids or each.text):
            seen.add(names[0])
            yield names[0], each.text


def _name(text: str) -> str:
    return str(text_hash({"text": text}))


class _Search:
    """A query's own text does not compete, nor does one that has the query as its positive."""

    def __init__(self, judgements: Sequence[Judgement], others: Iterable[Any]) -> None:
        self._judgements = judgements
        own = {
            name: vector for each in judgements for name, vector in zip(each.names[1:], each.vectors[1:], strict=True)
        }
        self._numbers = {name: number for number, name in enumerate(sorted([*own, *others]))}
        self._queries = {each.query: each for each in judgements}
        self._partners: dict[Any, set[Any]] = defaultdict(set)
        for each in judgements:
            self._partners[each.names[0]].add(each.names[1])
            self._partners[each.names[1]] |= {each.names[0]} & own.keys()
        self._partners.pop(None, None)
        spare = SEARCH_DEPTH + max(map(len, self._partners.values()))  # for those that do not compete
        vectors = np.stack([each.vectors[0] for each in self._queries.values()])
        self._nearest, self._is_finite = Nearest(vectors, SEARCH_DEPTH + spare), bool(np.isfinite(vectors).all())
        for chunk in in_chunks(own, lambda _: 0):
            self.add(chunk, np.stack([own[name] for name in chunk]))

    def add(self, names: Sequence[Any], vectors: np.ndarray) -> None:
        self._is_finite &= bool(np.isfinite(vectors).all())
        self._nearest.add(vectors, np.array([self._numbers[name] for name in names]))

    def pairs(self, echoes: dict[Any, set[Any]]) -> Pairs:
        """As `SearchEvaluator` takes them. `echoes` are more documents with a query's own text."""
        relevant: dict[Any, set[int]] = defaultdict(set)
        for each in self._judgements:
            relevant[each.query].add(self._numbers[each.names[1]])
        places: dict[tuple[Any, int], tuple[int, int]] = {}
        for (query, each), nearest in zip(self._queries.items(), self._nearest, strict=True):
            passed = {each.names[0], *self._partners.get(each.names[0], ()), *echoes.get(query, ())}
            passed = {self._numbers.get(name) for name in passed} - relevant[query]
            found = [number for number in nearest if number not in passed][:SEARCH_DEPTH]
            hits = [(position, number) for position, number in enumerate(found, 1) if number in relevant[query]]
            places |= {(query, number): (position, position - before) for before, (position, number) in enumerate(hits)}
        pairs, first_rows = [], dict[int, int]()
        for row, each in enumerate(self._judgements):
            number = self._numbers[each.names[1]]
            position, rank = places.get((each.query, number), (None, SEARCH_DEPTH + 1))
            record = {"rank": rank if self._is_finite else None, "ties": 0, "position": position}
            reference = {"rank": 1, "query": each.query, "relevance": each.relevance}
            reference["document"] = first_rows.setdefault(number, row)
            pairs.append((record | {"documents": len(self._numbers)}, reference))
        return pairs
