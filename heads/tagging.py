"""One tag for each word."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from heads.base import FOR_TOKENS, Counterpart, Head, check_choice
from heads.bodies import RNNS, recurred
from heads.crf import CRF
from heads.labels import IGNORED_LABEL
from heads.layout import Features, packed_states
from heads.pooled import ACTIVATIONS
from heads.storage import Config
from heads.tags import ENTITY_TAG, SCHEMES, Transitions, allowed_transitions, best_path, scheme_of

BODIES = ("linear", "lstm", "gru")


class TaggingHead(Head):
    """Returns `(loss, scores [sequences, words, tags])`; `decode` turns a text's scores into tags.

    Beside the token states it reads these features, padded on the right: `word_positions` `[sequences, words]`,
    the token that stands for each word; `word_count` `[sequences]`; `labels` `[sequences, words]`; and optionally
    `cut_ends` `[sequences, 2]`, whether the sequence starts and ends inside a longer text.

    `scheme` is one of `SCHEMES` or "plain"; by default it is judged from `tags`. Tags that the scheme needs for
    an entity type are added if they are missing. A head that is not `constrained` adds none, and gives each word
    its likeliest tag even where that breaks the scheme, as transformers' taggers do.

    `activation` and `norm_eps` add the dense layer and layer norm that some of transformers' taggers begin with.
    """

    accepts_packed = True
    counterpart = Counterpart(FOR_TOKENS, dense="dense", labels="tags")
    ragged_features = ("word_positions", "labels")

    def __init__(
        self,
        hidden_size: int,
        tags: Sequence[str],
        *,
        scheme: str | None = None,
        body: str = "linear",
        body_size: int = 256,
        crf: bool = False,
        dropout: float = 0.1,
        activation: str | None = None,
        norm_eps: float | None = None,
        constrained: bool = True,
    ) -> None:
        super().__init__()
        if not all(isinstance(tag, str) for tag in tags) or len(set(tags)) < max(len(tags), 2):
            raise ValueError(f"tags must name two or more tags, each once and as text; got {list(tags)[:20]}.")
        check_choice("body", body, BODIES)
        check_choice("activation", activation or "tanh", ACTIVATIONS)
        self.scheme = scheme or scheme_of(tags)
        kept_to = self.scheme if constrained else "plain"
        self.tags = _completed(tags, kept_to)
        self._config: Config = {
            "hidden_size": hidden_size,
            "tags": self.tags,
            "scheme": self.scheme,
            "body": body,
            "body_size": body_size,
            "crf": crf,
            "dropout": dropout,
        }
        # Only where they are in use, so that a subclass that lists its arguments need not know them.
        self._config |= {} if activation is None else {"activation": activation}
        self._config |= {} if norm_eps is None else {"norm_eps": norm_eps}
        self._config |= {} if constrained else {"constrained": False}
        self.dense = nn.Identity() if activation is None else nn.Linear(hidden_size, hidden_size)
        self.activation = nn.Identity() if activation is None else ACTIVATIONS[activation]()
        self.norm = nn.Identity() if norm_eps is None else nn.LayerNorm(hidden_size, norm_eps)
        self.dropout = nn.Dropout(dropout)
        recurrent = RNNS.get(body)
        self.rnn = recurrent(hidden_size, body_size, batch_first=True, bidirectional=True) if recurrent else None
        self.classifier = nn.Linear(2 * body_size if recurrent else hidden_size, len(self.tags))
        allowed = allowed_transitions(self.tags, kept_to)
        self.crf = CRF(allowed) if crf else None
        self._constraints = Transitions(*(np.where(each, 0, -np.inf).astype(np.float32) for each in allowed))

    def forward(self, features: Features) -> tuple[Tensor | None, Tensor]:
        words, counts = self.norm(self.activation(self.dense(self._word_states(features)))), features["word_count"]
        if self.rnn is not None:
            words = recurred(self.rnn, self.dropout(words), counts)
        scores = self.classifier(self.dropout(words)).float()
        labels = features.get("labels")
        if labels is None:
            return None, scores
        if self.crf is None:
            total = functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), reduction="sum")
        else:
            mask = torch.arange(scores.shape[1], device=scores.device) < counts[:, None]
            total = self.crf(scores, labels, mask, features.get("cut_ends", mask.new_zeros(len(mask), 2))).sum()
        return total / (labels != IGNORED_LABEL).sum().clamp(min=1), scores

    def count_targets(self, features: Features) -> float | None:
        labels = features.get("labels")
        return None if labels is None else int((labels != IGNORED_LABEL).sum())

    def decode(self, scores: Tensor) -> list[str]:
        """The best tags for one whole text's `[words, tags]`, among those that the scheme allows."""
        return [self.tags[i] for i in best_path(scores.detach().cpu().double().numpy(), self.transitions)]

    @property
    def transitions(self) -> Transitions[np.ndarray] | None:
        """What each transition adds to a sequence's score; minus infinity where forbidden. None if all are alike."""
        if self.crf is not None:
            return Transitions(*(each.detach().cpu().numpy() for each in self.crf.scores()))
        return None if self.scheme == "plain" else self._constraints

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """Those that train at the body's learning rate."""
        return [*self.dense.parameters(), *self.norm.parameters()]

    def get_config(self) -> Config:
        return dict(self._config)

    def _word_states(self, features: Features) -> Tensor:
        states, layout = packed_states(features, self._config["hidden_size"])
        if "word_positions" not in features or "word_count" not in features:
            raise ValueError("A TaggingHead needs 'word_positions' and 'word_count'. Give rows of 'words' and 'tags'.")
        index = layout.offsets[:-1, None] + features["word_positions"]
        return states.index_select(0, index.flatten()).unflatten(0, tuple(index.shape))


def _completed(tags: Sequence[str], scheme: str) -> list[str]:
    if scheme == "plain":
        return list(tags)
    if scheme not in SCHEMES:
        raise ValueError(f"Unknown scheme {scheme!r}. Choose one of: {', '.join(SCHEMES)}, plain.")
    prefixes = "B" + SCHEMES[scheme]
    if strays := [tag for tag in tags if tag != "O" and not (ENTITY_TAG.fullmatch(tag) and tag[0] in prefixes)]:
        raise ValueError(f"The scheme {scheme} has no tag such as {strays[0]!r}. Correct it, or pass another scheme=.")
    return list(dict.fromkeys([*tags, "O", *(prefix + tag[1:] for tag in tags if tag != "O" for prefix in prefixes)]))
