"""Per-example arrays joined into the whole-set arrays that `transformers.Trainer` would give."""

from collections.abc import Sequence
from typing import Any

import numpy as np

PADDING = -100


def stack(examples: Sequence) -> Any:
    """Stack along a new first axis, padding ragged arrays. Tuples of arrays become a tuple of stacks."""
    if len(examples) == 0:
        return np.empty(0)
    if examples[0] is None:
        return None
    if isinstance(examples[0], tuple):
        return tuple(stack(part) for part in zip(*examples, strict=True))
    arrays = [np.asarray(example) for example in examples]
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(f"Examples differ in their number of axes and cannot be stacked: {sorted(shapes)[:5]}.")
    # An empty list has no type of its own, and int8 widens the types that cannot hold the padding.
    dtype = np.result_type(np.int8, *{array.dtype for array in arrays if array.size})
    stacked = np.full((len(arrays), *map(max, *shapes)), PADDING, dtype=dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
