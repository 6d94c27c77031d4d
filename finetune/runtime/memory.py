"""Keeping host memory low, and quick to get."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as mallopt numbers them
_LARGEST_ON_THE_HEAP = 1 << 25  # glibc's thresholds rise by themselves, to this and to twice this


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For a table of which few rows are used. `torch.zeros` writes every page; these come as they are needed."""
    pages = mmap.mmap(-1, max(math.prod(shape), 1) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # a huge page would bring a thousand rows for one
        with suppress(OSError):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)[: math.prod(shape)].view(*shape).detach()


def return_freed_memory() -> None:
    """After keeping small parts of large tensors. glibc would hold on to the gaps, which are several times as large."""
    if trim := _of_glibc("malloc_trim"):
        trim(0)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Around training on a CPU. glibc would return each step's gradients, and the next would wait for fresh pages."""
    is_tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or not (tune := _of_glibc("mallopt")):
        yield
        return
    tune(_MMAP_THRESHOLD, _LARGEST_ON_THE_HEAP)
    tune(_TRIM_THRESHOLD, -1)  # never
    try:
        yield
    finally:
        tune(_TRIM_THRESHOLD, 2 * _LARGEST_ON_THE_HEAP)
        return_freed_memory()


def _of_glibc(name: str) -> Callable[..., int] | None:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
