"""The rules for settings that were left open."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from finetune.data.order import Source
from finetune.model.sequential import Model
from finetune.settings import TrainingSettings
from heads import EmptyHeads

FRESH_HEAD_LR = 2e-3
_WEIGHT_DECAY = 0.01
_WANTED_STEPS = 1400
_MOST_STEPS_BETWEEN_EVALUATIONS = 2000
_STREAM_EVALUATION_STEPS = 500


def as_in_checkpoint(settings: TrainingSettings, saved: Mapping[str, Any], rates: bool) -> TrainingSettings:
    """What is left open stays as the run chose it, also if a later release has other rules."""
    by_rule = ("batch_size", "eval_steps", *(("lr", "head_lr", "weight_decay") if rates else ()))
    if rates and settings.lr is not None and saved["head_lr"] == saved["lr"]:  # the head follows a new rate too
        saved = {**saved, "head_lr": settings.lr}
    names = [name for name in by_rule if getattr(settings, name) is None]
    if settings.epochs is None and settings.max_steps is None:
        names += ["epochs", "max_steps"]
    return dataclasses.replace(settings, **{name: saved[name] for name in names})


def with_rates(settings: TrainingSettings, model: Model) -> TrainingSettings:
    """Wider models need lower rates, and a fresh head a far higher one than the body. A given `lr` is for both."""
    lr, head_lr = settings.lr, settings.head_lr
    if lr is None:
        width = getattr(model.upstream, "hidden_size", 768)
        lr = 1e-4 if width <= 512 else 5e-5 if width <= 768 else 2e-5
        if head_lr is None and not isinstance(model.head, EmptyHeads):
            head_lr = FRESH_HEAD_LR
    decay = _WEIGHT_DECAY if settings.weight_decay is None else settings.weight_decay
    return dataclasses.replace(settings, lr=lr, head_lr=lr if head_lr is None else head_lr, weight_decay=decay)


def batch_size(source: Source) -> int:
    """Little data needs more steps, and so smaller ones."""
    return 16 if source.length is not None and source.length < 2000 else 32


def epochs(steps_per_epoch: int) -> int:
    fewest = 2 if steps_per_epoch > 2 * _WANTED_STEPS else 3
    return min(max(round(_WANTED_STEPS / steps_per_epoch), fewest), 10)


def eval_steps(steps_per_epoch: int | None) -> int | None:
    """None is at the end of each epoch."""
    if steps_per_epoch is None:
        return _STREAM_EVALUATION_STEPS
    parts = -(-steps_per_epoch // _MOST_STEPS_BETWEEN_EVALUATIONS)
    return None if parts == 1 else -(-steps_per_epoch // parts)
