"""Sets part of the training rows aside for evaluation."""

import random
import unicodedata
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from finetune.errors import FinetuneError

Row = dict[str, Any]


def hold_out(rows: Sequence[Row], *, fraction: float, seed: int) -> tuple[list[Row], list[Row]]:
    """Split into (train, dev), each in the given order, stratified by "label".

    Rows linked by the same text or "group" stay on one side, and every class keeps a row in training,
    so dev can be smaller than asked for, or empty.
    """
    if not 0 <= fraction < 1:
        raise FinetuneError(f"--dev-fraction must be at least 0 and below 1; got {fraction}.")
    if fraction == 0 or not rows:
        return list(rows), []

    generator = random.Random(seed)
    target = max(1, round(fraction * len(rows)))
    in_training = Counter(row.get("label") for row in rows)
    quotas = _class_quotas(in_training, target, generator)
    clusters = _linked_rows(rows)
    generator.shuffle(clusters)
    held: set[int] = set()

    def labels_of(cluster: list[int]) -> Counter[Hashable]:
        return Counter(rows[index].get("label") for index in cluster)

    def can_spare(cluster: list[int]) -> bool:
        return all(count < in_training[label] for label, count in labels_of(cluster).items())

    def hold(cluster: list[int]) -> None:
        labels = labels_of(cluster)
        held.update(cluster)
        in_training.subtract(labels)
        quotas.subtract(labels)

    for cluster in clusters:
        if all(count <= quotas[label] for label, count in labels_of(cluster).items()):
            hold(cluster)

    # Clusters too large for a quota leave a shortfall. Fill it, from the classes that are still short first.
    for short_classes_only in (True, False):
        for cluster in clusters:
            comes_closer = len(cluster) < 2 * (target - len(held))
            if not comes_closer or cluster[0] in held or not can_spare(cluster):
                continue
            if not short_classes_only or any(quotas[label] > 0 for label in labels_of(cluster)):
                hold(cluster)

    if not held:
        spare = (cluster for cluster in clusters if len(cluster) <= len(rows) / 2 and can_spare(cluster))
        hold(min(spare, key=len, default=[]))

    train = [row for index, row in enumerate(rows) if index not in held]
    return train, [row for index, row in enumerate(rows) if index in held]


def _class_quotas(sizes: Counter[Hashable], target: int, generator: random.Random) -> Counter[Hashable]:
    """Share out `target` rows by largest remainder, so that many tiny classes do not all round to nothing."""
    total = sizes.total()
    quotas = Counter({label: min(size * target // total, size - 1) for label, size in sizes.items()})
    with_room = [label for label, size in sizes.items() if quotas[label] < size - 1]
    generator.shuffle(with_room)
    with_room.sort(key=lambda label: sizes[label] * target % total, reverse=True)
    quotas.update(with_room[: target - quotas.total()])
    return quotas


def _linked_rows(rows: Sequence[Row]) -> list[list[int]]:
    """Row indices in clusters that share a text or a group, directly or through other rows."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first_with: dict[Hashable, int] = {}
    for index, row in enumerate(rows):
        keys: list[Hashable] = [(_comparable(row["text"]), _comparable(row.get("text_pair", "")))]
        if row.get("group") not in (None, ""):
            keys.append(row["group"])
        for key in keys:
            earlier, later = sorted((root(first_with.setdefault(key, index)), root(index)))
            parents[later] = earlier

    clusters: dict[int, list[int]] = {}
    for index in range(len(rows)):
        clusters.setdefault(root(index), []).append(index)
    return list(clusters.values())


def _comparable(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).casefold().split())
