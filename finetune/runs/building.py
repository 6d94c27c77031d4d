"""The model that a run from files starts with."""

import dataclasses
from pathlib import Path

from torch import nn

from finetune.errors import FinetuneError
from finetune.model.saving import encode_as_in
from finetune.model.sequential import Model, joined
from finetune.notices import logger, recording
from finetune.runs.continuing import latest_checkpoint
from finetune.runs.recipe import choose_recipe
from finetune.runs.splits import HeadData, Splits
from finetune.runtime.processes import choose_device
from finetune.runtime.randomness import keeping_random_state, set_seed
from finetune.settings.heads import settings_by_head, weights_of
from finetune.settings.options import RunSettings
from finetune.tasks.choosing import built_in_task_of
from finetune.tasks.own.model import use_own_head
from finetune.tasks.retraining import keep_earlier_head


def build_model(settings: RunSettings, splits: Splits) -> Model:
    checkpoint, by_head = latest_checkpoint(settings), settings_by_head(settings)
    (first, data), *others = splits.heads.items()
    model, keeps_head = _branch(first, by_head[first], data, checkpoint)
    upstream, branches = model.upstream, {first: model}
    for name, other in others:
        branches[name] = branch = _branch(name, by_head[name], other, checkpoint)[0]
        for ours, theirs in zip(upstream.modules(), branch.upstream.modules(), strict=False):
            if isinstance(ours, nn.Dropout) and isinstance(theirs, nn.Dropout):  # a task may need it off
                ours.p = min(ours.p, theirs.p)
        upstream.max_length = max(upstream.max_length, branch.upstream.max_length)  # an embedder's may be short
        branch[0] = upstream
    if settings.heads is not None:
        model = joined(upstream, branches, weights_of(settings))
    if settings.lora:
        with keeping_random_state(choose_device(settings.device)):
            set_seed(settings.seed)
            upstream.add_lora(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        every = sum(weight.numel() for weight in model.parameters())
        logger.info("LoRA of rank %d: training %s of %s weights.", settings.lora_rank, f"{trained:,}", f"{every:,}")
    if settings.freeze_upstream:
        upstream.transformer.base_model.requires_grad_(False)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise FinetuneError("--freeze-upstream leaves nothing to train: this head has no weights. Use --lora.")
    choose_recipe(model, settings, data, keeps_head, checkpoint)
    return model


def _branch(name: str, settings: RunSettings, data: HeadData, checkpoint: Path | None) -> tuple[Model, bool]:
    """With whether its head is a trained one."""
    task = data.spec.task
    with keeping_random_state(choose_device(settings.device)):
        set_seed(settings.seed)
        rows = data.training.rows
        model = task.build(settings, rows) if checkpoint is None else task.rebuild(settings, rows, checkpoint, name)
        model.metadata |= {"task": data.spec.name, "columns": data.training.decided}
        if settings.head is not None:
            use_own_head(model, settings.head)
        with_task = dataclasses.replace(settings, task=settings.task or data.spec.name)
        keeps_head = keep_earlier_head(model, with_task, name, checkpoint)
        if settings.stock_head:
            built_in_task_of(model).check_stock_head()
    if checkpoint is not None:
        encode_as_in(checkpoint, model)
    if data.test is not None:
        with recording():
            task(model).codec.encode(data.test)  # a fault in the test file must not wait for the end
    return model, keeps_head
