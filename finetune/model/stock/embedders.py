"""Reads and writes what a sentence-transformers folder has beside its transformer, without that library."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from finetune.errors import FinetuneError, brief
from finetune.model.folders import module_folders
from finetune.model.pretrained import read_config
from finetune.model.stock.trained_heads import published_file
from finetune.model.upstream import Upstream
from finetune.notices import logger
from finetune.run_files import MODULES
from finetune.schema import Json
from heads.embedding import EmbeddingLayer
from heads.similarity import SimilarityHead
from heads.storage import WEIGHTS, write_json

_OF_THE_MODEL = "config_sentence_transformers.json"
_OF_THE_TRANSFORMER = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Each of our modes with its name and its older flag, in the order in which flags are joined.
_MODES = {
    "first": ("cls", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "root": ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    "weighted": ("weightedmean", "pooling_mode_weightedmean_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
# Settings that would change the embeddings, unless they are empty or have these values.
_ONLY_AS = {
    "transformer_task": "feature-extraction",
    "module_input_name": "sentence_embedding",
    **dict.fromkeys(("processing_kwargs", "query_length", "document_length", "query_expansion", "truncate_dim")),
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_name_or_path")),
    **dict.fromkeys(("tokenizer_args", "processor_kwargs")),
}


@dataclass
class Embedder:
    """`head` holds arguments of a `SimilarityHead`."""

    head: Json = field(default_factory=dict)
    max_length: int | None = None
    weights: dict[str, Tensor] = field(default_factory=dict)  # of the head's layers

    def model_parts(self, name: str, max_length: int | None, **options: Any) -> tuple[Upstream, SimilarityHead]:
        """`max_length` and `options` replace its own."""
        try:
            upstream = Upstream(name, max_length=max_length or self.max_length)
        except FinetuneError:
            if max_length or not self.max_length:
                raise
            upstream = Upstream(name)  # some name a limit beyond their transformer's
        return upstream, self.head_for(name, upstream, **options)

    def head_for(self, name: str, upstream: Upstream, **options: Any) -> SimilarityHead:
        usual: Json = {"pooling": "last" if upstream.is_causal else "mean"}
        try:
            head = SimilarityHead(upstream.hidden_size, **usual | self.head | options)
            if self.weights:
                head.layers.load_state_dict(self.weights)
        except RuntimeError:
            raise _refusal(name, "the weights of its layers do not fit their config.json") from None
        except (KeyError, TypeError, ValueError) as error:
            raise _refusal(name, f"its layers cannot be built ({brief(error)})") from None
        return head


def is_embedder(name: str) -> bool:
    """Whether it is a sentence-transformers model that gives one vector for a text."""
    try:
        return any(_kind(each) == "Pooling" for each in _modules(name))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def published_embedder(name: str) -> Embedder | None:
    """None for any other model, and with a warning for one that cannot be looked up."""
    modules = None
    try:
        modules = _modules(name)
        return _embedder(name, modules) if modules else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        if modules or Path(name).is_dir():
            raise _refusal(name, f"its files are damaged or cannot be fetched ({brief(error)})") from None
        read_config(name)  # which names the cause if there is no such model
        logger.warning(
            "Cannot tell whether %s is a sentence-transformers model, so any layers, prompts and length limit of its "
            "own are not taken. (%s: %s)",
            *(name, MODULES, brief(error)),
        )
        return None


def _modules(name: str) -> list[Json]:
    return [] if module_folders(Path(name)) else _json(name, MODULES) or []


def _kind(module: Json) -> str:
    """Its class, which releases keep in different packages. Anyone else's keeps its whole name."""
    path = module["type"]
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _json(name: str, file: str) -> Any:
    return None if (path := published_file(name, file)) is None else json.loads(path.read_bytes())


def _refusal(name: str, reason: str) -> FinetuneError:
    return FinetuneError(
        f"The sentence-transformers model {name} cannot be taken whole: {reason}. "
        "Choose another, or train its transformer alone with --fresh-head."
    )


def _embedder(name: str, modules: list[Json]) -> Embedder:
    kinds = list(map(_kind, modules))
    for place, kind in enumerate(kinds):
        if kind not in (("Transformer",), ("Pooling",), EmbeddingLayer.KINDS)[min(place, 2)]:
            raise _refusal(name, f"finetune has nothing like its module {place}, a {kind}")
    if len(kinds) < 2:
        raise _refusal(name, "it has no Pooling module")
    if modules[0]["path"]:
        raise FinetuneError(
            f"{name} keeps its transformer in {modules[0]['path']}, as early sentence-transformers models did. "
            "Load it with that library, and save it anew."
        )
    whole = _checked(name, _json(name, _OF_THE_MODEL) or {})
    reading: Json = next(filter(None, (_json(name, file) for file in _OF_THE_TRANSFORMER)), {})
    if "message" in _checked(name, reading, "token_embeddings").get("modality_config", ()):
        raise _refusal(name, "it puts each text into a chat template")
    found = Embedder(max_length=reading.get("max_seq_length"))
    pooling, *layers = (_config(name, module) for module in modules[1:])
    if normalizes := kinds[-1] == "Normalize":
        layers.pop()
    elif whole.get("similarity_fn_name") not in (None, "cosine"):
        measure = whole["similarity_fn_name"]
        logger.warning("%s compares embeddings by %r, but is trained and scored here by their cosine.", name, measure)
    for place, layer in enumerate(layers):
        if layer["type"] in ("Dense", "LayerNorm"):
            weights = _weights(name, modules[place + 2]["path"])
            found.weights |= {f"{place}.{key}": value for key, value in weights.items()}
    found.head = {
        "pooling": _pooling(pooling),
        "layers": layers,
        "normalize": normalizes,
        "prompts": {key: text for key, text in (whole.get("prompts") or {}).items() if text},
        "pools_prompt": pooling.get("include_prompt", True),
        "lower_case": bool(reading.get("do_lower_case")),
    }
    return _with_roles(found, whole.get("default_prompt_name"))


def _with_roles(found: Embedder, default: str | None) -> Embedder:
    """Documents' prompts have several names. A model with a default prompt and no roles has it for every text."""
    prompts = found.head["prompts"]
    if text := next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), None):
        prompts["document"] = text
    if default in prompts:
        found.head["default_prompt"] = default
        if prompts.keys().isdisjoint(("query", "document")):
            prompts |= dict.fromkeys(("query", "document"), prompts[default])
    return found


def _checked(name: str, config: Json, output: str = "sentence_embedding") -> Json:
    for key, usual in (_ONLY_AS | {"module_output_name": output}).items():
        if config.get(key) and config[key] != usual:
            raise _refusal(name, f"it sets {key} to {config[key]!r:.80}")
    return config


def _config(name: str, module: Json) -> Json:
    kind, file = _kind(module), f"{module['path']}/config.json"
    if kind == "Normalize":  # which seldom has a file, so that it could not be looked up offline
        return {"type": kind}
    if (config := _json(name, file)) is None:
        raise _refusal(name, f"it lacks {file}")
    return {key: value for key, value in _checked(name, config).items() if "module_" not in key} | {"type": kind}


def _pooling(config: Json) -> str:
    if not (named := config.get("pooling_mode")):
        return "+".join(mode for mode, (_, flag) in _MODES.items() if config.get(flag)) or "mean"
    ours = {theirs: mode for mode, (theirs, _) in _MODES.items()}
    return "+".join(ours.get(each, each) for each in ([named] if isinstance(named, str) else named))


def _weights(name: str, folder: str) -> dict[str, Tensor]:
    try:
        if path := published_file(name, f"{folder}/{WEIGHTS}"):
            return load_file(path)
        if path := published_file(name, f"{folder}/pytorch_model.bin"):
            return torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError) as error:
        raise _refusal(name, f"the weights in {folder} are damaged ({brief(error)})") from None
    raise _refusal(name, f"it lacks the weights of {folder}")


def write_modules(head: SimilarityHead, max_length: int, folder: Path) -> None:
    """In the long-standing form, wherever that can say the same."""
    modes = [mode if mode in _MODES else "mean" for mode in head.pooling.modes]  # the modelling file has the attention
    pooling: Json = {"type": "Pooling", "word_embedding_dimension": head.hidden_size}
    if modes == [mode for mode in _MODES if mode in modes]:
        pooling |= {flag: mode in modes for mode, (_, flag) in _MODES.items()}
    else:
        pooling["pooling_mode"] = [_MODES[mode][0] for mode in modes]
    parts: list[tuple[Json, Json]] = [(pooling | ({} if head.pools_prompt else {"include_prompt": False}), {})]
    parts += [(dict(layer.config), layer.state_dict()) for layer in head.own_layers]
    modules = [("Transformer", "")]
    for config, weights in parts + [({"type": "Normalize"}, {})] * head.normalize:
        kind = config.pop("type")
        modules.append((kind, path := f"{len(modules)}_{kind}"))
        if config:
            (folder / path).mkdir()
            write_json(folder / path / "config.json", config)
        if weights:
            save_file(weights, folder / path / WEIGHTS)
    listing = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(modules)
    ]
    write_json(folder / MODULES, listing)
    write_json(folder / _OF_THE_TRANSFORMER[0], {"max_seq_length": max_length, "do_lower_case": head.lower_case})
    prompts = {"prompts": head.prompts, "default_prompt_name": head.default_prompt}
    write_json(folder / _OF_THE_MODEL, {"similarity_fn_name": "cosine"} | prompts)
