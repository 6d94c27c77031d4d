"""From token states to an embedding, in the ways that sentence-transformers' models have."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.base import check_choice
from heads.layout import Features, packed_states
from heads.pooling import POOLING_MODES, Pooling

JOINABLE_MODES = ("first", "max", "mean", "root", "weighted", "last")


class EmbeddingPooling(Pooling):
    """Also `root`, the sum over the root of the length, and `weighted`, a mean in which a token counts by its position.

    Modes that are joined by "+" give their vectors end to end.
    """

    def __init__(self, mode: str, hidden_size: int) -> None:
        super().__init__(mode if mode in POOLING_MODES else "mean", hidden_size)
        self.mode, self.modes = mode, mode.split("+")
        for each in self.modes:
            check_choice("pooling", each, JOINABLE_MODES + ("attention",) * (len(self.modes) == 1))

    def forward(self, features: Features, skipped: Tensor | None = None) -> Tensor:
        """`skipped` counts the tokens at the start of each sequence that are left out."""
        if skipped is None and self.mode in POOLING_MODES:
            return super().forward(features)
        states, layout = packed_states(features)
        return self.of_padded(layout.pad(states.float()), layout.mask(), skipped)

    def of_padded(self, states: Tensor, mask: Tensor, skipped: Tensor | None) -> Tensor:
        """With the padding on the right. It can be traced."""
        positions, lengths = mask.long().cumsum(1), mask.long().sum(1, keepdim=True)
        before = torch.zeros_like(lengths) if skipped is None else torch.minimum(skipped[:, None], lengths - 1)
        is_pooled = mask.bool() & (positions > before)
        states = states.masked_fill(~is_pooled[..., None], 0)

        def pooled(mode: str) -> Tensor:
            if mode == "max":
                return states.masked_fill(~is_pooled[..., None], -torch.inf).amax(1)
            ends = {"first": before + 1, "last": lengths}
            weights = positions == ends[mode] if mode in ends else positions if mode == "weighted" else is_pooled
            weights = weights.float() * is_pooled.float()
            total = weights.sum(1, keepdim=True)
            return (states * weights[..., None]).sum(1) / (total.sqrt() if mode == "root" else total)

        return torch.cat(list(map(pooled, self.modes)), 1)


class EmbeddingLayer(nn.Module):
    """A `Dense`, `LayerNorm`, `Dropout` or `Normalize`. Its settings and weights have sentence-transformers' names."""

    KINDS = ("Dense", "LayerNorm", "Dropout", "Normalize")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.config, self.kind = dict(config), config["type"]
        check_choice("layer", self.kind, self.KINDS)
        if self.kind == "Dense":
            sizes = config["in_features"], config["out_features"]
            self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
            self.activation_function = _activation(config.get("activation_function", "torch.nn.Tanh"))
            if config.get("use_residual"):
                self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)
        elif self.kind == "LayerNorm":
            self.norm = nn.LayerNorm(config["dimension"])
        elif self.kind == "Dropout":
            self.dropout = nn.Dropout(config.get("dropout", 0.2))

    def forward(self, vectors: Tensor) -> Tensor:
        if self.kind == "Dense":
            result = self.activation_function(self.linear(vectors))
            return result + self.residual(vectors) if self.config.get("use_residual") else result
        if self.kind == "Normalize":
            return functional.normalize(vectors, dim=-1)
        return self.norm(vectors) if self.kind == "LayerNorm" else self.dropout(vectors)


def _activation(name: str) -> nn.Module:
    found = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ValueError(f"The activation {name} is none of torch.nn's.")
    return found()
