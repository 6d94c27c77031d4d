"""Each query's nearest documents, among documents that come in chunks."""

from collections.abc import Iterator

import numpy as np

_COSINES_AT_ONCE = 1 << 21
_NONE = np.iinfo(np.int64).min


class Nearest:
    """Keeps `depth` documents for each query. Of those with equal cosines, the one with the higher number is nearer."""

    ceilings: np.ndarray | None = None
    """For each query, the cosine above which a document is passed over."""

    def __init__(self, queries: np.ndarray, depth: int) -> None:
        self._queries, self._best = queries, np.full((len(queries), depth), _NONE)

    def add(self, documents: np.ndarray, numbers: np.ndarray) -> None:
        size, depth = max(1, _COSINES_AT_ONCE // len(documents)), self._best.shape[1]
        for rows in (slice(start, start + size) for start in range(0, len(self._queries), size)):
            cosines = (self._queries[rows] @ documents.T).astype(np.float32)
            # A float's bits sort as it does, but for the sign. With the number below them, one sort settles ties too.
            bits = np.abs(cosines).view(np.int32).astype(np.int64)
            keys = np.where(cosines < 0, -bits, bits) << 32 | numbers
            if self.ceilings is not None:
                keys[~(cosines <= self.ceilings[rows, None])] = _NONE
            self._best[rows] = np.partition(np.hstack([self._best[rows], keys]), -depth)[:, -depth:]

    def __iter__(self) -> Iterator[list[int]]:
        """The numbers of each query's documents, the nearest first."""
        for keys in self._best:
            yield (np.sort(keys[keys != _NONE])[::-1] & 0xFFFFFFFF).tolist()
