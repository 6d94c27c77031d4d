"""Keeping host memory low."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a table of which few rows are used. `torch.zeros` writes every page; these come as they are needed."""
    pages = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would bring a thousand rows for one
        with suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[: math.prod(shape)].view(*shape).detach()


def return_freed_memory() -> None:
    """After keeping small parts of large tensors. glibc would hold on to the gaps, which are several times as large."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
