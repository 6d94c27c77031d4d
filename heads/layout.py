"""The padding-free layout: all sequences of a batch in one row of tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Features = dict[str, Any]

IGNORED_LABEL = -100


def group_by_length(lengths: Sequence[int], group_cost: int) -> list[list[int]]:
    """Group positions of `lengths` so that padded tokens, plus `group_cost` tokens a group, are fewest."""
    counts = Counter(lengths)
    widths = sorted(counts)
    cheapest: list[tuple[int, int]] = [(0, 0)]  # for the first n widths: the cost, and where their last group starts
    for end, width in enumerate(widths):
        members, options = 0, []
        for start in range(end, -1, -1):
            members += counts[widths[start]]
            options.append((cheapest[start][0] + members * width + group_cost, start))
        cheapest.append(min(options))
    groups, end = [], len(widths)
    while end:
        start = cheapest[end][1]
        groups.append([i for i, length in enumerate(lengths) if widths[start] <= length <= widths[end - 1]])
        end = start
    return groups


class LengthGroup(NamedTuple):
    """Sequences of like length, as a padded block of positions in the packed row."""

    index: Tensor  # type: ignore[assignment]
    mask: Tensor
    is_ragged: bool

    def take(self, values: Tensor) -> Tensor:
        """`[tokens, ...]` to `[sequences, length, ...]`. Padding holds arbitrary values."""
        return values.index_select(0, self.index.flatten()).unflatten(0, tuple(self.index.shape))


@dataclass(frozen=True)
class Layout:
    """Where each sequence lies in the packed row. Built on the host, so that no step waits for the device."""

    lengths: tuple[int, ...]
    offsets: Tensor  # [sequences + 1]
    positions: Tensor  # [tokens], from 0 in each sequence
    sequence_ids: Tensor  # [tokens]
    groups: tuple[LengthGroup, ...]
    _group_slots: Tensor  # [tokens], into the groups laid end to end

    @classmethod
    def of(cls, lengths: Sequence[int], group_cost: int = 64) -> Layout:
        sizes = torch.tensor(lengths)
        offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        sequence_ids = torch.repeat_interleave(sizes)
        positions = torch.arange(len(sequence_ids)) - offsets[sequence_ids]
        groups, first_slots, used = [], torch.empty_like(sizes), 0
        for members in group_by_length(lengths, group_cost):
            width = max(lengths[i] for i in members)
            steps = torch.arange(width)
            mask = steps < sizes[members, None]
            groups.append(LengthGroup((offsets[members, None] + steps) * mask, mask, not bool(mask.all())))
            first_slots[members] = used + torch.arange(len(members)) * width
            used += mask.numel()
        slots = first_slots[sequence_ids] + positions
        return cls(tuple(lengths), offsets, positions, sequence_ids, tuple(groups), slots)

    @classmethod
    def of_mask(cls, mask: Tensor, group_cost: int = 64) -> Layout:
        """The layout of `values[mask]`, whichever side the padding is on."""
        return cls.of(mask.sum(1).tolist(), group_cost).to(mask.device)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Layout:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=non_blocking)

        groups = tuple(LengthGroup(move(group.index), move(group.mask), group.is_ragged) for group in self.groups)
        tensors = move(self.offsets), move(self.positions), move(self.sequence_ids)
        return Layout(self.lengths, *tensors, groups, move(self._group_slots))

    def pad(self, values: Tensor, fill: float = 0) -> Tensor:
        """`[tokens, ...]` to `[sequences, longest, ...]`, padded on the right."""
        shape = (len(self.lengths), max(self.lengths))
        padded = values.new_full((shape[0] * shape[1], *values.shape[1:]), fill)
        return padded.index_copy(0, self.sequence_ids * shape[1] + self.positions, values).unflatten(0, shape)

    def mask(self) -> Tensor:
        """`[sequences, longest]`: 1 for the tokens of `pad`, 0 for its padding."""
        return self.pad(torch.ones_like(self.positions))

    def ungroup(self, blocks: Sequence[Tensor]) -> Tensor:
        """One `[sequences, length, ...]` block for each group, back to `[tokens, ...]`."""
        rows = [block.flatten(0, 1) for block in blocks]
        return (rows[0] if len(rows) == 1 else torch.cat(rows)).index_select(0, self._group_slots)


def packed_states(features: Mapping[str, Any]) -> tuple[Tensor, Layout]:
    """The `[tokens, hidden]` states of packed or padded features, and their layout."""
    states = features.get("token_embeddings", features.get("last_hidden_state"))
    if states is None:
        raise ValueError(
            "The head found no token states. The upstream must return a dictionary with 'token_embeddings' "
            f"[batch, length, hidden] and 'attention_mask'; it returned the keys {list(features)}."
        )
    if "layout" in features:
        return states[0], features["layout"]
    mask = features.get("attention_mask")
    mask = states.new_ones(states.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
    return states[mask], Layout.of_mask(mask)


def padded_view(features: Features) -> Features:
    """The same features with `[batch, length, ...]` tensors and an `attention_mask`."""
    layout = features.get("layout")
    if layout is None:
        return features
    view = {name: value for name, value in features.items() if name not in ("layout", "packed_keys")}
    for name, fill in features["packed_keys"].items():
        view[name] = layout.pad(features[name][0], fill)
    view["attention_mask"] = layout.mask()
    return view


def find_labels(features: Mapping[str, Any]) -> Any:
    """The targets of a batch under any of their usual names, or None."""
    return next((features[key] for key in ("labels", "label", "label_space_0") if features.get(key) is not None), None)
