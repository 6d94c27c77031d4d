"""What the trainer may ask of a head. A plain `nn.Module` gets the same defaults."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

from torch import nn

from heads import storage
from heads.layout import Features


class Head(nn.Module):
    """`forward(features)` returns `(loss, output)`. The loss is a mean over the targets, or None without labels."""

    accepts_packed = False
    """Whether `forward` takes the padding-free layout in place of `[batch, length, hidden]` and a mask."""

    couples_examples = False
    """Whether one example's loss depends on the others in its micro-batch, which is then never split."""

    _ragged_features: tuple[str, ...] | None = ()
    """Those that may be padded further for fixed shapes. None is any with a whole number for each token."""

    def count_targets(self, features: Features) -> float | None:
        """What the loss of this batch is a mean over. None stands for its examples. Called on the host."""
        return None

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return {}

    def save(self, folder: storage.PathLike) -> None:
        storage.save_module(self, folder)

    @classmethod
    def load(cls, folder: storage.PathLike) -> Self:
        return storage.load_module(cls, Path(folder))

    def load_saved(self, output_path: storage.PathLike) -> Self:
        """Restore the weights in place, from this module's folder or the whole model's."""
        storage.load_weights(self, storage.folder_of(self, output_path))
        return self
