"""The model that a run from files starts with."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import nn

from finetune.errors import FinetuneError
from finetune.model.adapters import frozen
from finetune.model.folders import module_folders
from finetune.model.loading import reading_as_base, reading_in_parts
from finetune.model.own_head import set_router_loss
from finetune.model.pretrained import read_config, width_of
from finetune.model.saving import encode_as_in
from finetune.model.sequential import Model, joined
from finetune.model.upstream import pretrained_location
from finetune.notices import logger, recording
from finetune.run_files import MODULE_DESCRIPTION, read_object
from finetune.runs.continuing import latest_checkpoint
from finetune.runs.recipe import choose_recipe
from finetune.runs.splits import HeadData, Splits
from finetune.runtime.precision import automatic_precision
from finetune.runtime.processes import Runtime, choose_device, launched_processes
from finetune.runtime.randomness import keeping_random_state, set_seed
from finetune.schema import Json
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
    if settings.router_loss is not None:
        set_router_loss(upstream.transformer, settings.router_loss)
    if settings.lora:
        with keeping_random_state(choose_device(settings.device)):
            set_seed(settings.seed)
            upstream.add_lora(settings.lora_rank, settings.lora_alpha, settings.lora_dropout, settings.lora_targets)
        trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        every = sum(map(frozen.size_of, model.parameters()))
        logger.info("LoRA of rank %d: training %s of %s weights.", settings.lora_rank, f"{trained:,}", f"{every:,}")
        if settings.quantize:
            quantized = (each for each in model.parameters() if frozen.checksum_before_quantizing(each) is not None)
            logger.info("%s frozen weights are kept in 4 bits.", f"{sum(map(frozen.size_of, quantized)):,}")
    if _adapter_in(Path(pretrained_location(str(settings.model), verify=False))).get("quantize"):
        logger.info("%s was trained on a 4-bit base. Its adapter is merged into the original weights.", settings.model)
    if settings.freeze_upstream:
        upstream.transformer.base_model.requires_grad_(False)
        if not any(weight.requires_grad for weight in model.parameters()):
            raise FinetuneError("--freeze-upstream leaves nothing to train: this head has no weights. Use --lora.")
    choose_recipe(model, settings, data, keeps_head, checkpoint)
    return model


def _branch(name: str, settings: RunSettings, data: HeadData, checkpoint: Path | None) -> tuple[Model, bool]:
    """With whether its head is a trained one."""
    task = data.spec.task
    with keeping_random_state(choose_device(settings.device)), _reading(settings, checkpoint), _in_parts(settings):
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
        task(model).expect(data.test)
    return model, keeps_head


def _reading(settings: RunSettings, checkpoint: Path | None) -> AbstractContextManager[None]:
    """Under LoRA the frozen matrices are read into the form that the run's plan would give them."""
    if not settings.lora:
        return nullcontext()
    name, precision = pretrained_location(str(settings.model), verify=False), str(settings.precision)
    if settings.quantize:
        frozen.import_four_bits()
        return reading_as_base(name, "4bit")
    if checkpoint is not None:
        saved = _adapter_in(module_folders(checkpoint)[0])
        is_rounded = saved.get("bf16") and precision in ("auto", "bf16")
        return reading_as_base(name, frozen.form_of(saved) if is_rounded else "fp32")
    if precision == "auto":
        precision = automatic_precision(choose_device(settings.device), width_of(read_config(name)))
    return reading_as_base(name, "bf16" if precision == "bf16" else "fp32")


def _in_parts(settings: RunSettings) -> AbstractContextManager[None]:
    if not settings.shard or launched_processes() == 1:
        return nullcontext()
    runtime = Runtime(settings.device)
    return reading_in_parts(runtime.rank, runtime.processes)


def _adapter_in(upstream: Path) -> Json:
    return read_object(upstream / MODULE_DESCRIPTION).get("config", {}).get("lora", {})
