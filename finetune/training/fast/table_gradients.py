"""One kept gradient for each embedding table and output matrix, since fresh memory of their size is slow on a CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from finetune.model.fast.chunked_loss import gradient_keeper
from finetune.runtime.memory import untouched_zeros


class TableGradients:
    """The gradients are as dense as ever. A step touches few of a table's rows, and clears those."""

    def __init__(self, model: nn.Module | None) -> None:
        tables = [] if model is None else [each for each in model.modules() if isinstance(each, nn.Embedding)]
        self._tables = [table for table in tables if not (table.sparse or table.scale_grad_by_freq)]
        self._kept: dict[Tensor, Tensor] = {}
        self._touched: dict[Tensor, list[Tensor] | None] = {}  # None is any row
        self._is_on = model is not None
        self._hooked: set[Tensor] = set()
        self._of_outputs: dict[Tensor, Tensor] = {}
        self._lent: set[Tensor] = set()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around forward and backward passes."""
        # Someone else's hook expects a dense gradient.
        tables = [table for table in self._tables if table.weight.requires_grad and not table.weight._backward_hooks]
        self._hooked = {table.weight for table in tables}
        with ExitStack() as stack:
            stack.callback(gradient_keeper.reset, gradient_keeper.set(self if self._is_on else None))
            for weight in self._hooked:
                stack.enter_context(weight.register_hook(partial(self._receive, weight)))
            for table in tables:
                stack.callback(setattr, table, "sparse", False)
                table.sparse = True
            yield

    def memory_for(self, weight: Tensor) -> Tensor | None:
        has_hooks = (weight._backward_hooks and weight not in self._hooked) or weight._post_accumulate_grad_hooks
        if has_hooks or not weight.is_leaf or weight.dtype != torch.float32:
            return None
        if weight in self._lent:  # to an earlier micro-batch
            return torch.empty_like(weight)
        if weight not in self._of_outputs:
            self._of_outputs[weight] = torch.empty_like(weight)
        self._lent.add(weight)
        return self._of_outputs[weight]

    def add(self, weight: Tensor, gradient: Tensor) -> None:
        weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        if weight in self._touched:
            self._touched[weight] = None

    def nonzero_part(self, weight: Tensor) -> Tensor:
        """All of a weight's gradient that counts for its norm."""
        gradient = weight.grad
        assert gradient is not None
        if gradient.is_sparse:
            return gradient.coalesce().values()
        rows = self.rows_of(weight)
        return gradient if rows is None else gradient.index_select(0, rows)

    def rows_of(self, weight: Tensor) -> Tensor | None:
        """Those outside which its gradient is zero, if they are known."""
        rows = self._touched.get(weight)
        return None if rows is None else torch.cat(rows).unique()

    def expect_any_change(self) -> None:
        """Before the gradients go to code that may write to other rows."""
        self._touched = dict.fromkeys(self._touched)

    def clear(self) -> None:
        for weight, rows in self._touched.items():
            if rows is None:
                self._kept[weight].zero_()
            else:
                self._kept[weight].index_fill_(0, torch.cat(rows), 0)
        self._touched, self._lent = {}, set()

    def _receive(self, weight: Tensor, gradient: Tensor) -> None:
        """Runs just before autograd adds `gradient` to the weight's."""
        if weight.grad is None and gradient.is_sparse:
            if weight not in self._kept:
                self._kept[weight] = untouched_zeros(weight.shape, weight.dtype)
            weight.grad, self._touched[weight] = self._kept[weight], []
        if (rows := self._touched.get(weight)) is None:
            return
        if gradient.is_sparse:
            rows.append(gradient._indices()[0])
        else:  # a table that is the output layer too
            self._touched[weight] = None
