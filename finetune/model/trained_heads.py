"""What a pretrained model or an earlier run has learnt beyond its body."""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

from finetune.model.folders import EXPORTED_HEAD, MODEL_DESCRIPTION, module_folders, storage_errors
from finetune.model.pretrained import quiet_transformers, read_config
from finetune.model.upstream import Upstream
from heads import storage
from heads.base import Head
from heads.pooled import ACTIVATIONS
from heads.ranking import RankingHead

logger = logging.getLogger("finetune")

SavedHead = TypeVar("SavedHead", bound=Head)

_PROBE = ("which of the two is red", "the fox is red and the owl is not")
_POOLING_OF_FLAG = {"cls_token": "first", "lasttoken": "last", "max_tokens": "max", "mean_tokens": "mean"}
_POOLING_OF_NAME = {"cls": "first", "lasttoken": "last", "max": "max", "mean": "mean"}


def head_folder(name: str, kind: type, head_name: str = "") -> Path | None:
    """Where a run, a checkpoint or an export has a head that a `kind` can start from, right on its upstream.

    Of several, it is the one with the same name, or the only one that suits.
    """
    with storage_errors():
        folders = module_folders(Path(name))[1:]
        names = list(storage.read_json(folders[0].parent / MODEL_DESCRIPTION).get("heads") or ()) if folders else []
        if not folders and (Path(name, EXPORTED_HEAD) / storage.DESCRIPTION).exists():
            folders = [Path(name, EXPORTED_HEAD)]
        if len(folders) > 1 and not names:
            return None
        if head_name in names:
            folders = [folders[names.index(head_name)]]
        classes = {each.__name__ for each in kind.__mro__}
        described = (folder for folder in folders if (folder / storage.DESCRIPTION).exists())
        suited = [
            each for each in described if storage.read_json(each / storage.DESCRIPTION, "class")["class"] in classes
        ]
        if len(suited) != 1:
            return None
        storage.verified_config(suited[0])
    return suited[0]


def saved_head(name: str, kind: type[SavedHead]) -> SavedHead | None:
    folder = head_folder(name, kind)
    with storage_errors():
        return None if folder is None else kind.load(folder)


def rebuilt(head: nn.Module, kind: type, config: Mapping[str, Any]) -> Any:
    """Another head, with the weights of `head` that fit: those hold what the data gave it, such as priors."""
    other = kind(**config)
    shapes = {name: value.shape for name, value in other.state_dict().items()}
    other.load_state_dict({k: v for k, v in head.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    return other


def published_pooling(name: str) -> str | None:
    """The pooling with which a sentence-transformers model was trained."""
    try:
        path = transformers.utils.cached_file(name, "1_Pooling/config.json")
        config = json.loads(Path(str(path)).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None
    flagged = (mode for flag, mode in _POOLING_OF_FLAG.items() if config.get(f"pooling_mode_{flag}"))
    return next(flagged, _POOLING_OF_NAME.get(str(config.get("pooling_mode"))))


def reranker_head(name: str, upstream: Upstream) -> RankingHead | None:
    """The head of a transformers sequence classifier with one output, or of a ranking run. None for other models."""
    if (saved := saved_head(name, RankingHead)) is not None or module_folders(Path(name)):
        return saved
    with quiet_transformers():
        config = read_config(name)
        if not any(each.endswith("ForSequenceClassification") for each in config.architectures or ()):
            return None
        if config.num_labels != 1 or config.is_encoder_decoder:
            logger.warning("The head of %s is not one that scores a pair with one number, so a fresh one trains.", name)
            return None
        stock = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
    if (head := _matching_head(stock.eval(), upstream)) is None:
        logger.warning("The head of %s is of a kind that cannot be kept, so a fresh one trains.", name)
    return head


@torch.no_grad()
def _matching_head(stock: Any, upstream: Upstream) -> RankingHead | None:
    """Each family wires the same few layers in its own way, so take the wiring that gives the model's own logit."""
    body = set(stock.base_model.modules())
    pooler = getattr(stock.base_model, "pooler", None) or nn.Identity()
    layers = [*pooler.modules(), *(module for module in stock.modules() if module not in body)]
    linears = [layer for layer in layers if isinstance(layer, nn.Linear)]
    norm = next((layer for layer in layers if isinstance(layer, nn.LayerNorm)), None)
    if not 1 <= len(linears) <= 2 or any(layer.in_features != upstream.hidden_size for layer in linears):
        return None
    dense = linears[0] if len(linears) == 2 else None

    encoded = upstream.tokenizer(*_PROBE, return_tensors="pt")
    inputs = {key: value for key, value in encoded.items() if key in upstream.input_names}
    features = {"token_embeddings": stock.base_model(**inputs).last_hidden_state}
    wanted = stock(**inputs).logits.flatten()
    dropout = next((layer.p for layer in layers if isinstance(layer, nn.Dropout)), 0.0)
    trials = []
    for pooling, activation in itertools.product(("first", "last", "mean"), ACTIVATIONS if dense else [None]):
        norm_eps = None if norm is None else norm.eps
        head = RankingHead(
            upstream.hidden_size, pooling=pooling, activation=activation, norm_eps=norm_eps, dropout=dropout
        )
        for ours, theirs in ((head.dense, dense), (head.norm, norm), (head.scorer, linears[-1])):
            if theirs is not None:
                bias = torch.zeros(len(theirs.weight)) if theirs.bias is None else theirs.bias
                ours.load_state_dict({"weight": theirs.weight, "bias": bias})
        trials.append((float((head.eval()(features)[1] - wanted).abs()), head))
    error, head = min(trials, key=lambda trial: trial[0])
    return head.train() if error < 1e-4 else None
