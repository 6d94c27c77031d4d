"""Host memory that costs nothing until it is written."""

import math
import mmap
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
