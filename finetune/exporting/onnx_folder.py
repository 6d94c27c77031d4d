"""`export --format onnx`: a folder that predicts with ONNX Runtime, checked against the model that it is made of."""

import copy
import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from finetune.errors import FinetuneError, brief
from finetune.exporting.card import onnx_card
from finetune.exporting.comparison import Mismatch
from finetune.exporting.destination import writing
from finetune.exporting.facts import Facts
from finetune.exporting.int8_check import Int8Check
from finetune.exporting.onnx_graph import write_graph
from finetune.files import partials
from finetune.model.text import bare_tokenizer
from finetune.model.upstream import adapter_of, paths_of
from finetune.prediction.onnx_model import ONNX_VERSION, TOKENIZER, OnnxPredictor, OnnxSettings
from finetune.prediction.predictor import Predictor
from finetune.run_files import ONNX_MODEL, ONNX_SETTINGS
from finetune.schema import Json, Record
from finetune.tasks.export import Export
from finetune.tasks.model import TaskModel
from finetune.tasks.spec import BUILT_IN
from heads import EmptyHeads
from heads.storage import write_json

_ROUNDING = 5e-4
_REQUIREMENTS = """\
# With finetune's own wheel, installed by `pip install --no-deps`.
numpy>=1.26
onnxruntime>=1.22
tokenizers>=0.23.3,<0.24

# For reading files and scoring them
chardet>=7.8
filelock>=4.7
pyarrow>=15
regex>=2025.10.22
scipy>=1.11

# For `finetune serve`
fastapi>=0.115
prometheus-client>=0.20
pydantic>=2.9
uvicorn[standard]>=0.30
"""


def check_exportable(task: TaskModel) -> None:
    model, upstream = task.model, task.model.upstream
    if isinstance(model.head, EmptyHeads):
        reason = (
            "it writes text token by token, which takes a loop and a cache around the graph"
            if upstream.transformer.can_generate()
            else "it has transformers' own head"
        )
    elif model.metadata.get("task", task.name) not in BUILT_IN or model.metadata.get("task_is_plugin"):
        reason = "its task is a plugin, whose code would be missing"
    elif not upstream.tokenizer.is_fast:
        reason = "its tokenizer has no tokenizer.json"
    elif paths_of(upstream).padding_side is None:
        reason = "padding changes its transformer's outputs"
    elif missing := [name for name in ("onnx", "onnxruntime") if find_spec(name) is None]:
        raise FinetuneError(f'--format onnx needs {" and ".join(missing)}: pip install ".[onnx]"')
    else:
        return
    raise FinetuneError(
        f"This model has no ONNX export: {reason}. Leave --format out; `finetune serve` takes that too."
    )


def export_onnx(task: TaskModel, facts: Facts, target: Path, int8: Int8Check | None) -> list[str]:
    """Returns what to tell of its checks."""
    model, lora = task.model, adapter_of(task.model.upstream)
    kind, ours = task.export_class(model, task.codec, False), Predictor(model)
    options = {"probabilities": True} if "probabilities" in task.codec.options else {}
    wanted = ours.predict(kind.probes(), **options)
    model.upstream.choose_path(fast=False)  # the trace must not meet our attention or layers
    if lora is not None:
        lora.merge()
    with writing(target) as aside:
        settings = _settings(task, kind)
        write_json(aside / ONNX_SETTINGS, settings)
        backend = copy.deepcopy(model.upstream.tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.enable_truncation(model.upstream.max_length, direction=model.upstream.tokenizer.truncation_side)
        backend.save(str(aside / TOKENIZER))
        try:
            write_graph(kind, aside / ONNX_MODEL)
            exact = OnnxPredictor(aside)
            difference = _compared(exact, kind, wanted, options)
        except OSError:
            raise
        except Exception as error:  # other libraries trace and run it, and fail in their own ways
            theirs = error.__cause__ if isinstance(error, FinetuneError) and error.__cause__ else error
            cause = error if isinstance(error, Mismatch) else f"it does not convert and run ({brief(theirs)})"
            raise FinetuneError(
                f"The ONNX export failed its check, and nothing was written: {cause}. Leave --format out."
            ) from error
        graph = exact.inputs_and_outputs()
        told = [f"In fp32, its predictions for sample texts differ from the run's by {difference:.2g} at most."]
        if int8 is not None:
            before = int8.score(exact)
            del exact  # its files are about to move
            _shrink(aside)
            write_json(aside / ONNX_SETTINGS, settings | {"int8": True})
            told.append(int8.judge(before, int8.score(OnnxPredictor(aside))))
        (aside / "requirements.txt").write_text(_REQUIREMENTS, encoding="utf-8")
        card = onnx_card(kind, facts, [*kind.input_notes(), *told], graph)
        (aside / "README.md").write_text(card, encoding="utf-8")
    return told


def _shrink(folder: Path) -> None:
    """Above 2 GB, the weights lie in files of their own beside the graph."""
    from finetune.exporting.int8 import quantize

    of_graph = [path for path in folder.iterdir() if path.is_file() and path.name not in (ONNX_SETTINGS, TOKENIZER)]
    with partials.scratch_in(folder) as scratch:
        for path in filter(lambda path: not path.name.startswith("."), of_graph):
            path.rename(scratch / path.name)
        quantize(scratch / ONNX_MODEL, folder / ONNX_MODEL)


def _settings(task: TaskModel, kind: Export) -> OnnxSettings:
    upstream, head, metadata = kind.upstream, kind.head, copy.deepcopy(task.model.metadata)
    if "calibration" in metadata:
        metadata["calibration"]["temperature"] = 1.0
    config = dict(task.head_config()) | {
        name: each.item() for name, each in head.named_buffers(recurse=False) if not each.dim()
    }
    if hasattr(head, "transitions"):
        config["transitions"] = head.transitions and [
            np.where(np.isfinite(each), each / kind.temperature, np.array(None)).tolist() for each in head.transitions
        ]
    return OnnxSettings(
        onnx_format_version=ONNX_VERSION,
        task=task.name,
        int8=False,
        metadata=metadata | {"task": task.name},
        head=config,
        tokenizer=bare_tokenizer.settings_of(upstream.tokenizer),
        reading={name: getattr(upstream, name) for name in ("max_length", "is_causal", "earlier_encoding")},
        pad_id=paths_of(upstream).pad_id,
        by_sequence=task.outputs_by_sequence or hasattr(head, "transitions"),
    )


def _compared(theirs: OnnxPredictor, kind: Export, wanted: list[Record], options: Json) -> float:
    """In a batch and alone, neither of which has the shape of the trace."""
    probes = kind.probes()
    found = [*theirs.predict(probes, **options), *(theirs.predict([each], **options)[0] for each in probes)]
    return _difference(found, wanted * 2, "predictions")


def _difference(found: object, wanted: object, name: str) -> float:
    if isinstance(found, Mapping) and isinstance(wanted, Mapping) and found.keys() == wanted.keys():
        return max((_difference(found[key], wanted[key], str(key)) for key in wanted), default=0.0)
    if isinstance(found, list) and isinstance(wanted, list) and len(found) == len(wanted):
        return max((_difference(*pair, name) for pair in zip(found, wanted, strict=True)), default=0.0)
    if isinstance(found, float) and isinstance(wanted, float):
        if math.isclose(found, wanted, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
            return abs(found - wanted)
    elif found == wanted:
        return 0.0
    raise Mismatch(f"it gives {found!r:.60} for {name!r}, and the run {wanted!r:.60}")
