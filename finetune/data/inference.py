"""Running a model without gradients, sorted by length, for small records in input order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from finetune.data.batching import Batcher, MicroBatch, token_counts
from finetune.errors import FinetuneError
from finetune.schema import Record

Output = Any
"""What a head returns beside its loss."""

Decode = Callable[[Output, MicroBatch], Sequence[Record]]


def call_model(model: nn.Module, features: object) -> tuple[Tensor | None, Output]:
    result = model(features)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise FinetuneError(f"A head must return (loss, output); this one returned a {type(result).__name__}.")
    loss, output = result
    if loss is not None and not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise FinetuneError("A head's loss must be a tensor with one number: the mean over the batch's targets.")
    return None if loss is None else loss.reshape(()), output


def loss_of_model(model: nn.Module, features: object) -> Tensor:
    loss, _ = call_model(model, features)
    if loss is None:
        raise FinetuneError(
            "The model returned no loss. Give every training row a 'label' or 'labels'. "
            "A plain module needs loss=, and batches of (inputs, targets)."
        )
    return loss


def plan_batches(examples: Sequence[object], size: int, keep_order: bool = False, room: int = 0) -> list[list[int]]:
    """Positions of like length together, the longest first, so that a lack of memory shows at once.

    A batch has more than `size` examples if they still fit in a `room` of that many tokens.
    """
    lengths = None if keep_order else token_counts(examples)
    order = list(range(len(examples))) if lengths is None else sorted(range(len(lengths)), key=lambda i: -lengths[i])
    plan, start = [], 0
    while start < len(order):
        end = start + (size if lengths is None else max(size, room // max(lengths[order[start]], 1)))
        plan.append(order[start:end])
        start = end
    return plan


def infer(
    model: nn.Module, batch: MicroBatch, batcher: Batcher, device: torch.device, decode: Decode, loss_only: bool = False
) -> tuple[float | None, list[Record]]:
    """The summed loss of a batch and a record for each example. A batch that does not fit is halved."""
    try:
        loss, output = call_model(model, batcher.prepared(batch, loss_only).on(device))
        summed = None if loss is None else float(loss) * batch.targets if batch.targets else 0.0
        return summed, list(decode(output, batch))
    except torch.OutOfMemoryError as error:
        halves = batcher.halve(batch)
        if halves is None:
            raise FinetuneError(
                f"A batch of {batch.size} ran out of device memory without gradients, and cannot be split. "
                "Lower the batch size or --max-length, or use a smaller model."
            ) from error
    (first_loss, first), (second_loss, second) = (
        infer(model, half, batcher, device, decode, loss_only) for half in halves
    )
    return None if first_loss is None or second_loss is None else first_loss + second_loss, first + second
