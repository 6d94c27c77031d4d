"""Reading and writing transformers' own files, with errors that say what to do. No code in a folder is run."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.errors import FinetuneError, brief
from finetune.model.folders import EXPORTED_HEAD, known_parts
from finetune.model.weight_files import write_tensors
from finetune.notices import recording
from finetune.runtime import shards
from finetune.schema import Json, Tokenizer
from heads.storage import PathLike

_CODED_TYPE = "finetuned"  # of an export that brings its own modelling file

Body = tuple[PreTrainedConfig, dict[str, torch.Tensor]]


@contextmanager
def quiet_transformers(hide_progress: bool = True) -> Iterator[None]:
    """Hold back transformers' loading report: we check the same things and report them ourselves."""
    settings = transformers.utils.logging
    verbosity, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    if hide_progress:
        settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if had_bars and hide_progress:
            settings.enable_progress_bar()


def read_config(name: str) -> PreTrainedConfig:
    if Path(name, "adapter_config.json").is_file() and not Path(name, "config.json").exists():
        raise FinetuneError(
            f"{Path(name)} holds a peft adapter alone, not a whole model. "
            "Give the run that it came from, or an export of that run without --adapter."
        )
    with _loading("model", name):
        config = body_config(Path(name))
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False) if config is None else config


def load_tokenizer(name: str) -> Tokenizer:
    with _loading("tokenizer", name), _naming_sentencepiece_faults(name):
        config = body_config(Path(name))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers builds when the files are missing
        raise FinetuneError(f"{name} has no tokenizer files. Save the tokenizer there, or pass tokenizer=.")
    return tokenizer


def width_of(config: PreTrainedConfig) -> int:
    config = config.get_text_config()
    return getattr(config, "word_embed_proj_dim", config.hidden_size)  # OPT projects its states at the end


def auto_class_of_body(config: PreTrainedConfig) -> str:
    return "AutoModelForTextEncoding" if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING else "AutoModel"


def architecture_of(name: str) -> Literal["encoder", "decoder", "encoder-decoder"]:
    config = read_config(name)
    if config.is_encoder_decoder:
        return "encoder-decoder"
    return "decoder" if is_decoder_kind(config) else "encoder"


def is_decoder_kind(config: PreTrainedConfig) -> bool:
    kind = type(config)
    writers = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return any(kind in each for each in writers) and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING


def saved_class(folder: Path, class_name: str, parts: Iterable[object] = ()) -> type[PreTrainedModel]:
    """One of transformers' own, or one that the user gave."""
    cls = known_parts(parts).get(class_name) or getattr(transformers, class_name, None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise FinetuneError(
            f"{folder} holds a {class_name}, which is not a transformers class. "
            f"Pass parts=[{class_name}], or call finetune.register({class_name}) first."
        )
    return cls


def read(factory: Any, name: str, options: Json, given: Body | None = None) -> tuple[PreTrainedModel, Json]:
    """The model that a class or an Auto class makes of `name`, or of what is `given` for it, and the loading report."""
    with _loading("model", name):
        if (body := given or _hidden_body(Path(name))) is None:
            return factory.from_pretrained(name, output_loading_info=True, trust_remote_code=False, **options)
        options = {"config": body[0], "state_dict": body[1]} | options
        cls = factory._model_mapping[type(options["config"])] if hasattr(factory, "_model_mapping") else factory
        model, report = cls.from_pretrained(None, output_loading_info=True, **options)
    model.name_or_path = name
    return model, report


def save_whole(model: transformers.PreTrainedModel, folder: PathLike) -> None:
    """`save_pretrained` leaves out weights that it expects loading to make again, though they may have been trained."""
    weights, seen = model.state_dict(keep_vars=True), set[torch.Tensor]()
    tied_by_loading = model.get_expanded_tied_weights_keys(all_submodels=True)
    for name, weight in weights.items():
        if name not in tied_by_loading:
            weights[name] = weight.clone() if weight in seen else weight
            seen.add(weight)
    if any(map(shards.is_sharded, seen)):  # transformers would need them all at once
        model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
        save_configs(model, folder)
        untied = {name: each for name, each in weights.items() if name not in tied_by_loading or each not in seen}
        write_tensors(untied, Path(folder, transformers.utils.SAFE_WEIGHTS_NAME), {"format": "pt"})
        return
    # A model from a sharded run's files has met no renaming. None gives its family's, as in the published files.
    model._weight_conversions = getattr(model, "_weight_conversions", None) or None
    left_out, model._keys_to_ignore_on_save = model._keys_to_ignore_on_save, None
    try:
        model.save_pretrained(folder, state_dict={name: weight.detach() for name, weight in weights.items()})
    finally:
        model._keys_to_ignore_on_save = left_out


def save_configs(model: transformers.PreTrainedModel, folder: PathLike) -> None:
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def body_config(folder: Path) -> PreTrainedConfig | None:
    """None unless the folder is an export with our modelling file, whose config holds that of its transformer."""
    config = json.loads(path.read_bytes()) if (path := folder / "config.json").is_file() else {}
    return transformers.AutoConfig.for_model(**config["body"]) if config.get("model_type") == _CODED_TYPE else None


def _hidden_body(folder: Path) -> Body | None:
    """An export's transformer, where its own class would not find its weights by their names."""
    config, prefix = body_config(folder), "body."
    if config is None:
        if not (folder / EXPORTED_HEAD).is_dir():
            return None
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved, bare = getattr(transformers, config.architectures[0]), transformers.MODEL_MAPPING[type(config)]
        if saved.base_model_prefix == getattr(bare, "base_model_prefix", saved.base_model_prefix):
            return None
        prefix = f"{saved.base_model_prefix}."  # as in LlamaForQuestionAnswering
    weights = (each for path in sorted(folder.glob("model*.safetensors")) for each in load_file(path).items())
    return config, {name.removeprefix(prefix): value for name, value in weights if name.startswith(prefix)}


@contextmanager
def _loading(what: str, name: str) -> Iterator[None]:
    try:
        with quiet_transformers(hide_progress=Path(name).is_dir() or not sys.stderr.isatty()):
            yield
    except FinetuneError:
        raise
    except Exception as error:  # damaged files raise anything, down to a bare Exception from tokenizers
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise FinetuneError(
                f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, "
                "and then log in with `hf auth login` or set HF_TOKEN."
            ) from error
        reason, path = str(error).strip().partition("\n")[0], Path(name)
        if len(path.parts) > 1 and path.parent.is_dir() and not path.exists():
            reason = f"There is no folder {name}. As a name: {reason}"
        raise FinetuneError(
            f"Cannot load the {what} {name!r}. Give a model's name on huggingface.co, such as "
            f"sentence-transformers/all-MiniLM-L6-v2, or a folder that holds one. ({reason})"
        ) from error


@contextmanager
def _naming_sentencepiece_faults(name: str) -> Iterator[None]:
    """transformers only logs why it cannot read a SentencePiece file, and then fails on another format."""
    reader = logging.getLogger("transformers.tokenization_utils_tokenizers")
    level = reader.level
    reader.setLevel(logging.WARNING)
    try:
        with recording(reader) as warned:
            yield
    except OSError:
        raise
    except Exception as error:
        if not transformers.utils.is_sentencepiece_available():
            raise FinetuneError(
                f"Cannot load the tokenizer {name!r} ({brief(error)}). If it is a SentencePiece model, the cause is "
                "a missing package: pip install sentencepiece protobuf"
            ) from error
        if warned:
            cause = " ".join(warned[0].getMessage().split())
            raise FinetuneError(f"Cannot load the tokenizer {name!r}. {cause} That failed too.") from error
        raise
    finally:
        reader.setLevel(level)
