"""The optimizer's parameter groups, and their learning rates at each step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.settings import TrainingSettings

OptimizerChoice = Optimizer | Callable[[list[dict[str, Any]]], Optimizer] | None

OPTIMIZER_OPTIONS = ("weight_decay", "betas", "eps", "momentum")


def build_optimizer(model: Model, settings: TrainingSettings, choice: OptimizerChoice) -> Optimizer:
    if not any(weight.requires_grad for weight in model.parameters()):
        raise FinetuneError("Every weight of the model is frozen. Leave some with requires_grad=True.")
    if isinstance(choice, Optimizer):
        _check_instance(choice, model, settings)
        return choice
    groups = _parameter_groups(model, settings)
    if choice is None:
        return torch.optim.AdamW(groups, fused=groups[0]["params"][0].device.type in ("cpu", "cuda"))
    return choice(groups)


def peak_rates(optimizer: Optimizer) -> list[float]:
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise FinetuneError("The optimizer has no learning rate for the schedule to scale. Give it an lr.")
    return [float(group.setdefault("initial_lr", group["lr"])) for group in optimizer.param_groups]


def describe_optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """The options of a user's optimizer that a resumed run takes from the script, and so must find unchanged."""
    groups = optimizer.param_groups
    names = [name for name in OPTIMIZER_OPTIONS if name in groups[0]]
    return {"lr": peak_rates(optimizer)} | {name: str([group.get(name) for group in groups]) for name in names}


def _parameter_groups(model: Model, settings: TrainingSettings) -> list[dict[str, Any]]:
    """Options that are None are left to the optimizer's own defaults."""
    body: nn.Module = model.upstream
    if isinstance(body, Upstream) and body.has_own_head:
        body = body.transformer.base_model
    in_body = {*body.parameters(), *getattr(model.head, "pretrained_parameters", tuple)()}
    groups = []
    for is_body, lr in ((True, settings.lr), (False, settings.head_lr)):
        for is_matrix, decay in ((True, settings.weight_decay), (False, 0.0)):
            trainable = (weight for weight in model.parameters() if weight.requires_grad)
            weights = [weight for weight in trainable if (weight in in_body, weight.dim() > 1) == (is_body, is_matrix)]
            options = {name: value for name, value in (("lr", lr), ("weight_decay", decay)) if value is not None}
            if weights:
                groups.append({"params": weights, **options})
    return groups


def _check_instance(optimizer: Optimizer, model: Model, settings: TrainingSettings) -> None:
    for name in ("lr", "head_lr", "weight_decay"):
        if getattr(settings, name) is not None:
            raise FinetuneError(f"{name}= has no effect on an optimizer that is already built. Set it there.")
    own = set(model.parameters())
    if not all(weight in own for group in optimizer.param_groups for weight in group["params"]):
        raise FinetuneError("The optimizer holds weights outside the model, which would not be saved. Add them to it.")
