"""A stand-in for bf16 hardware. torch's own emulation is so slow that it hides all else that a step does."""

import time
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor

PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_", "bmm", "baddbmm")


class Widening:
    """While it lives, bf16 matrices are multiplied in fp32 and the result is rounded, as the hardware would do it."""

    def __init__(self) -> None:
        self.seconds = 0.0  # in these products
        self._library = torch.library.Library("aten", "IMPL")
        self._room = [torch.empty(0) for _ in range(4)]  # kept, since the hardware would need no fresh memory
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            for name in PRODUCTS:
                stock = torch.library.get_kernel(f"aten::{name}", "CPU")
                self._library.impl(name, partial(self._multiply, name, stock), "CPU", with_keyset=True)

    def _multiply(self, name: str, stock: Any, keys: Any, *inputs: Tensor, **options: Any) -> Tensor:
        left, right = inputs[-2:]
        if right.dtype != torch.bfloat16:
            return stock.call_boxed(keys, *inputs, **options)
        shape = torch.Size((*left.shape[:-1], right.shape[-1]))
        result = inputs[0] if name.endswith("_") else options.pop("out", None)
        if result is None:
            result = left.new_empty(shape)
            result.view(-1)[::2048] = 0  # waiting for its pages is no part of the product
        began, product = time.perf_counter(), getattr(torch, name.partition(".")[0].rstrip("_"))
        result.copy_(product(*map(self._widened, inputs, (1, 2, 3)), out=self._space(shape, 0), **options))
        self.seconds += time.perf_counter() - began
        return result

    def _widened(self, values: Tensor, place: int) -> Tensor:
        if not values.is_contiguous() and values.dim() > 1 and values.mT.is_contiguous():
            return self._widened(values.mT, place).mT
        return self._space(values.shape, place).copy_(values)

    def _space(self, shape: torch.Size, place: int) -> Tensor:
        if len(self._room[place]) < shape.numel():
            self._room[place] = torch.empty(shape.numel())
        return self._room[place][: shape.numel()].view(shape)
