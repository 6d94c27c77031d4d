"""Training on from an earlier run: its head stays, row by row for each label that is still there."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from finetune.model.folders import module_folders
from finetune.model.sequential import Model
from finetune.model.trained_heads import head_folder, rebuilt
from finetune.settings import RunSettings
from heads import RegressionHead, TaggingHead, storage
from heads.pooled import PooledHead

logger = logging.getLogger("finetune")

_SHAPE = ("pooling", "body", "body_size", "crf", "inputs", "compares_pair", "activation", "bias")
_UNLESS_SAVED = {"activation": "tanh", "bias": True}
_BY_LABEL = ("classifier.weight", "classifier.bias", "crf.start", "crf.end", "crf.step")
_SHOWN = 10


def keep_earlier_head(model: Model, settings: RunSettings, name: str, checkpoint: Path | None) -> None:
    """A run that continues takes only the head's shape, and that from its checkpoint, which restores the weights."""
    head = model.head
    if settings.fresh_head and checkpoint is None:
        return
    folder = head_folder(str(checkpoint or settings.model), type(head), name)
    if not isinstance(head, PooledHead | TaggingHead):  # their tasks keep a run's only head as they build the model
        if name and folder is not None and checkpoint is None:
            _take_whole(head, load_file(folder / storage.WEIGHTS), name)
        return
    if folder is None:
        if checkpoint is None and module_folders(Path(str(settings.model))):
            logger.info(
                "%s has no single %s to go on from, so a fresh one trains.", settings.model, type(head).__name__
            )
        return
    earlier, config = storage.verified_config(folder), head.get_config()
    asked: dict[str, Any] = {"pooling": settings.pooling, "body": settings.body, "crf": settings.crf}
    asked["compares_pair"] = settings.windows or settings.pooling or settings.body
    # Files give a head two inputs only where it compares the texts of a pair.
    has_pairs = len(model.metadata["columns"].get("text", ())) == 2
    is_same_input = earlier.get("inputs", 1) == 1 or (earlier.get("compares_pair") and has_pairs)
    before, now = _UNLESS_SAVED | earlier, _UNLESS_SAVED | config
    shape = {key: before[key] for key in _SHAPE if key in before and before[key] != now.get(key)}
    if shape and (settings.stock_head or any(map(asked.get, shape)) or not is_same_input):
        if checkpoint is None:
            logger.info("The head of %s has another %s, so a fresh one trains.", settings.model, " and ".join(shape))
        return
    if shape:
        model[-1] = head = rebuilt(head, type(head), config | shape)
    if checkpoint is None:
        _take_weights(head, load_file(folder / storage.WEIGHTS), earlier, str(settings.model))


def _take_whole(head: Any, saved: Mapping[str, Tensor], name: str) -> None:
    shapes = [{key: value.shape for key, value in each.items()} for each in (saved, head.state_dict())]
    if shapes[0] == shapes[1]:
        head.load_state_dict(saved)
    else:
        logger.info("The earlier head %s has other layers, so a fresh one trains.", name)


@torch.no_grad()
def _take_weights(head: Any, saved: Mapping[str, Tensor], earlier: Mapping[str, Any], source: str) -> None:
    before, now = (list(map(str, each.get("labels", each.get("tags", [""])))) for each in (earlier, head.get_config()))
    if not (kept := [label for label in now if label in before]):
        logger.info("The head of %s has none of these labels, so a fresh one trains.", source)
        return
    if saved["classifier.weight"].shape[1:] != head.classifier.weight.shape[1:]:
        logger.info("The head of %s has an output layer of another width, so a fresh one trains.", source)
        return
    old, new = (torch.tensor([labels.index(label) for label in kept]) for labels in (before, now))
    for name, weight in head.named_parameters():
        if name == "crf.step":
            weight[new[:, None], new] = saved[name][old[:, None], old]
        elif name in _BY_LABEL:
            weight[new] = saved[name][old]
        elif name in saved and saved[name].shape == weight.shape:
            weight.copy_(saved[name])
    if isinstance(head, RegressionHead):  # the same predictions, in the new targets' standard units
        head.classifier.weight.mul_(saved["scale"] / head.scale)
        if (bias := head.classifier.bias) is None:
            head.mean.copy_(saved["mean"])
        else:
            bias.copy_((saved["mean"] - head.mean + saved["scale"] * bias) / head.scale)
        logger.info("Keeping the head of %s.", source)
        return
    added, gone = [label for label in now if label not in before], [label for label in before if label not in now]
    logger.info(
        "Keeping the head of %s for %d labels. New, with fresh rows: %s. Not in this data, and left out: %s.",
        *(source, len(kept), _listed(added), _listed(gone)),
    )


def _listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _SHOWN} more" if len(labels) > _SHOWN else ""
    return ", ".join(map(repr, labels[:_SHOWN])) + more or "none"
