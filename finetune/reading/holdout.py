"""Sets part of the training rows aside for evaluation. It keeps a few numbers for each row, and no text."""

import hashlib
import random
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Hashable

import numpy as np

from finetune.errors import FinetuneError
from finetune.reading.storage import Rows, rows_where
from finetune.schema import Row

_AMPLE_HOLD_OUT, _MOST_HELD_OUT = 500, 10_000
_SPLIT_AT_ONCE = 100_000  # characters; a list of words takes many times the room of its text


def hold_out_share(given: float | None, rows: int) -> float:
    return min(0.1, max(_AMPLE_HOLD_OUT / rows, 0.02), _MOST_HELD_OUT / rows) if given is None else given


def hold_out(rows: Rows, *, fraction: float, seed: int, key: Callable[[Row], Row] = dict) -> tuple[Rows, Rows]:
    """Split into (train, dev), each in the given order, stratified by the "label" of each row's `key`.

    Rows linked by the same text or "group" stay on one side, and every class keeps a row in training,
    so dev can be smaller than asked for, or empty.
    """
    if not 0 <= fraction < 1:
        raise FinetuneError(f"--dev-fraction must be at least 0 and below 1; got {fraction}.")
    if fraction == 0 or not rows:
        return rows, []
    clusters, labels = _clusters_and_labels(rows, key)
    is_held = _held_clusters(clusters, labels, max(1, round(fraction * len(rows))), seed)[clusters]
    return rows_where(rows, ~is_held), rows_where(rows, is_held)


def folds_of(rows: Rows, count: int, seed: int, key: Callable[[Row], Row] = dict) -> np.ndarray:
    """Each row's fold, from 0, by the rules of `hold_out`. With fewer groups than that, some folds are empty.

    scikit-learn's `StratifiedGroupKFold` refuses classes that all have fewer rows than there are folds.
    """
    clusters, labels = _clusters_and_labels(rows, key)
    sizes = np.bincount(clusters)
    members = np.split(labels[clusters.argsort(kind="stable")], sizes.cumsum()[:-1])
    order = np.random.RandomState(seed % 2**32).permutation(len(sizes))
    order = order[np.lexsort(([members[each][0] for each in order], -sizes[order]))]
    folds, taken, totals = np.zeros(len(sizes), int), np.zeros((labels.max() + 1, count), int), np.zeros(count, int)
    for cluster in order:  # the largest first, each to the fold that has the least of its classes
        folds[cluster] = fold = np.lexsort((totals, taken[members[cluster]].sum(0)))[0]
        np.add.at(taken[:, fold], members[cluster], 1)
        totals[fold] += sizes[cluster]
    return folds[clusters]


def _clusters_and_labels(rows: Rows, key: Callable[[Row], Row]) -> tuple[np.ndarray, np.ndarray]:
    texts, groups, labels = array("q"), array("q"), array("q")
    label_ids: dict[Hashable, int] = {}
    for each in map(key, rows):
        texts.append(text_hash(each))
        groups.append(0 if each.get("group") in (None, "") else short_hash(str(each["group"])))
        labels.append(label_ids.setdefault(each.get("label"), len(label_ids)))
    return _clusters(np.asarray(texts), np.asarray(groups)), np.asarray(labels)


def short_hash(text: str) -> int:
    """The same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def text_hash(key: Row) -> int:
    """Of the `text` and any `text_pair`, ignoring case and white space."""
    return short_hash(f"{_comparable(key['text'])} {_comparable(key['text_pair']) if 'text_pair' in key else ''}")


def numbered_by_first_use(values: np.ndarray) -> np.ndarray:
    """Equal values get one number, counting from 0 in the order in which they first appear."""
    _, firsts, numbers = np.unique(values, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[numbers]


def _held_clusters(clusters: np.ndarray, labels: np.ndarray, target: int, seed: int) -> np.ndarray:
    generator = random.Random(seed)
    in_training = Counter(dict(enumerate(np.bincount(labels).tolist())))
    quotas = _class_quotas(in_training, target, generator)
    sizes = np.bincount(clusters)
    ends, labels = sizes.cumsum(), labels[clusters.argsort(kind="stable")]
    order = array("q", range(len(sizes)))
    generator.shuffle(order)
    is_held, missing = np.zeros(len(sizes), bool), target

    def labels_of(cluster: int) -> Counter[int]:
        return Counter(labels[ends[cluster] - sizes[cluster] : ends[cluster]].tolist())

    def can_spare(cluster: int) -> bool:
        return all(count < in_training[label] for label, count in labels_of(cluster).items())

    def hold(cluster: int) -> None:
        nonlocal missing
        is_held[cluster], missing = True, missing - int(sizes[cluster])
        in_training.subtract(labels_of(cluster))
        quotas.subtract(labels_of(cluster))

    for cluster in order:
        if missing > 0 and all(count <= quotas[label] for label, count in labels_of(cluster).items()):
            hold(cluster)

    # Clusters too large for a quota leave a shortfall. Fill it, from the classes that are still short first.
    for short_classes_only in (True, False):
        for cluster in order:
            comes_closer = missing > 0 and sizes[cluster] < 2 * missing
            if not comes_closer or is_held[cluster] or not can_spare(cluster):
                continue
            if not short_classes_only or any(quotas[label] > 0 for label in labels_of(cluster)):
                hold(cluster)

    if not is_held.any():
        spare = (cluster for cluster in order if sizes[cluster] <= len(labels) / 2 and can_spare(cluster))
        if (smallest := min(spare, key=sizes.__getitem__, default=None)) is not None:
            hold(smallest)
    return is_held


def _class_quotas(sizes: Counter[int], target: int, generator: random.Random) -> Counter[int]:
    """Share out `target` rows by largest remainder, so that many tiny classes do not all round to nothing."""
    total = sizes.total()
    quotas = Counter({label: min(size * target // total, size - 1) for label, size in sizes.items()})
    with_room = [label for label, size in sizes.items() if quotas[label] < size - 1]
    generator.shuffle(with_room)
    with_room.sort(key=lambda label: sizes[label] * target % total, reverse=True)
    quotas.update(with_room[: target - quotas.total()])
    return quotas


def _clusters(texts: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """One number for all rows that share a text or a group, directly or through other rows."""
    texts = numbered_by_first_use(texts)
    if not (has_group := groups != 0).any():
        return texts
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    group_nodes = np.unique(groups[has_group], return_inverse=True)[1] + texts.max() + 1
    size = group_nodes.max() + 1
    ends = np.stack([texts[has_group], group_nodes]).astype(np.int32)  # scipy 1.11 fails in silence on wider ones
    links = coo_array((np.ones(len(group_nodes), bool), tuple(ends)), shape=(size, size))
    return numbered_by_first_use(connected_components(links, directed=False)[1][texts])


def _comparable(text: str) -> str:
    text = unicodedata.normalize("NFC", text).casefold()
    if len(text) <= _SPLIT_AT_ONCE:
        return "".join(text.split())
    parts = (text[start : start + _SPLIT_AT_ONCE] for start in range(0, len(text), _SPLIT_AT_ONCE))
    return "".join("".join(part.split()) for part in parts)
