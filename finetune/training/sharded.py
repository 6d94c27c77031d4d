"""A run with `--shard`: what it can be combined with, and its beginning and end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from finetune.errors import FinetuneError, Paused
from finetune.model.layer_parts import layers_of
from finetune.model.recomputing import outermost, recomputes
from finetune.runtime import shards
from finetune.runtime.processes import Runtime
from finetune.settings.options import TrainingSettings, flag
from finetune.training.steps import Step

if TYPE_CHECKING:
    from finetune.runtime.sharding import Sharding

_BY_ELEMENT = ("Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


def sharding() -> Sharding | None:
    return cast("Sharding | None", shards.holder)


def check(settings: TrainingSettings, step: Step | None, optimizers: Sequence[object], model: nn.Module) -> None:
    for name in ("log_grad_norms", "wandb_histograms"):
        if getattr(settings, name) is not None:
            raise _refusal(flag(name), "no process has a whole gradient")
    if settings.execution in ("graphs", "compiled"):
        raise _refusal(f"--execution {settings.execution}", "the processes agree on each layer as it comes")
    if step is not None and type(step) is not Step:
        raise _refusal("step=", "the processes must take their backward passes together")
    if any(isinstance(each, Optimizer) for each in optimizers):
        raise _refusal("an optimizer that is already built", "it holds the whole weights. A function may make one")
    checkpointers = (getattr(each, "_gradient_checkpointing_func", None) for each in model.modules())
    if any(getattr(each, "keywords", {}).get("use_reentrant") for each in checkpointers):
        raise _refusal("reentrant checkpointing", "it hides its backward pass. --gradient-checkpointing does not")


def check_optimizer(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if kind.__name__ not in _BY_ELEMENT or not kind.__module__.startswith(("torch.", "finetune.")):
        reason = f"it would see only some rows of each matrix. These of torch's need no more: {', '.join(_BY_ELEMENT)}"
        raise _refusal(f"the optimizer {kind.__name__}", reason)


def shard(model: nn.Module, runtime: Runtime) -> None:
    from finetune.runtime.sharding import Sharding  # FSDP takes a second to import

    layers = [layer for each in outermost(PreTrainedModel, model) for layer in layers_of(each)]
    if not layers:
        raise FinetuneError("--shard (shard=) splits a transformer's list of layers, and this model has none.")
    Sharding(model, layers, runtime, recomputes)


@contextmanager
def ending_shards(model: nn.Module, keeps_own: bool = False) -> Iterator[None]:
    """A model that came whole is whole again afterwards. With `keeps_own`, one that was read in shards stays so."""
    if any(each._compiled_call_impl is shards.refuse_call for each in model.modules()):
        shards.refuse_call()
    can_gather = False
    try:
        yield
        can_gather = True
    except (Paused, FinetuneError) as ending:
        can_gather = not isinstance(ending.__cause__, torch.OutOfMemoryError)  # that may be in mid-exchange
        raise
    finally:
        if (present := sharding()) and not (keeps_own and not present.came_whole):
            present.close(gives_back := can_gather and present.came_whole)
            if gives_back:
                model.cpu()


def _refusal(what: str, reason: str) -> FinetuneError:
    return FinetuneError(f"--shard (shard=) cannot be combined with {what}: {reason}. Leave one of them out.")
