"""A LoRA upstream's own weights in peft's format."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from finetune.errors import FinetuneError
from finetune.model import exported
from finetune.model.folders import ADAPTER_WEIGHTS
from finetune.model.lora import Adapter
from finetune.model.upstream import Upstream

_PEFT_TASKS = {
    "AutoModelForSequenceClassification": "SEQ_CLS",
    "AutoModelForTokenClassification": "TOKEN_CLS",
    "AutoModelForQuestionAnswering": "QUESTION_ANS",
    "AutoModelForCausalLM": "CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_2_SEQ_LM",
    "AutoModel": "FEATURE_EXTRACTION",
    "AutoModelForTextEncoding": "FEATURE_EXTRACTION",
}


def check_adapter(adapter: Adapter | None) -> None:
    if adapter is None:
        raise FinetuneError("This model was trained without LoRA, so it has no adapter. Leave --adapter out.")
    base = adapter.origin.name
    if base is None or Path(base, ADAPTER_WEIGHTS).exists() or exported.body_config(Path(base)) is not None:
        raise FinetuneError(
            "This adapter's base model is not one that transformers opens by itself, so the adapter alone would be "
            "of no use. Leave --adapter out."
        )


def adapter_notes(adapter: Adapter) -> list[str]:
    notes = []
    if Path(str(adapter.origin.name)).is_absolute():
        notes.append(
            "The base model is a local folder, whose path is `base_model_name_or_path` in `adapter_config.json`. "
            "Change that before you share the adapter."
        )
    if adapter.is_rounded:
        notes.append(
            "Training rounded the base model's matrices to bf16. On the base model as it is published, outputs "
            "may differ in the second or third digit, and were compared loosely. A merged export is exact."
        )
    return notes


def write_adapter(upstream: Upstream, folder: Path, auto_class: str, prefix: str, head: Mapping[str, Tensor]) -> None:
    """For a model of `auto_class`, in which the upstream's transformer lies under `prefix`, beside `head`."""
    adapter = upstream._lora_adapter
    assert adapter is not None
    own = adapter.own_weights()
    weights = {prefix + name: value for name, value in own.items() if ".lora_" in name} | dict(head)
    # peft saves whole modules. A bare body's pooler is fresh where the base model has none, and is never used.
    changed = {name.rpartition(".")[0] for name in own if ".lora_" not in name}
    changed = {name for name in changed if upstream.has_own_head or not name.startswith("pooler")}
    for name in changed:
        weights |= upstream.transformer.get_submodule(name).state_dict(prefix=f"{prefix}{name}.")
    modules = {prefix + name for name in changed} | {name.rpartition(".")[0] for name in head}
    # peft itself adds the whole of a classifier, and cannot have a module inside another.
    modules = {"classifier" if name.startswith("classifier.") else name for name in modules}
    outermost = sorted(name for name in modules if not any(name.startswith(f"{other}.") for other in modules))

    config = adapter.peft_config()
    config.base_model_name_or_path, config.revision = adapter.origin.name, adapter.origin.revision
    config.task_type, config.inference_mode = _PEFT_TASKS.get(auto_class), True
    config.target_modules = [prefix + name for name in adapter.shape["targets"]]
    config.modules_to_save = outermost or None
    config.save_pretrained(str(folder))
    named = {f"base_model.model.{name}": value.detach().clone().contiguous() for name, value in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", metadata={"format": "pt"})
