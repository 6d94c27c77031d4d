"""Adam for the rows of an embedding table that have had a gradient. The others have zero moments, and only decay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from finetune.runtime.memory import untouched_zeros
from finetune.training.fast.table_gradients import TableGradients

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LEAST_ROWS = 4096
_MOST_SHARE = 0.25  # beyond it, gathering the rows costs what it saves
_ROW_STEP = 16  # the kernel rounds otherwise in a last, part-filled vector


class TableRows:
    """Weights and state keep their shapes, and hold after each step what the whole update would have left there."""

    def __init__(self, optimizer: Optimizer, tables: TableGradients) -> None:
        self._optimizer, self._tables = optimizer, tables
        self._in_use: dict[Tensor, tuple[Tensor, Tensor]] = {}  # which rows, and the moments that this was read from

    @contextmanager
    def in_place_of_tables(self, is_bad: Tensor) -> Iterator[None]:
        """Around the step of a fused Adam."""
        earlier, self._in_use = self._in_use, {}  # a whole update may reach any row
        with ExitStack() as stack:
            for group in self._optimizer.param_groups:
                if not group["amsgrad"] and (group["decoupled_weight_decay"] or not group["weight_decay"]):
                    for weight in [each for each in group["params"] if each.dim() == 2 and len(each) >= _LEAST_ROWS]:
                        if (rows := self._rows_to_update(weight, earlier.get(weight))) is not None:
                            stack.enter_context(self._gathered(weight, rows, group, is_bad))
            yield

    def _rows_to_update(self, weight: Tensor, known: tuple[Tensor, Tensor] | None) -> Tensor | None:
        if (touched := self._tables.rows_of(weight)) is None or weight.grad is None:
            return None
        if not (state := self._optimizer.state[weight]):
            state.update(
                step=torch.zeros(()), **{name: untouched_zeros(weight.shape, weight.dtype) for name in _MOMENTS}
            )
            known = torch.zeros(len(weight), dtype=torch.bool), state["exp_avg"]
        if known is None or known[1] is not state["exp_avg"]:
            known = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1), state["exp_avg"]
        self._in_use[weight] = known
        known[0][touched] = True
        rows = known[0].nonzero().squeeze(1)
        return (
            torch.cat([rows, rows[:1].repeat(-len(rows) % _ROW_STEP)])
            if len(rows) <= _MOST_SHARE * len(weight)
            else None
        )

    @contextmanager
    def _gathered(self, weight: Tensor, rows: Tensor, group: dict[str, Any], is_bad: Tensor) -> Iterator[None]:
        table, gradient, states = weight.detach(), weight.grad, self._optimizer.state
        assert gradient is not None
        part = table.index_select(0, rows)
        part.grad, weight.grad = gradient.index_select(0, rows), None
        states[part] = states[weight] | {name: states[weight][name].index_select(0, rows) for name in _MOMENTS}
        group["params"].append(part)
        try:
            yield
        finally:
            group["params"].pop()
            weight.grad, state = gradient, states.pop(part)
        if not is_bad:
            if group["weight_decay"]:
                table.mul_(1 - float(group["lr"]) * group["weight_decay"])
            table.index_copy_(0, rows, part)
            for name in _MOMENTS:
                states[weight][name].index_copy_(0, rows, state[name])
