"""Which texts are no negatives of a query, and which are hard ones. Texts go by their `text_ids`."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from finetune.notices import logger
from finetune.reading.corpus import documents_of
from finetune.reading.holdout import text_hash
from finetune.reading.storage import in_chunks
from finetune.schema import Example, Json, Row, State
from finetune.tasks.similarity.codec import SimilarityCodec, text_id
from finetune.tasks.similarity.nearest import Nearest

Examples = Callable[[], Iterable[Example]]
Embed = Callable[[list[Row]], np.ndarray | None]
"""Unit vectors of single texts, or None to stop."""

_MARGIN = 0.05  # NV-Retriever's: a text whose cosine is within this share of the positive's is likely one too


class Partners:
    """The pairs of the whole training data, either way round."""

    def __init__(self, examples: Iterable[Example]) -> None:
        ids = array("q", (each for example in examples for each in example["text_ids"][:2]))
        pairs = np.array(ids, np.int64).reshape(-1, 2)
        self._texts, self._partners = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0).T.copy()

    def among(self, anchors: Sequence[int], texts: np.ndarray) -> np.ndarray:
        """`[anchors, texts]`, for the anchors that have more than the partner of their own row."""
        starts, ends = (self._texts.searchsorted(anchors, side) for side in ("left", "right"))
        known = np.zeros((len(anchors), len(texts)), bool)
        for row in np.flatnonzero(ends - starts > 1):
            known[row] = np.isin(texts, self._partners[starts[row] : ends[row]])
        return known


class _Candidate(NamedTuple):
    key: int
    text: str


class Miner:
    """What it finds is kept in checkpoints, since a run that continues has no starting model."""

    def __init__(self, codec: SimilarityCodec, count: int, corpus: Json | None) -> None:
        self._codec, self._count, self._corpus = codec, count, corpus
        self._negatives: dict[int, list[int]] = {}  # candidates' keys for each anchor
        self._texts: dict[int, str] = {}

    @property
    def has_mined(self) -> bool:
        return bool(self._negatives)

    def mine(self, examples: Examples, embed: Embed) -> bool:
        """False if `embed` stopped it."""
        logger.info("Looking for %d hard negatives for each query, with the starting model.", self._count)
        queries = {each["text_ids"][0]: each["texts"][0] for each in examples()}
        positives: dict[int, list[int]] = {}  # the places of each one's queries
        places = {anchor: place for place, anchor in enumerate(queries)}
        for each in examples():
            positives.setdefault(_key(each["texts"][1]), []).append(places[each["text_ids"][0]])
        blocks = []
        for chunk in in_chunks(queries.values(), len):
            if (found := embed(self._codec.embeddable(chunk, "query"))) is None:
                return False
            blocks.append(found)
        vectors, least = np.concatenate(blocks), np.full(len(queries), np.inf, np.float32)

        # The rows' texts come first and are held, since the positives among them set how near a negative may be.
        held: list[np.ndarray] = []
        keys: list[int] = []
        nearest = Nearest(vectors, self._count)
        for is_of_rows, candidates in zip((True, False), self._candidates(examples), strict=True):
            for texts in in_chunks(candidates, lambda each: len(each.text)):
                if (found := embed(self._codec.embeddable([each.text for each in texts], "document"))) is None:
                    return False
                keys += [each.key for each in texts]
                for text, vector in zip(texts, found, strict=True):
                    own = positives.get(text.key, [])
                    least[own] = np.minimum(least[own], vectors[own] @ vector)
                if is_of_rows:
                    held.append(found)
                else:
                    nearest.add(found, np.arange(len(keys) - len(found), len(keys)))
            if is_of_rows:
                nearest.ceilings = least - _MARGIN * np.maximum(np.abs(least), 0.01)
                nearest.add(np.concatenate(held), np.arange(len(keys)))
        self._keep({anchor: [keys[i] for i in best] for anchor, best in zip(queries, nearest, strict=True)}, examples)
        self._tell(len(keys))
        return True

    def added_to(self, examples: list[Row]) -> list[Row]:
        """Those that a row has of its own are not added again."""
        keys = [self._negatives.get(example["text_ids"][0], []) for example in examples]
        wanted = [key for key in dict.fromkeys(key for each in keys for key in each) if key in self._texts]
        made = dict(zip(wanted, self._codec.embeddable(map(self._texts.__getitem__, wanted), "document"), strict=True))
        fuller = []
        for example, own in zip(examples, keys, strict=True):
            found = {text_id(made[key]["inputs"][0]): made[key] for key in own if key in made}
            new = {number: each for number, each in found.items() if number not in example["text_ids"]}
            lists = [name for name in ("inputs", "prompt_lengths") if name in example]
            more = {name: [*example[name], *(each[name][0] for each in new.values())] for name in lists}
            fuller.append(example | more | {"text_ids": [*example["text_ids"], *new]})
        return fuller

    def state_dict(self) -> State:
        counts = np.array(list(map(len, self._negatives.values())), np.int64)
        keys = np.array([key for each in self._negatives.values() for key in each], np.int64)
        return {"anchors": np.array(list(self._negatives), np.int64), "counts": counts, "keys": keys}

    def load_state_dict(self, state: State, examples: Examples) -> None:
        keys = np.split(state["keys"], state["counts"].cumsum())
        self._keep(dict(zip(state["anchors"].tolist(), (each.tolist() for each in keys), strict=False)), examples)

    def _keep(self, negatives: dict[int, list[int]], examples: Examples) -> None:
        self._negatives, wanted = negatives, {key for each in negatives.values() for key in each}
        self._texts = {key: text for each in self._candidates(examples) for key, text in each if key in wanted}

    def _candidates(self, examples: Examples) -> tuple[Iterator[_Candidate], Iterator[_Candidate]]:
        """The distinct texts of the rows, and then the corpus's other ones."""
        seen: set[int] = set()

        def new(texts: Iterable[tuple[str, str]]) -> Iterator[_Candidate]:
            for text, untitled in texts:
                if text.strip() and seen.isdisjoint((key := _key(text), _key(untitled))):
                    seen.add(key)
                    yield _Candidate(key, text)

        documents = documents_of(self._corpus) if self._corpus else ()
        of_rows = ((text, text) for example in examples() for text in example["texts"][1:])
        return new(of_rows), new((each.text, each.untitled) for each in documents)

    def _tell(self, candidates: int) -> None:
        logger.info("Mined the negatives of %d queries among %d documents.", len(self._negatives), candidates)
        if short := sum(len(each) < self._count for each in self._negatives.values()):
            logger.warning(
                "%d queries have fewer than %d mined negatives, since the other documents match them about as well as "
                "their positives do, or better. --corpus adds documents.",
                *(short, self._count),
            )


def _key(text: str) -> int:
    return text_hash({"text": text})
