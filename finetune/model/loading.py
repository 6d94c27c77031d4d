"""Opening a transformer by its name or folder, also where that holds an adapter in place of its weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.errors import FinetuneError
from finetune.model import pretrained
from finetune.model.adapters import frozen, kept_bases, origins
from finetune.model.adapters.brought_adapter import BroughtAdapter
from finetune.model.adapters.frozen import Form
from finetune.model.adapters.lora import Adapter
from finetune.model.folders import ADAPTER_WEIGHTS, module_folders, verified_config
from finetune.model.layer_parts import InParts
from finetune.model.pretrained import architecture_of, auto_class_of_body, read_config, saved_class
from finetune.model.weight_files import read_tensors, shapes_in
from finetune.notices import logger
from finetune.run_files import MODULE_DESCRIPTION, RUN_DESCRIPTION, read_object
from finetune.runtime import shards
from finetune.schema import Json

# For each task: the architecture that it needs, the class that loads it, and a model to suggest.
_LANGUAGE_MODELS = {
    "causal-lm": ("decoder", "AutoModelForCausalLM", "distilbert/distilgpt2"),
    "masked-lm": ("encoder", "AutoModelForMaskedLM", "distilbert/distilbert-base-uncased"),
    "seq2seq": ("encoder-decoder", "AutoModelForSeq2SeqLM", "google-t5/t5-small"),
}
_MOVING = (
    "If it has moved, run `finetune resume DIR --model NEW`. For a model from a script, give the new place as "
    '"name" in 0_Upstream/module.json of its root, and leave the copies under best/ and checkpoints/ as they are.'
)

_base_to_be: ContextVar[tuple[str, Form] | None] = ContextVar("base_to_be", default=None)
_place: ContextVar[tuple[int, int] | None] = ContextVar("place", default=None)


@contextmanager
def reading_as_base(name: str, form: Form) -> Iterator[None]:
    """Meanwhile `name` is read for an adapter that is yet to come, with its frozen matrices in this form."""
    token = _base_to_be.set((name, form))
    try:
        yield
    finally:
        _base_to_be.reset(token)


@contextmanager
def reading_in_parts(rank: int, processes: int) -> Iterator[None]:
    """Meanwhile a model is read for sharding: of its layers this process keeps only its own rows."""
    token = _place.set((rank, processes))
    try:
        yield
    finally:
        _place.reset(token)


def load_base_model(name: str) -> PreTrainedModel:
    """The model without a task head; of a T5, the encoder alone."""
    return _load(getattr(transformers, auto_class_of_body(read_config(name))), name)


def load_language_model(name: str, task: str) -> PreTrainedModel:
    """The model with the head that predicts tokens for `task`."""
    wanted, factory, suggestion = _LANGUAGE_MODELS[task]
    if (found := architecture_of(name)) != wanted:
        suited = next(other for other, (architecture, *_) in _LANGUAGE_MODELS.items() if architecture == found)
        raise FinetuneError(
            f"The task {task} is for {wanted} models, and {name} is of the {found} kind. "
            f"Give a --model such as {suggestion}, or use --task {suited}."
        )
    if task == "causal-lm" and type(read_config(name)) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        factory = "AutoModelForImageTextToText"
    # Many encoders are published without their head, which is small and quick to learn again.
    model = _load(getattr(transformers, factory), name, may_lack_head=task == "masked-lm")
    if task == "causal-lm" and model.loss_type is None:  # GPT-2 would warn, and then take this one
        model.loss_type = "ForCausalLM"
    return model


def load_saved_model(folder: Path, cls: type[PreTrainedModel]) -> PreTrainedModel:
    model = _load(cls, str(folder), is_ours=True, use_safetensors=True)
    # Funnel clears the padding token's embedding after loading it.
    tables = {f"{name}.weight": each for name, each in model.named_modules() if isinstance(each, torch.nn.Embedding)}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as saved:
            for name in tables.keys() & saved.keys():
                if (row := tables[name].padding_idx) is not None:
                    tables[name].weight.data[row] = saved.get_slice(name)[row]
    return model


def load_published(
    cls: type[PreTrainedModel],
    name: str,
    revision: str | None,
    config: PreTrainedConfig,
    dtype: torch.dtype | str,
    form: Form | None = None,
) -> tuple[PreTrainedModel, set[str]]:
    """As much of a model of this class and config as `name` holds, and the names of the weights that it lacks."""
    config = copy.deepcopy(config)
    vars(config).pop("_commit_hash", None)  # transformers 5.17 prefers it to the revision
    options = {"revision": revision, "config": config, "ignore_mismatched_sizes": True}
    with torch.random.fork_rng(devices=[]):
        model, report = _read(cls, name, form, None, dtype=dtype, **options)
    return model, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}


def restore_weights(model: PreTrainedModel, folder: Path) -> None:
    """Fill `model` in place from its own `save_pretrained` folder."""
    files = {path: shapes_in(path) for path in sorted(folder.glob("model*.safetensors"))}
    shapes = {name: shape for each in files.values() for name, shape in each.items()}
    current, renamed = model.state_dict(keep_vars=True), {}
    filled = {current[name] for name in shapes if name in current}  # tied weights are stored once
    if not (shapes.keys() <= current.keys() and filled.issuperset(current.values())):
        if any(map(shards.is_sharded, current.values())):
            logger.warning(
                "The main process reads all of %s for a moment, since transformers renames its weights.", folder
            )
        renamed = _load(type(model), str(folder), use_safetensors=True).state_dict()  # it renames weights on saving
        shapes = {name: value.shape for name, value in renamed.items()}
    if misfits := [name for name, shape in shapes.items() if name not in current or current[name].shape != shape]:
        raise FinetuneError(f"The weights in {folder} do not fit this model, first {misfits[0]}. Use the same model.")
    stored = (each for path, names in files.items() for each in read_tensors(path, names))
    for name, values in renamed.items() or stored:
        shards.assign(current[name], values)


def load_adapted(folder: Path, cls: type[PreTrainedModel], saved: Json) -> Adapter:
    """With its `model`, which is read from the base that the adapter was saved without."""
    base = kept_bases.as_in_root(saved["base"], folder)
    name = kept_bases.stand_in(base, folder) or _present_place(base["name"], folder)
    config = cls.config_class.from_pretrained(folder)
    if saved.get("quantize"):
        frozen.import_four_bits()
    if name is None:
        with torch.random.fork_rng(devices=[]):
            model = cls._from_config(config, dtype=torch.float32)
    else:
        try:
            model, _ = load_published(cls, name, base["revision"], config, torch.float32, frozen.form_of(saved))
        except FinetuneError as error:
            raise FinetuneError(f"{folder} holds a LoRA adapter for {name}, which cannot be read. {_MOVING}") from error
    _detach_from_file(model)
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    kind = BroughtAdapter if "peft" in saved["shape"] else Adapter
    return kind.restored(model.eval(), folder, {**saved, "base": {**base, "name": name}}, load_published)


def check_base(folder: Path, name: str) -> None:
    """Refuse `name` as the new place of the base of the adapter in `folder`, unless it holds the same weights."""
    config = read_object(folder / MODULE_DESCRIPTION)["config"]
    cls = saved_class(folder, config["transformer_class"])
    found, _ = load_published(cls, name, None, cls.config_class.from_pretrained(folder), "auto", "bf16")
    base = config["lora"]["base"]
    if origins.mismatch(name, origins.weights_of(found), base["checksums"], ()):
        raise FinetuneError(
            f"The adapter in {folder} was trained on other weights than {name} holds: --model was {base['name']}. "
            "Give --model a place of that model."
        )


def _load(
    factory: type, name: str, may_lack_head: bool = False, is_ours: bool = False, **options: object
) -> PreTrainedModel:
    parts = (place := _place.get()) and InParts(*place, origins.checksum if _form_as_base(name) else None)
    model, report = _read(factory, name, None, parts or None, dtype=torch.float32, **options)
    if is_ours and (unused := sorted(report["unexpected_keys"])):
        logger.warning(
            "A %s has no place for %d weights in %s, first %s. To load them, pass the model as it was built in parts=.",
            *(type(model).__name__, len(unused), name, unused[0]),
        )
    # A base model's pooler is absent from many checkpoints, and we never use it.
    missing = sorted(key for key in report["missing_keys"] if not key.startswith(("pooler.", *_computed(model))))
    if missing and may_lack_head and not any(key.startswith(f"{model.base_model_prefix}.") for key in missing):
        logger.warning("%s has no head that predicts tokens. A fresh one is trained, which takes more steps.", name)
    elif missing:
        raise FinetuneError(
            f"{name} lacks {len(missing)} of the model's weights, first {missing[0]}. Use a complete checkpoint."
        )
    _detach_from_file(model)
    if _form_as_base(name) is not None:
        origins.note_as_read(model, report["missing_keys"])
    return model


def _form_as_base(name: str) -> Form | None:
    wanted = _base_to_be.get()
    return wanted[1] if wanted is not None and Path(wanted[0]) == Path(name) else None


def _computed(model: PreTrainedModel) -> list[str]:
    """Weights that the class which wrote the checkpoint leaves out and computes anew, such as Marian's positions."""
    writers = (getattr(transformers, name, None) for name in model.config.architectures or ())
    left_out = (key for each in writers for key in getattr(each, "_keys_to_ignore_on_save", None) or ())
    return [key.removeprefix(f"{model.base_model_prefix}.") for key in left_out]


def _detach_from_file(model: PreTrainedModel) -> None:
    """Weights that stay mapped from the file lie wherever its header ends, and BLAS rounds by their alignment."""
    for weight in model.parameters():
        if shards.part_behind(weight) is None:
            weight.data = weight.data.clone()


def _read(
    factory: type, name: str, form: Form | None, parts: InParts | None, **options: object
) -> tuple[PreTrainedModel, Json]:
    """All weights of transformers come through here. An adapter's folder stands for its base with it merged in."""
    folder, form = Path(name), form or _form_as_base(name) or "fp32"
    if _place.get() and not parts:
        logger.warning(
            "Every process reads all of %s for a moment, to take its trained head or merge its adapter. If that does "
            "not fit, add --fresh-head for a head, or give an adapter's export.",
            name,
        )
    if (form != "fp32" or parts) and getattr(options.get("config") or read_config(name), "quantization_config", None):
        if form == "4bit" or parts:
            option = "--shard" if parts else "--quantize"
            raise FinetuneError(f"{name} is quantised already. Give {option} the model that it was made from.")
        form = "fp32"  # which leaves it to its own quantizer
    options |= frozen.reading_options(form, parts)
    saved = verified_config(folder) if (folder / ADAPTER_WEIGHTS).exists() else {}
    if "lora" not in saved:
        return pretrained.read(factory, name, options)
    unquantized = saved["lora"] | {"quantize": None}  # an adapter is merged into the published matrices
    adapter = load_adapted(folder, saved_class(folder, saved["transformer_class"]), unquantized)
    whole = adapter.merge()
    model, report = pretrained.read(factory, name, options, (whole.config, whole.state_dict()))
    if whole.can_generate() and model.can_generate():
        model.generation_config = whole.generation_config
    return model, report


def _present_place(name: str | None, folder: Path) -> str | None:
    """Until a run has a model in its root to say so, a base that has moved is found by its latest --model."""
    if name is None or not Path(name).is_absolute() or Path(name).exists():
        return name
    runs = (read_object(parent / RUN_DESCRIPTION) for parent in folder.resolve().parents[:3])
    given = next((run["command"].get("model") for run in runs if run.get("command")), None)
    if given is None or not Path(given).exists():
        return name
    found = next(iter(module_folders(Path(given))), Path(given))
    return name if found.resolve() == folder.resolve() else str(found)
