"""A number for each example."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.layout import Features, find_labels, packed_states
from heads.pooled import Batch, PooledHead, first_input

_LEAST_VARIANCE = 1e-3  # cosines that hardly vary would get a slope that magnifies dropout's noise


class RegressionHead(PooledHead):
    """Returns `(mean squared error in standard units, values [examples] in the targets' own units)`.

    `targets` holds the training targets. Their mean and standard deviation are saved with the weights,
    and let one learning rate suit every scale. `compares_pair` adds a multiple of the cosine between the mean states
    of a pair's two texts, which `token_type_ids` tells apart: a linear layer would have to learn that from nothing.
    """

    accepts_packed = True
    mean: Tensor
    scale: Tensor

    def __init__(
        self,
        hidden_size: int,
        targets: Sequence[float] | None = None,
        *,
        pooling: str = "mean",
        body: str = "linear",
        body_size: int = 256,
        dropout: float = 0.1,
        inputs: int = 1,
        compares_pair: bool = False,
    ) -> None:
        super().__init__(
            hidden_size, 1, pooling=pooling, body=body, body_size=body_size, dropout=dropout, inputs=inputs
        )
        values = torch.as_tensor([-1, 1] if targets is None else targets, dtype=torch.float64)
        if not values.isfinite().all() or len(values.unique()) < 2:
            raise ValueError("targets must hold the training targets: finite numbers that are not all the same.")
        self.register_buffer("mean", values.mean())
        self.register_buffer("scale", values.std(correction=0))
        self._config["compares_pair"] = compares_pair
        self.comparison = nn.Linear(1, 1) if compares_pair else None

    def forward(self, features: Batch) -> tuple[Tensor | None, Tensor]:
        standard, targets = self.logits(features)[:, 0], self.targets(features)
        if self.comparison is not None:
            with torch.autocast(standard.device.type, enabled=False):
                standard = standard + self.comparison(_pair_cosines(first_input(features)))[:, 0]
        values = self.mean + self.scale * standard.double()
        if targets is None:
            return None, values
        return functional.mse_loss(standard, ((targets.to(standard.device) - self.mean) / self.scale).float()), values

    @torch.no_grad()
    def start_from_cosines(self, batches: Iterable[Features]) -> None:
        """Begin as the least-squares line through the cosines of some labelled batches of an upstream's output."""
        assert self.comparison is not None
        pairs = [(_pair_cosines(features)[:, 0], self.targets(features)) for features in batches]
        cosines, targets = (torch.cat(column).double() for column in zip(*pairs, strict=True))
        covariances = torch.stack([cosines, (targets - self.mean) / self.scale]).cov()
        slope = covariances[0, 1] / (covariances[0, 0] + _LEAST_VARIANCE)
        self.comparison.weight.fill_(slope)
        self.comparison.bias.fill_(-slope * cosines.mean())
        self.classifier.weight.zero_()
        self.classifier.bias.zero_()

    def targets(self, features: Batch) -> Tensor | None:
        """The targets of a batch in double precision. `label_remainder` holds what fp32 labels have lost."""
        features = first_input(features)
        if (labels := find_labels(features)) is None:
            return None
        return torch.as_tensor(labels, dtype=torch.float64).flatten() + features.get("label_remainder", 0)


def _pair_cosines(features: Features) -> Tensor:
    """`[sequences, 1]`."""
    if "token_type_ids" not in features:
        raise ValueError("compares_pair needs the feature 'token_type_ids', which this tokenizer does not give.")
    states, layout = packed_states(features)
    types = features["token_type_ids"]
    is_second = (types[0] if "layout" in features else types[features["attention_mask"].bool()]) > 0
    members = layout.sequence_ids == torch.arange(layout.sequences, device=states.device)[:, None]
    first, second = ((members & part).float() @ states.float() for part in (~is_second, is_second))
    return functional.cosine_similarity(first, second)[:, None]
