"""One label for each example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.base import Head
from heads.bodies import ConvolutionalBody, RecurrentBody
from heads.layout import IGNORED_LABEL, Features, find_labels, packed_states
from heads.pooling import Pooling

BODIES = ("linear", "pooler", "feedforward", "lstm", "gru", "cnn")

Label = str | int


class ClassificationHead(Head):
    """Pools the token states and returns `(cross-entropy, logits [examples, labels])`.

    `labels` holds the label names, or is their number. An `lstm`, `gru` or `cnn` body runs over the tokens before
    pooling, a `feedforward` one after it. With `inputs` texts an example, their pooled vectors are concatenated.
    """

    accepts_packed = True
    loss_weights: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        labels: Sequence[Label] | int,
        *,
        pooling: str = "mean",
        body: str = "linear",
        body_size: int = 256,
        dropout: float = 0.1,
        class_weights: Sequence[float] | Mapping[Label, float] | None = None,
        label_smoothing: float = 0.0,
        inputs: int = 1,
    ) -> None:
        super().__init__()
        self.labels: list[Label] = list(range(labels)) if isinstance(labels, int) else list(map(_plain, labels))
        self._ids = {str(label): i for i, label in enumerate(self.labels)}  # a file gives 7 as "7"
        self._has_numeric_names = all(name.removeprefix("-").isdecimal() for name in self._ids)
        if len(self._ids) < max(len(self.labels), 2):
            raise ValueError(f"labels must name two or more classes, each once; got {self.labels[:20]}.")
        if body not in BODIES:
            raise ValueError(f"Unknown body {body!r}. Choose one of: {', '.join(BODIES)}.")
        self.class_weights = self._listed_weights(class_weights)
        self.label_smoothing = label_smoothing
        self._config = {
            "hidden_size": hidden_size,
            "labels": self.labels,
            "pooling": pooling,
            "body": body,
            "body_size": body_size,
            "dropout": dropout,
            "class_weights": self.class_weights,
            "label_smoothing": label_smoothing,
            "inputs": inputs,
        }

        self.body: RecurrentBody | ConvolutionalBody | None = None
        if body in ("lstm", "gru"):
            self.body = RecurrentBody(body, hidden_size, body_size)
        elif body == "cnn":
            self.body = ConvolutionalBody(hidden_size, body_size)
        width = hidden_size if self.body is None else self.body.output_size
        self.pooling = Pooling(pooling, width)
        self.dropout = nn.Dropout(dropout)
        self._pooled_size = width * inputs
        self.pooler = nn.Linear(self._pooled_size, self._pooled_size) if body == "pooler" else None
        self.dense = nn.Linear(self._pooled_size, body_size) if body == "feedforward" else None
        self.classifier = nn.Linear(self._pooled_size if self.dense is None else body_size, len(self.labels))
        weights = None if self.class_weights is None else torch.tensor(self.class_weights)
        self.register_buffer("loss_weights", weights, persistent=False)

    def forward(self, features: Features | Sequence[Features]) -> tuple[Tensor | None, Tensor]:
        parts = [features] if isinstance(features, Mapping) else features
        pooled = torch.cat([self._pool(part) for part in parts], -1)
        targets = self.targets(features)
        pooled = pooled.reshape(-1, self._pooled_size)
        if self.pooler is not None:
            pooled = self.pooler(pooled).tanh()
        if self.dense is not None:
            pooled = functional.gelu(self.dense(self.dropout(pooled)))
        logits = self.classifier(self.dropout(pooled)).float()
        if targets is None:
            return None, logits
        targets = targets.to(logits.device)
        loss = functional.cross_entropy(logits, targets, self.loss_weights, label_smoothing=self.label_smoothing)
        return loss, logits

    def count_targets(self, features: Features | Sequence[Features]) -> float | None:
        targets = self.targets(features)
        if targets is None:
            return None
        ids = targets[targets != IGNORED_LABEL].tolist()
        # A weighted cross-entropy divides by the sum of its targets' weights.
        return len(ids) if self.class_weights is None else sum(self.class_weights[i] for i in ids)

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """Those that train at the body's learning rate."""
        return [] if self.pooler is None else list(self.pooler.parameters())

    def label_id(self, label: Any) -> int:
        """The row of a label, given by name or, unless the names are numbers themselves, by number."""
        label = _plain(label)
        if str(label) in self._ids:
            return self._ids[str(label)]
        if label in self.labels:  # 1.0 or True for 1
            return self.labels.index(label)
        is_row = isinstance(label, int) and 0 <= label < len(self.labels) and not self._has_numeric_names
        if is_row or label == IGNORED_LABEL:
            return int(label)
        known = ", ".join(map(repr, self.labels[:10])) + (", ..." if len(self.labels) > 10 else "")
        raise ValueError(f"the label {label!r} is not among the model's {len(self.labels)} labels ({known})")

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    def _pool(self, features: Mapping[str, Any]) -> Tensor:
        states, layout = packed_states(features)
        if states.shape[-1] != self._config["hidden_size"]:
            raise ValueError(
                f"The head's hidden_size is {self._config['hidden_size']}, but the upstream's is {states.shape[-1]}."
            )
        return self.pooling.pool(states if self.body is None else self.body(states, layout), layout)

    def targets(self, features: Features | Sequence[Features]) -> Tensor | None:
        """The label ids of a batch, if it has labels."""
        labels = find_labels(features if isinstance(features, Mapping) else features[0])
        if labels is None:
            return None
        return labels.flatten() if isinstance(labels, Tensor) else torch.tensor(list(map(self.label_id, labels)))

    def _listed_weights(self, weights: Sequence[float] | Mapping[Label, float] | None) -> list[float] | None:
        if weights is None:
            return None
        if isinstance(weights, Mapping):
            by_id = {self.label_id(label): weight for label, weight in weights.items()}
            weights = [by_id.get(i, 1.0) for i in range(len(self.labels))]
        if len(weights) != len(self.labels) or min(weights) <= 0:
            raise ValueError(f"class_weights needs a positive number for each of the {len(self.labels)} labels.")
        return [float(weight) for weight in weights]


def _plain(label: Any) -> Any:
    """A numpy or torch scalar as a Python one."""
    return label.tolist() if hasattr(label, "tolist") else label
