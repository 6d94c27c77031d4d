"""What a pretrained model or an earlier run has learnt beyond its body."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from safetensors.torch import load_file
from torch import Tensor, nn

from finetune.errors import brief
from finetune.model.folders import EXPORTED_HEAD, module_folders, storage_errors
from finetune.model.pretrained import read_config
from finetune.model.stock.published_heads import NotKept, published_head
from finetune.model.upstream import Upstream, pretrained_location
from finetune.notices import logger
from finetune.run_files import MODEL_DESCRIPTION
from finetune.schema import HeadConfig, Json
from heads import Head, storage
from heads.base import FOR_ANSWERS, FOR_CHOICES, FOR_SEQUENCES, FOR_TOKENS, Counterpart, counterpart_of

_AUTO_CLASSES = (FOR_SEQUENCES, FOR_TOKENS, FOR_ANSWERS, FOR_CHOICES)
_POOLING_FILE = "1_Pooling/config.json"
_POOLING_OF_FLAG = {"cls_token": "first", "lasttoken": "last", "max_tokens": "max", "mean_tokens": "mean"}
_POOLING_OF_NAME = {"cls": "first", "lasttoken": "last", "max": "max", "mean": "mean"}


@dataclass(frozen=True)
class TrainedHead:
    """Arguments and weights for one of our heads."""

    config: Json
    weights: dict[str, Tensor]
    had_bodys_rate: bool = True
    sample_outputs: Tensor | None = None  # of a head that transformers trained


def trained_head(name: str, kind: type, upstream: Upstream, head_name: str = "") -> TrainedHead | None:
    """What a run, an export or a transformers model brings for a head of this `kind`.

    None if it has no trained head, and `NotKept` if it has one that does not suit.
    """
    with storage_errors():
        if (folder := head_folder(name, kind, head_name)) is not None:
            return TrainedHead(storage.verified_config(folder), _weights_in(folder), had_bodys_rate(name, head_name))
        if others := [each for each in _head_folders(name) if _weights_in(each)]:
            classes = ", ".join(map(_class_in, others))
            raise NotKept(f"does not suit: the model has no single {kind.__name__} to go on from, but {classes}")
    if (published := published_class(name)) is None:
        return None
    architecture, auto_class = published
    if (names := counterpart_of(kind)) is None or names.auto_class != auto_class:
        raise NotKept(f"is for another task, that of a {architecture}")
    return _converted(pretrained_location(name, verify=False), names, upstream)


def published_class(name: str) -> tuple[str, str] | None:
    """The class with a task's head that transformers saved `name` as, and the Auto class that loads it."""
    architectures = read_config(pretrained_location(name, verify=False)).architectures or ()
    pairs = ((each, auto_class) for each in architectures for auto_class in _AUTO_CLASSES)
    return next(((each, auto) for each, auto in pairs if auto.removeprefix("AutoModel") in each), None)


def warn_not_kept(name: str, reason: NotKept) -> None:
    logger.warning("The trained head of %s %s, so a fresh one trains. --fresh-head asks for that.", name, reason)


def _converted(name: str, names: Counterpart, upstream: Upstream) -> TrainedHead:
    published = read_config(name)
    labels = [published.id2label[row] for row in sorted(published.id2label)]
    if names.auto_class == FOR_SEQUENCES and not names.labels and len(labels) != 1:
        raise NotKept(f"has {len(labels)} outputs, and this task has one")
    head, outputs = published_head(name, published, names.auto_class, upstream)
    config: Json = {names.labels: labels} if names.labels else {}
    if names.dense:
        config |= {"dropout": head.dropout, "activation": head.activation, "norm_eps": head.norm and head.norm.eps}
    elif head.dense is not None:
        raise NotKept("has layers that ours lack")
    if head.pooling is not None:
        config |= {"pooling": head.pooling, "bias": False if head.output.bias is None else None}
    if names.dense == "pooler":
        config["body"] = "linear" if head.dense is None else "pooler"
    config = {key: value for key, value in config.items() if value is not None}
    return TrainedHead(config, head.weights(names.dense, names.output), sample_outputs=outputs)


def _class_in(folder: Path) -> str:
    return storage.read_json(folder / storage.DESCRIPTION, "class")["class"]


def _head_folders(name: str) -> list[Path]:
    exported = Path(name, EXPORTED_HEAD)
    return module_folders(Path(name))[1:] or ([exported] if (exported / storage.DESCRIPTION).exists() else [])


def _weights_in(folder: Path) -> dict[str, Tensor]:
    has_weights = (folder / storage.DESCRIPTION).exists() and (folder / storage.WEIGHTS).exists()
    return load_file(folder / storage.WEIGHTS) if has_weights else {}


def head_folder(name: str, kind: type, head_name: str = "") -> Path | None:
    """Where a run, a checkpoint or an export has a head that a `kind` can start from, right on its upstream.

    Of several, it is the one with the same name, or the only one that suits.
    """
    with storage_errors():
        folders, names = _head_folders(name), list(_description(name).get("heads") or ())
        if len(folders) > 1 and not names:
            return None
        if head_name in names:
            folders = [folders[names.index(head_name)]]
        classes = {each.__name__ for each in kind.__mro__}
        suited = [each for each in folders if (each / storage.DESCRIPTION).exists() and _class_in(each) in classes]
        if len(suited) != 1:
            return None
        storage.verified_config(suited[0])
    return suited[0]


def had_bodys_rate(name: str, head_name: str) -> bool:
    """Of the head of a run or a checkpoint, or of one of its several heads."""
    return bool(saved_metadata(name, head_name).get("kept_head"))


def saved_metadata(name: str, head_name: str) -> Json:
    description = _description(name)
    return (description.get("heads") or {}).get(head_name, description).get("metadata", {})


def _description(name: str) -> Json:
    with storage_errors():
        folders = module_folders(Path(name))
        return storage.read_json(folders[0].parent / MODEL_DESCRIPTION) if folders else {}


def rebuilt(head: nn.Module, kind: type, config: HeadConfig) -> Head:
    """Another head, with the weights of `head` that fit: those hold what the data gave it, such as priors."""
    other = kind(**config)
    shapes = {name: value.shape for name, value in other.state_dict().items()}
    other.load_state_dict({k: v for k, v in head.state_dict().items() if shapes.get(k) == v.shape}, strict=False)
    return other


def published_pooling(name: str) -> str | None:
    """The pooling with which a sentence-transformers model was trained."""
    try:
        path = published_file(name, _POOLING_FILE)
        config = {} if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        logger.warning(
            "Cannot tell whether %s was trained with a pooling of its own, so the usual one is taken. "
            "If its page names one, give that as --pooling. (%s: %s)",
            *(name, _POOLING_FILE, brief(error)),
        )
        return None
    flagged = (mode for flag, mode in _POOLING_OF_FLAG.items() if config.get(f"pooling_mode_{flag}"))
    return next(flagged, _POOLING_OF_NAME.get(str(config.get("pooling_mode"))))


def published_file(name: str, file: str) -> Path | None:
    """None only if the folder lacks it, or if the hub says, or has said before, that the model has no such file."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).exists() else None
    if huggingface_hub.try_to_load_from_cache(name, file) is huggingface_hub._CACHED_NO_EXIST:
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except EntryNotFoundError as error:
        # A mirror's bare 404 comes as the cause of "not in the cache".
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code == HTTPStatus.NOT_FOUND:
            return None
        raise
