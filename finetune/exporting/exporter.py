"""`finetune export`: choose the kind, write it aside, compare it, and put it in place."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from finetune.errors import FinetuneError, brief
from finetune.exporting.card import model_card
from finetune.exporting.comparison import Mismatch, compare
from finetune.exporting.destination import check_destination, writing
from finetune.exporting.facts import Facts, command_of, gather_facts
from finetune.exporting.int8_check import Int8Check
from finetune.exporting.onnx_folder import check_exportable, export_onnx
from finetune.exporting.unquantizing import unquantize
from finetune.model.folders import EXPORTED_HEAD
from finetune.model.pretrained import quiet_transformers
from finetune.model.sequential import Model, MultiHeadModel, one_branch
from finetune.model.stock.adapters import adapter_notes, check_adapter
from finetune.model.stock.networks import MODELLING_FILE, Coded, Stock
from finetune.model.upstream import Upstream, adapter_of, keep_bases_out_of
from finetune.notices import logger, recording
from finetune.prediction.exported import keep_settings
from finetune.prediction.opening import refuse_run_without_model
from finetune.run_files import warn_if_unfinished
from finetune.runtime.randomness import keeping_random_state
from finetune.tasks.choosing import built_in_task_of
from finetune.tasks.export import Export, Outputs
from finetune.tasks.model import TaskModel
from finetune.tasks.spec import BUILT_IN
from finetune.tracking.logs import run_log
from heads import EmptyHeads

_USE_AS_SAVED = "Use the saved model with finetune.load."


def export(
    folder: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str = "transformers",
    int8: bool = False,
    data: object = None,
    max_loss: float | None = None,
    adapter: bool = False,
    overwrite: bool = False,
    head_name: str | None = None,
    parts: Iterable[type | torch.nn.Module] = (),
) -> Path:
    """Write a run's best model, or a saved one, as a folder that loads without this toolkit. Returns that folder.

    LoRA is merged, or with `adapter` written alone for peft. `parts` and `head_name` are as for `load`.
    Nothing is written unless the folder, loaded again, gives our outputs.

    `format="onnx"` is for ONNX Runtime. `int8` then makes it smaller and faster, and is scored on the run's dev rows or
    on `data`: it may lose `max_loss` of the main score. A model that was trained on a 4-bit base gets the original
    weights, and is scored on the same rows.
    """
    _check_options(format, int8, adapter, max_loss is not None)
    source, target = Path(folder), Path(output)
    with run_log(), keeping_random_state(torch.device("cpu")):
        check_destination(target, overwrite)
        refuse_run_without_model(source)
        warn_if_unfinished(source)
        whole = Model.load(source, parts)
        model = one_branch(whole, head_name)
        task = _known_task(model)
        lora = adapter_of(model.upstream)
        if adapter:
            check_adapter(lora)
        if format == "onnx":
            check_exportable(task)
        keep_bases_out_of(target, model)
        head_name = head_name or (whole.head_names[0] if isinstance(whole, MultiHeadModel) else None)
        facts = gather_facts(source, model, head_name)
        if lora is not None and lora.is_quantized:
            facts = facts._replace(of_4_bits=unquantize(task, lora, command_of(source, head_name), data))
            logger.info("%s", facts.of_4_bits)
        elif data is not None and not int8:
            raise FinetuneError("--data is for the check of --int8, or of a 4-bit run. Leave it out.")
        if format == "onnx":
            reader, command = BUILT_IN[task.name].reader, command_of(source, head_name)
            check = Int8Check.of(reader, model.metadata, command, data, max_loss) if int8 else None
            with torch.no_grad(), quiet_transformers(), recording():
                told = export_onnx(task, facts, target, check)
            logger.info("Exported to %s. %s", target, " ".join(told))
            logger.info("predict, evaluate and serve take it with no torch. See %s.", target / "README.md")
            return target
        with torch.no_grad(), quiet_transformers(), recording():
            kind, difference = _export(model, task, facts, target, adapter)
        logger.info("Exported to %s. Loaded again, its outputs differ from ours by %.2g at most.", target, difference)
        logger.info("To load it:\n\nfolder = %r\n%s\n", str(target), kind.loading(adapter).replace("\n\n", "\n"))
        logger.info("%s goes on from there to a function `predict`.", target / "README.md")
        for note in _notes(kind, adapter):
            logger.info("%s", note)
        if isinstance(kind.network, Coded):
            logger.info("For an export that needs no code, train with --stock-head.")
    return target


def _check_options(format: str, int8: bool, adapter: bool, has_max_loss: bool) -> None:
    if format not in ("transformers", "onnx"):
        raise FinetuneError(f"--format (format=) must be transformers or onnx, not {format!r}.")
    if int8 and format != "onnx":
        raise FinetuneError("--int8 is for --format onnx. Give both, or neither.")
    if has_max_loss and not int8:
        raise FinetuneError("--max-loss is for the check of --int8. Give that too, or leave it out.")
    if adapter and format == "onnx":
        raise FinetuneError("An ONNX export has its LoRA adapter merged. Leave --adapter out.")


def _export(model: Model, task: TaskModel, facts: Facts, target: Path, as_adapter: bool) -> tuple[Export, float]:
    kind_class, lora = task.export_class, adapter_of(model.upstream)
    if lora is not None:
        lora.widen()
    model.upstream.choose_path(fast=False)  # saving must not meet our attention or layers
    kind = kind_class(model, task.codec, True)
    ours = _our_outputs(kind)
    if lora is not None and not as_adapter:
        lora.merge()
    try:
        try:
            return kind, _write(kind, ours, facts, target, as_adapter)
        except Mismatch:
            if not (isinstance(kind.network, Stock) and kind.network.head):
                raise
        # A stock class can have the same layers as our head and still use them otherwise.
        kind = kind_class(model, task.codec, False)
        return kind, _write(kind, ours, facts, target, as_adapter)
    except Mismatch as mismatch:
        if own := _own_classes(model):
            remedy = f"Your {own} computes something that the export does not know. {_USE_AS_SAVED}"
        else:
            remedy = "Leave --adapter out." if as_adapter else _USE_AS_SAVED
        raise FinetuneError(f"The export failed its check, and nothing was written: {mismatch}. {remedy}") from mismatch


def _write(kind: Export, ours: Outputs, facts: Facts, target: Path, as_adapter: bool) -> float:
    with writing(target) as aside:
        keep_settings(kind.model, aside)
        kind.write(aside, as_adapter)
        if not isinstance(kind.head, EmptyHeads):
            (aside / EXPORTED_HEAD).mkdir()
            kind.head.save(str(aside / EXPORTED_HEAD))
        difference = compare(kind, ours, aside, as_adapter)
        card = model_card(kind, facts, _notes(kind, as_adapter), as_adapter, difference)
        (aside / "README.md").write_text(card, encoding="utf-8")
    return difference


def _known_task(model: Model) -> TaskModel:
    """A plugin's task may have a head that we know."""
    upstream = model.upstream
    if len(model) != 2 or not isinstance(upstream, Upstream) or not upstream.collates_natively:
        modules = ", ".join(type(module).__name__ for module in model)
        raise FinetuneError(f"Only a plain Upstream right under a head can be exported, not {modules}. {_USE_AS_SAVED}")
    if upstream.tokenizer is None:
        raise FinetuneError(
            "This model was saved without a tokenizer, which an export needs. Give Upstream tokenizer=."
        )
    if not (task := built_in_task_of(model)).name and not isinstance(model.head, EmptyHeads):
        raise FinetuneError(
            f"The head {type(model.head).__name__} is your own, and its function is not one that can be exported. "
            f"Make it a subclass of a built-in head that keeps its outputs. Or: {_USE_AS_SAVED}"
        )
    return task


def _our_outputs(kind: Export) -> Outputs:
    try:
        return kind.ours()
    except Exception as error:
        if not (own := _own_classes(kind.model)):
            raise
        raise FinetuneError(f"Your {own} does not run on plain texts ({brief(error)}). {_USE_AS_SAVED}") from error


def _own_classes(model: Model) -> str:
    classes = (type(module) for module in model)
    return " and ".join(
        each.__name__ for each in classes if not each.__module__.startswith(("heads.", "finetune.model."))
    )


def _notes(kind: Export, as_adapter: bool) -> list[str]:
    notes = kind.notes() + kind.body_notes()
    if isinstance(kind.network, Coded):
        notes.insert(
            0, f"It needs `trust_remote_code=True`: no stock class has this head, so `{MODELLING_FILE.name}` does."
        )
    if "calibration" in kind.model.metadata:
        notes.append("Its probabilities are calibrated. To withhold unsure answers, open it with `finetune.load`.")
    if kind.model.metadata.get("task", "") not in ("", *BUILT_IN) or kind.model.metadata.get("task_is_plugin"):
        notes.append("The task was a plugin. The export gives its head's outputs, without its encoding and decoding.")
    if as_adapter and kind.network.head:
        notes.append("Load it as shown. Given only the folder, a pipeline or an Auto class does not rebuild the head.")
    adapter = adapter_of(kind.upstream)
    return notes + (adapter_notes(adapter) if as_adapter and adapter else [])
