"""Examples to micro-batches, each with the number of targets that its loss is a mean over."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch.utils.data import default_collate

from finetune.data import classic_batches
from finetune.data.columns import OnRequest, stacked
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model import own_head
from finetune.model.collation import collate_padded, map_tensors, to_device
from finetune.model.plain import TARGET_KEYS, PlainModel, takes_any_keyword
from finetune.model.sequential import Model, view_for
from finetune.model.upstream import Upstream, paths_of
from finetune.notices import logger
from finetune.runtime.randomness import derive_seed
from finetune.schema import Example, count_tokens
from heads import EmptyHeads
from heads.layout import Layout, group_by_length

Collator = Callable[[Any], Any]
Encode = Callable[[Sequence[Any]], list[Any]]
Vary = Callable[[Any, random.Random, bool], Example]


@dataclass
class MicroBatch:
    features: Any
    size: int
    targets: float
    examples: list[Any] | None  # None for a batch that came ready, and so cannot be split
    stays_in_place: bool = False
    auxiliary: MicroBatch | None = None
    other_columns: Mapping[str, list[object]] | None = None  # those that a user's step may ask for

    @property
    def tokens(self) -> int:
        """Without padding; 0 where they cannot be told, or only by waiting for the device."""
        features = self.features if isinstance(self.features, Mapping) else {}
        if isinstance(layout := features.get("layout"), Layout):
            return sum(layout.lengths)
        ids, mask = features.get("input_ids"), features.get("attention_mask")
        if isinstance(mask, torch.Tensor):
            return int(mask.count_nonzero()) if mask.is_cpu and mask.dim() == 2 else 0
        return ids.numel() if isinstance(ids, torch.Tensor) else 0

    def on(self, device: torch.device) -> Any:
        features = self.features if self.stays_in_place else to_device(self.features, device)
        if not (others := self.other_columns) or not isinstance(features, Mapping):
            return features
        return OnRequest(features, others, lambda name: to_device(stacked(others[name]), device))


class Batcher:
    """Encodes and collates for one model. With a user's `collate_fn`, the rows go to that as they are."""

    def __init__(
        self, model: Model, encode: Encode, collate_fn: Collator | None = None, vary: Vary | None = None
    ) -> None:
        self.model = model  # first: `Weightless` must meet it before anything else that leads to its weights
        self._encode, self._collate_fn, self._vary = encode, collate_fn, None if collate_fn else vary
        upstream = model.upstream
        self._counter = upstream if isinstance(model.head, EmptyHeads) else model.head
        self.couples_examples = any(getattr(module, "couples_examples", False) for module in model)
        self.is_joined = False  # whether the objective joins such a batch from every process's share
        self._has_stock_loss = (
            isinstance(upstream, Upstream)
            and upstream is self._counter
            and own_head.has_separable_loss(upstream.transformer)
            and not self.couples_examples
            and len(model) == 2
        )
        self.drops_unused_fields, self.serves_step = True, False
        self._told_of: set[str] = set()
        self.has_own_collator = collate_fn is not None
        self.may_cut_by_length = collate_fn is None or type(collate_fn).__module__.startswith("transformers.")

    def encode(self, rows: Sequence[object]) -> list[Any]:
        return list(rows) if self._collate_fn else self._encode(rows)

    def varied(self, examples: list[Any], *place: object) -> list[Any]:
        """With their random choices for this place in training, or without one for scoring.

        An example's choices follow from its content, so that no split of a batch changes them.
        """
        if self._vary is None:
            return examples
        generators = (random.Random(derive_seed(*place, digest([example]))) for example in examples)
        return [self._vary(each, generator, bool(place)) for each, generator in zip(examples, generators, strict=True)]

    def micro_batches(self, examples: list[Example], max_tokens: int | None = None) -> list[MicroBatch]:
        """One micro-batch, or several where that saves padding or keeps within `max_tokens`."""
        if self.is_joined:
            return [self.collate(examples)]
        upstream = self.model.upstream
        # Other upstreams avoid padding by themselves, and show the head the whole micro-batch.
        is_padded = self._has_stock_loss and self.may_cut_by_length and not paths_of(upstream).unpads_batches
        lengths = token_counts(examples) if is_padded or max_tokens else None
        if lengths is None and max_tokens:
            raise FinetuneError(
                "--max-tokens (max_tokens=) needs rows with 'input_ids'. Tokenize them, or leave it out."
            )
        if lengths is None:
            return [self.collate(examples)]
        groups = group_by_length(lengths, upstream.group_cost) if is_padded else [list(range(len(examples)))]
        if max_tokens:
            groups = [part for group in groups for part in within_budget(group, lengths, max_tokens)]
        return [self.collate([examples[i] for i in group]) for group in groups]

    def prepared(self, batch: MicroBatch, loss_only: bool) -> MicroBatch:
        """The batch as the model runs fastest on it. Its features are for the model alone."""
        upstream = self.model.upstream
        if not self._has_stock_loss or type(upstream).forward is not Upstream.forward or batch.stays_in_place:
            return batch
        features = paths_of(upstream).prepare(batch.features, upstream.group_cost, loss_only)
        return batch if features is None else dataclasses.replace(batch, features=features)

    def collate(self, examples: list[Any]) -> MicroBatch:
        batch = self._micro_batch(self._collated(examples), examples)
        has_rows = all(isinstance(each, Mapping) for each in (batch.features, *examples))
        if not (self.serves_step and self._collate_fn and has_rows):
            return batch
        others = {name: [row.get(name) for row in examples] for name in self._unused(examples[0])}
        batch.other_columns = {name: values for name, values in others.items() if name not in batch.features}
        if takes_any_keyword(self._inner_model):  # then a column of numbers is in nobody's way
            columns = ((name, stacked(values)) for name, values in batch.other_columns.items())
            numbers = {name: each for name, each in columns if isinstance(each, torch.Tensor) and each.dim() == 1}
            batch.features = {**batch.features, **numbers}
        return batch

    def ready(self, batch: object, *place: object) -> MicroBatch:
        """An item of a data set whose items are whole batches."""
        if batch is None:
            return MicroBatch(None, 0, 0.0, None)
        if isinstance(self.model, PlainModel):
            return self._micro_batch(batch, None)
        if isinstance(batch, list) and classic_batches.is_whole_batch(batch):
            return self.collate(self.varied(self.encode(batch), *place))
        return self._micro_batch(batch, None)

    def part_of(self, batch: MicroBatch, features: object) -> MicroBatch:
        """The same examples with a part of their tokens, and the targets of that part."""
        targets = self._micro_batch(features, None).targets if hasattr(self._counter, "count_targets") else batch.size
        return dataclasses.replace(batch, features=features, targets=targets)

    def halve(self, batch: MicroBatch) -> list[MicroBatch] | None:
        if batch.examples is None or batch.size < 2 or (self.couples_examples and not self.is_joined):
            return None
        middle = (batch.size + 1) // 2
        return [self.collate(batch.examples[:middle]), self.collate(batch.examples[middle:])]

    def _micro_batch(self, batch: Any, examples: list[Example] | None) -> MicroBatch:
        if batch is None:
            logger.warning("collate_fn returned None for %d rows, which are skipped.", len(examples or ()))
            return self.ready(None)
        is_classic = classic_batches.is_classic_batch(batch) and not isinstance(self.model, PlainModel)
        features = classic_batches.features_of(batch) if is_classic else batch
        size = _count_rows(features) if examples is None else len(examples)
        count = getattr(self._counter, "count_targets", None)
        targets = None if count is None else count(view_for(self._counter, features))
        stays_in_place = is_classic and classic_batches.stays_on_host(batch)
        return MicroBatch(features, size, float(size if targets is None else targets), examples, stays_in_place)

    def _collated(self, examples: list[Example]) -> object:
        upstream = self.model.upstream
        if self._collate_fn is not None:
            if not self.drops_unused_fields:
                return self._collate_fn(examples)
            try:
                return self._collate_fn([self._without_unused_fields(row) for row in examples])
            except KeyError:  # this collator reads one of them
                return self._collate_fn(examples)
        if isinstance(upstream, Upstream) and upstream.collates_natively:
            return upstream.collate(examples)
        if hasattr(upstream, "padding_features"):
            return upstream.padding_features(examples)
        return default_collate(examples) if token_counts(examples) is None else collate_padded(examples, 0)

    def _without_unused_fields(self, row: Example) -> Example:
        if not (unused := self._unused(row)):
            return row
        if not self.serves_step and (new := [name for name in unused if name not in self._told_of]):
            self._told_of.update(new)
            logger.info("The model takes no %s. The collator gets such a column only by its name.", ", ".join(new))
        return OnRequest({key: row[key] for key in row if key not in unused}, unused, row.__getitem__)

    def _unused(self, row: object) -> list[str]:
        """Collators written for `transformers.Trainer` count on it to remove a tokenized row's other columns."""
        if not (isinstance(row, Mapping) and "input_ids" in row):
            return []
        model, inner = self.model, self._inner_model
        if not isinstance(model.upstream, Upstream) and not isinstance(model, PlainModel):
            return []
        taken = self._input_names | {"label", "label_ids", *(TARGET_KEYS if isinstance(model, PlainModel) else ())}
        takes_no_more = isinstance(inner, transformers.PreTrainedModel) and isinstance(model.head, EmptyHeads)
        return [key for key in row if key not in taken and (takes_no_more or isinstance(row[key], str))]

    @property
    def _inner_model(self) -> torch.nn.Module:
        upstream = self.model.upstream
        return upstream.transformer if isinstance(upstream, Upstream) else upstream

    @cached_property
    def _input_names(self) -> set[str]:
        upstream = self.model.upstream
        return set(upstream.input_names) if isinstance(upstream, Upstream) else own_head.input_names(upstream)


def token_counts(examples: Sequence[Any]) -> list[int] | None:
    if all(isinstance(example, Mapping) and ("input_ids" in example or "inputs" in example) for example in examples):
        try:
            return [count_tokens(example) for example in examples]
        except (KeyError, TypeError, ValueError, RuntimeError):  # a user's rows, with fields of the same names
            return None
    return None


def within_budget(members: list[int], lengths: list[int], budget: int) -> list[list[int]]:
    """An example that is longer than the budget goes alone."""
    parts: list[list[int]] = []
    used = budget
    for member in members:
        if used + lengths[member] > budget or not parts:
            parts.append([])
            used = 0
        parts[-1].append(member)
        used += lengths[member]
    return parts


def _count_rows(features: Any) -> int:
    """The examples of a ready batch: the length of its first tensor, at any depth, or else of its first list."""
    first = features[0] if isinstance(features, list | tuple) and features else features
    if isinstance(first, Mapping) and isinstance(first.get("layout"), Layout):  # its tokens are one row
        return len(first.get("example_offsets", first["layout"].offsets)) - 1
    lengths: list[int] = []
    map_tensors(features, lambda tensor: lengths.extend(tensor.shape[:1]))
    if lengths:
        return lengths[0]
    values = list(first.values()) if isinstance(first, Mapping) else [first, features]
    sized = [value for value in values if getattr(value, "ndim", 0)] or [v for v in values if isinstance(v, list)]
    return len(sized[0]) if sized else 1
