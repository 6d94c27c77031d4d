"""Turns each process's mean gradient over its own targets into the mean over all, beginning in the last backward pass.

DistributedDataParallel would need every process to take as many passes, and to use every weight. Here each sends the
same buckets in the same order, once a step, whatever it has done. A weight that no process used keeps no gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from finetune.runtime import shards

_BUCKET_ELEMENTS = 1 << 23


class Reduced(NamedTuple):
    loss: Tensor
    targets: float
    sums: list[float]


class Reduction:
    """For one window. `factor` times this process's gradient is its sum over the targets."""

    def __init__(self, weights: Sequence[Tensor], factor: float) -> None:
        self._weights, self._factor = [weight for weight in weights if weight.requires_grad], factor
        self._buckets = list(_buckets(each for each in reversed(self._weights) if not shards.is_sharded(each)))
        self._sent: list[tuple[Tensor, dist.Work]] = []
        self._gone: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self._is_spoilt = self.was_surprised = False

    @contextmanager
    def sending_during(self, loss: Tensor) -> Iterator[None]:
        """Around the last backward pass. A bucket leaves as soon as its gradients are complete."""
        coming = _weights_below(loss)

        def arrived(weight: Tensor) -> None:
            if weight in self._gone:  # from a pass inside this one, as under reentrant checkpointing
                self._is_spoilt = self.was_surprised = True
            coming.discard(weight)
            while len(self._sent) < len(self._buckets) and coming.isdisjoint(self._buckets[len(self._sent)]):
                self._send()

        with ExitStack() as stack:
            for weight in self._weights:
                stack.enter_context(weight.register_post_accumulate_grad_hook(arrived))
            yield

    def start_over(self) -> None:
        """The window is computed again, which what has been sent knows nothing of."""
        self._is_spoilt |= bool(self._sent)

    def finish(
        self, factor: float, loss: Tensor, targets: float, numbers: Sequence[float], used_shards: set[Tensor]
    ) -> Reduced | None:
        """Also adds up the `numbers`. None, on every process, means that one sent too early: all must start over."""
        self._is_spoilt |= bool(self._sent) and factor != self._factor
        self._factor = factor
        while len(self._sent) < len(self._buckets):
            self._send()
        uses = [weight in self._used or weight in used_shards for weight in self._weights]
        counts = torch.tensor([0, self._is_spoilt, targets, *numbers, *uses], dtype=torch.float64).to(loss.device)
        counts[0] = loss.double() * targets
        dist.all_reduce(counts)
        _, is_spoilt, total, *rest = counts.tolist()
        for flat, work in self._sent:
            work.wait()
            flat.div_(total or 1)
        for weight, users in zip(self._weights, rest[len(numbers) :], strict=True):
            if not users:
                weight.grad = None
        return None if is_spoilt else Reduced((counts[0] / (total or 1)).float(), total, rest[: len(numbers)])

    @torch.no_grad()
    def _send(self) -> None:
        """The bucket takes the gradients' place, so that they are not held twice."""
        bucket = self._buckets[len(self._sent)]
        sizes = [weight.numel() for weight in bucket]
        flat = bucket[0].new_empty(sum(sizes))
        for weight, values in zip(bucket, flat.split(sizes), strict=True):
            view = values.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride())
            if weight.grad is None:
                view.zero_()
            else:
                torch.mul(weight.grad.to_dense(), self._factor, out=view)
                self._used.add(weight)
            weight.grad = view
        self._gone.update(bucket)
        self._sent.append((flat, dist.all_reduce(flat, async_op=True)))


def _weights_below(loss: Tensor) -> set[Tensor]:
    nodes, seen = [loss.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _buckets(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for weight in weights:
        if bucket and (size + weight.numel() > _BUCKET_ELEMENTS or weight.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.numel()
    if bucket:
        yield bucket
