"""Fits a head's output layer to what the model makes of the training rows, in one pass without gradients."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import NamedTuple

import torch
from torch import Tensor, nn

from finetune.data.batching import Batcher, MicroBatch
from finetune.data.inference import Output, infer, plan_batches
from finetune.data.sources import EncodedExamples
from finetune.model.fast.execution import evaluating
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.objective import Objective
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import permutation
from finetune.schema import Example
from finetune.tasks.codec import without
from finetune.tasks.shared.pooled.linear import Fitter, Layer

MOST_ROWS = 10_000
_SECONDS_BETWEEN_LINES = 15

Fit = Callable[[Fitter, Tensor, Tensor], Layer]
"""From the output layer's inputs and the head's targets."""


class Material(NamedTuple):
    examples: EncodedExamples
    batcher: Batcher
    batch_size: int
    seed: int


class _Stopped(Exception):
    pass


class FittedStart(Objective):
    """The head's own loss, from a head that is fitted to the pretrained model: by `fit`, or already."""

    settles = True

    def __init__(self, material: Material, fit: Fit | None = None) -> None:
        self.material, self.fit = material, fit

    def prepare(self, model: Model, runtime: Runtime) -> None:
        super().prepare(model, runtime)
        self.model, self.runtime = model, runtime

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        if not is_start or self.fit is None:
            return True
        examples = self.trained_on(is_whole)
        vectors = self.vectors_of(examples, should_stop)
        return vectors is not None and self.fit_head(self.fit, vectors, examples, should_stop)

    def trained_on(self, is_whole: bool) -> list[Example]:
        """All of them, or of a large file a sample."""
        given = self.material.examples
        count = len(given.examples) - (0 if is_whole else given.late)
        chosen = sorted(permutation(count, self.material.seed, "head")[:MOST_ROWS].tolist())
        return [given.examples[place] for place in chosen]

    def vectors_of(self, examples: Sequence[Example], should_stop: Callable[[], bool]) -> Tensor | None:
        """What the output layer gets for each, on every process. The batches are the same on any number of them."""
        model, runtime, batcher = self.model, self.runtime, self.material.batcher
        plan, own, told_at = plan_batches(examples, self.material.batch_size), {}, time.monotonic()
        with evaluating(model), inputs_of(model.head.classifier) as inputs:

            def decode(output: Output, batch: MicroBatch) -> list[Tensor]:
                return [inputs.pop().float().cpu()]

            for number in range(runtime.rank, len(plan), runtime.processes):
                if should_stop():
                    break
                batch = batcher.collate([without(examples[place], "label") for place in plan[number]])
                own[number] = torch.cat(infer(model, batch, batcher, self.device, decode)[1])
                if time.monotonic() - told_at >= _SECONDS_BETWEEN_LINES:
                    told_at = time.monotonic()
                    logger.info(
                        "Fitting the head: read %d of %d texts.", sum(map(len, plan[: number + 1])), len(examples)
                    )
        parts = {number: part for each in runtime.gather(own) for number, part in each.items()}
        if len(parts) < len(plan):
            return None
        order = torch.tensor([place for batch in plan for place in batch])
        return torch.cat([parts[number] for number in range(len(plan))])[order.argsort()]

    def fit_head(self, fit: Fit, vectors: Tensor, labelled: Sequence[Example], should_stop: Callable[[], bool]) -> bool:
        """False if it was cut short. Any vectors beyond those of `labelled` are for `fit` to use."""
        head = self.model.head
        if not vectors.isfinite().all():  # the steps and the scores tell of such a model
            return True
        targets = head.targets(self.material.batcher.collate(list(map(_without_tokens, labelled))).features)
        layer = self.runtime.on_main(partial(_fitted, fit, vectors.double(), targets, should_stop))
        if layer is None:
            return False
        head.classifier.weight.detach().copy_(layer.weight)
        if head.classifier.bias is not None:
            head.classifier.bias.detach().copy_(layer.bias)
        return True


@contextmanager
def inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """A list that receives what this thread calls the layer with."""
    inputs, thread = list[Tensor](), get_ident()
    with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0]) if get_ident() == thread else None):
        yield inputs


def _without_tokens(example: Example) -> Example:
    """Nearly: collating needs one."""
    return {key: value for key, value in example.items() if key.startswith("label")} | {"input_ids": [0]}


def _fitted(fit: Fit, vectors: Tensor, targets: Tensor, should_stop: Callable[[], bool]) -> Layer | None:
    told_at = time.monotonic()

    def check() -> None:
        nonlocal told_at
        if should_stop():
            raise _Stopped
        if time.monotonic() - told_at >= _SECONDS_BETWEEN_LINES:
            told_at = time.monotonic()
            logger.info("Fitting the head to %d texts.", len(vectors))

    try:
        with torch.autocast("cpu", enabled=False):
            return fit(Fitter(check), vectors, targets)
    except _Stopped:
        return None
