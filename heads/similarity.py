"""A bi-encoder: every text of an example passes through the same upstream alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.base import Counterpart, Head, check_choice
from heads.embedding import EmbeddingLayer, EmbeddingPooling
from heads.layout import Features, find_labels
from heads.storage import Config

LOSSES = ("cosine", "contrastive")
_USUAL: Config = {
    "layers": [],
    "normalize": True,
    "prompts": {},
    "default_prompt": None,
    "pools_prompt": True,
    "lower_case": False,
}


class SimilarityHead(Head):
    """Returns `(loss, embeddings [sequences, size])`, each of length 1 unless `normalize` is off.

    `cosine` takes two texts and a score, and is the squared error between their cosine and the score, with
    `score_range` mapped onto 0 to 1. `contrastive` takes an anchor, its positive and any negatives, and is the
    cross-entropy of finding the positive among all positives and negatives of the batch, by cosine times `scale`.
    It needs the feature `text_ids [examples, texts]`, equal for equal texts, to tell duplicates from negatives.

    The rest is what a sentence-transformers model may bring. `layers` come after the pooling. `prompts` go before
    the texts: that named "query" before an example's first, "document" before its others, and `default_prompt` names
    the one for a text alone. Their tokens are left out of the pooling unless it `pools_prompt`.
    """

    accepts_packed = True
    counterpart = Counterpart("AutoModel", output="")

    def __init__(
        self,
        hidden_size: int,
        *,
        loss: str = "cosine",
        pooling: str = "mean",
        score_range: Sequence[float] = (0.0, 1.0),
        scale: float = 20.0,
        layers: Sequence[Mapping[str, Any]] = (),
        normalize: bool = True,
        prompts: Mapping[str, str] | None = None,
        default_prompt: str | None = None,
        pools_prompt: bool = True,
        lower_case: bool = False,
    ) -> None:
        super().__init__()
        check_choice("loss", loss, LOSSES)
        if len(score_range) != 2 or not score_range[0] < score_range[1]:
            raise ValueError(f"score_range is the lowest score and a higher one; got {score_range}.")
        if pooling == "attention" and not pools_prompt:
            raise ValueError("Attention pooling takes all tokens, so it needs pools_prompt.")
        self.hidden_size, self.loss, self.scale = hidden_size, loss, scale
        self.lowest, self.highest = map(float, score_range)
        self.couples_examples = loss == "contrastive"
        self.pooling = EmbeddingPooling(pooling, hidden_size)
        self.layers = nn.Sequential(*map(EmbeddingLayer, layers))
        self.normalize, self.pools_prompt, self.lower_case = normalize, pools_prompt, lower_case
        self.prompts, self.default_prompt = dict(prompts or {}), default_prompt

    def forward(self, features: Features) -> tuple[Tensor | None, Tensor]:
        skipped = features.get("prompt_lengths")  # [examples, texts]
        if skipped is not None:
            count = features["layout"].sequences if "layout" in features else len(features["attention_mask"])
            skipped = skipped[_owners_and_places(features["example_offsets"], count)]
        embeddings = self.embedded(self.pooling(features, skipped))
        if self.loss == "contrastive":
            return self._contrastive_loss(embeddings, features) if "text_ids" in features else None, embeddings
        if (scores := find_labels(features)) is None:
            return None, embeddings
        first, second = self._of_length_one(embeddings).unflatten(0, (len(scores), 2)).unbind(1)
        targets = (scores.flatten().float() - self.lowest) / (self.highest - self.lowest)
        return functional.mse_loss((first * second).sum(-1), targets), embeddings

    @property
    def own_layers(self) -> list[EmbeddingLayer]:
        return [layer for layer in self.layers if isinstance(layer, EmbeddingLayer)]

    def embedded(self, pooled: Tensor) -> Tensor:
        vectors = self.layers(pooled.float()).float()
        return functional.normalize(vectors, dim=-1) if self.normalize else vectors

    def score_of(self, cosine: float) -> float:
        """A cosine in the units of the training scores."""
        return self.lowest + min(max(cosine, 0.0), 1.0) * (self.highest - self.lowest)

    def get_config(self) -> Config:
        layers = [layer.config for layer in self.own_layers]
        own = {name: layers if name == "layers" else getattr(self, name) for name in _USUAL}
        return {
            "hidden_size": self.hidden_size,
            "loss": self.loss,
            "pooling": self.pooling.mode,
            "score_range": [self.lowest, self.highest],
            "scale": self.scale,
            **{name: value for name, value in own.items() if value != _USUAL[name]},
        }

    def contrastive_losses(
        self, embeddings: Tensor, offsets: Tensor, ids: Tensor, rows: slice = slice(None), known: Tensor | None = None
    ) -> Tensor:
        """For these rows of a batch. `known [rows, sequences]` marks more texts that are no negatives."""
        embeddings, starts = self._of_length_one(embeddings), offsets[:-1][rows]
        sequences = torch.arange(len(embeddings), device=embeddings.device)
        owners, places = _owners_and_places(offsets, len(embeddings))
        texts, anchors, positives = ids[owners, places], ids[:, 0, None], ids[:, 1, None]
        # No negative is the anchor's own text, or one that any row of the batch pairs with it, either way round.
        as_anchor = (anchors[rows] == anchors.T).float() @ (positives == texts).float()
        as_positive = (anchors[rows] == positives.T).float() @ (anchors == texts).float()
        is_negative = (places > 0) & (anchors[rows] != texts) & (as_anchor + as_positive == 0)
        competes = (is_negative if known is None else is_negative & ~known) | (sequences == starts[:, None] + 1)
        with torch.autocast(embeddings.device.type, enabled=False):  # half precision cannot tell close cosines apart
            logits = self.scale * embeddings[starts] @ embeddings.T
        return functional.cross_entropy(logits.masked_fill(~competes, -torch.inf), starts + 1, reduction="none")

    def _contrastive_loss(self, embeddings: Tensor, features: Features) -> Tensor:
        return self.contrastive_losses(embeddings, features["example_offsets"], features["text_ids"]).mean()

    def _of_length_one(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.normalize else functional.normalize(embeddings, dim=-1)


def _owners_and_places(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each sequence's example, and its place in that."""
    sequences = torch.arange(count, device=offsets.device)
    owners = torch.bucketize(sequences, offsets[1:], right=True)
    return owners, sequences - offsets[owners]
