"""Training on from the head that --model brings: it stays, row by row for each label that is still there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.model.sequential import Model
from finetune.model.stock.published_heads import NotKept
from finetune.model.stock.trained_heads import (
    TrainedHead,
    had_bodys_rate,
    head_folder,
    rebuilt,
    trained_head,
    warn_not_kept,
)
from finetune.notices import logger
from finetune.schema import HeadConfig
from finetune.settings.options import RunSettings
from finetune.tasks.choosing import built_in_task_of
from finetune.tasks.shared.label_names import are_nameless, label_names
from finetune.tasks.tagging.spellings import respellings
from heads import storage
from heads.base import Head, counterpart_of

_LAYERS = ("pooling", "body", "body_size", "crf", "inputs", "compares_pair", "activation", "norm_eps", "bias")
_SHAPE = (*_LAYERS, "dropout", "is_pretrained")
_BY_LABEL = ("classifier.weight", "classifier.bias", "crf.start", "crf.end", "crf.step")
_SHOWN = 10


def keep_earlier_head(model: Model, settings: RunSettings, name: str, checkpoint: Path | None) -> bool:
    """Put the trained head of --model in the place of the task's fresh one, or warn why not. Says if it did."""
    if checkpoint is not None:
        _shape_as_in(checkpoint, model, settings, name)
    elif not settings.fresh_head:
        try:
            trained = trained_head(str(settings.model), type(model.head), model.upstream, name)
            if trained is not None:
                _keep(trained, model, settings, name)
                return bool(trained.weights)
        except NotKept as reason:
            warn_not_kept(str(settings.model), reason)
    return False


def _shape_as_in(checkpoint: Path, model: Model, settings: RunSettings, name: str) -> None:
    """A run goes on with the head that it began with, whatever --model holds. The trainer restores the weights."""
    folder = head_folder(str(checkpoint), type(model.head), name)
    if folder is None:
        return
    saved = storage.verified_config(folder)
    try:
        model[-1] = _shaped(model, saved, settings, {label: row for row, label in enumerate(_labels(saved))})
    except NotKept:  # the options have changed, which the trainer reports
        return
    if had_bodys_rate(str(checkpoint), name):
        model.metadata["kept_head"] = True


def _keep(trained: TrainedHead, model: Model, settings: RunSettings, name: str) -> None:
    source, shape = str(settings.model), trained.config
    config: HeadConfig = getattr(model.head, "get_config", dict)()
    if not trained.weights:  # a pooling at most
        if settings.pooling is None:
            model[-1] = _shaped(model, shape, settings, {})
        return
    if not counterpart_of(model.head) and config != shape:
        raise NotKept("has other settings")
    before, now = _labels(shape), _labels(config)
    changes = respellings(before, now) if "tags" in config and not set(before) & set(now) - {"O"} else {}
    before = [changes.get(each, each) for each in before]
    rows = _rows_for(now, before, trained.sample_outputs is not None, label_names(settings, {})) if now else {}
    if "is_pretrained" in config:
        shape = shape | {"is_pretrained": True}
    if settings.crf:  # it comes after the trained layers
        shape = shape | {"crf": True}
    head = _shaped(model, shape, settings, rows)
    is_whole = _take_weights(head, trained.weights, rows)
    fresh, model[-1] = model.head, head
    added = [each for each in now if each not in rows]
    gone = [each for row, each in enumerate(before) if row not in rows.values()]
    if added or gone:
        logger.warning(
            "Keeping the head of %s for %d labels. New, with fresh rows: %s. Not in this data, and left out: %s.",
            *(source, len(rows), _listed(added), _listed(gone)),
        )
    else:
        logger.info("Keeping the trained head of %s.", source)
    # Whatever is fresh needs a fresh head's rate.
    if built_in_task_of(model).adapt_kept_head(trained, fresh) and is_whole and not added:
        model.metadata["kept_head"] = True


def _shaped(model: Model, earlier: HeadConfig, settings: RunSettings, rows: Mapping[str, int]) -> Head:
    """The task's head with the earlier one's layers, and with its order of labels if it has them all."""
    if not counterpart_of(head := model.head):
        return head
    config = head.get_config()
    wanted = {key: value for key, value in config.items() if key not in _SHAPE}
    wanted |= {key: earlier[key] for key in _SHAPE if key in earlier}
    labels = _labels(config)
    if settings.label_names is None and rows.keys() >= set(labels):  # programs may know the labels by their ids
        order = sorted(range(len(labels)), key=lambda place: rows[labels[place]])
        wanted |= {
            key: [config[key][i] for i in order] for key in ("labels", "tags", "class_weights") if config.get(key)
        }
    try:
        other = head if wanted == config else rebuilt(head, type(head), wanted)
    except TypeError as error:
        raise NotKept(f"has layers that a {type(head).__name__} does not take ({brief(error)})") from None
    changed = [key for key in _LAYERS if other.get_config().get(key) != config.get(key)]
    asked = {"pooling": settings.pooling, "body": settings.body, "crf": settings.crf}
    asked["compares_pair"] = settings.windows or settings.pooling or settings.body
    if conflicts := [key for key in changed if asked.get(key) or settings.stock_head]:
        option = "--stock-head" if settings.stock_head else "your options"
        raise NotKept(f"has another {' and '.join(conflicts)} than that of {option}")
    # Files give a head two inputs only where it compares the texts of a pair.
    has_pairs = len(model.metadata.get("columns", {}).get("text", ())) == 2
    if changed and earlier.get("inputs", 1) != 1 and not (earlier.get("compares_pair") and has_pairs):
        raise NotKept(f"reads {earlier['inputs']} texts apart")
    return other


def _labels(config: HeadConfig) -> list[str]:
    labels = config.get("labels", config.get("tags"))
    return list(map(str, labels)) if isinstance(labels, list) else []


@torch.no_grad()
def _take_weights(head: Head, saved: Mapping[str, Tensor], rows: Mapping[str, int]) -> bool:
    """Whether each of the head's layers has found some."""
    if not counterpart_of(head):
        try:
            head.load_state_dict(saved)
        except RuntimeError:
            raise NotKept("has other layers") from None
        return True
    weights, labels = dict(head.named_parameters()), _labels(head.get_config())
    by_label = _BY_LABEL if rows else ()
    for name in weights.keys() & saved.keys():
        kept_dimensions = slice(2 if name == "crf.step" else 1, None) if name in by_label else slice(None)
        if weights[name].shape[kept_dimensions] != saved[name].shape[kept_dimensions]:
            raise NotKept(f"has a {name} of another size")
    new, old = torch.tensor(list(map(labels.index, rows))), torch.tensor(list(rows.values()))
    for name in weights.keys() & saved.keys():
        if name not in by_label:
            weights[name].copy_(saved[name])
        elif name == "crf.step":
            weights[name][new[:, None], new] = saved[name][old[:, None], old]
        else:
            weights[name][new] = saved[name][old]
    return weights.keys() <= saved.keys()


def _rows_for(
    labels: Sequence[str], trained: Sequence[str], has_ids: bool, names: Sequence[str] | None
) -> dict[str, int]:
    """Each label's trained row: by name, or else by id if the head `has_ids`. The user gave the ids their `names`."""
    if rows := _by_name(labels, trained):
        return rows
    is_nameless = are_nameless(trained)
    numbers = list(map(str, range(len(trained))))
    if has_ids and is_nameless and names is not None and len(names) == len(trained):
        return {label: row for row, label in enumerate(names) if label in labels}
    if has_ids and set(labels) == set(numbers):
        if not is_nameless:
            meanings = _listed([f"{row}: {label}" for row, label in enumerate(trained)])
            logger.warning(
                "Taking the labels for the ids of the trained head (%s). If not, give --fresh-head.", meanings
            )
        return {label: row for row, label in enumerate(numbers)}
    if has_ids and is_nameless and len(labels) == len(trained):
        raise NotKept("has no names for its labels (--label-names can give them, in its order)")
    raise NotKept(f"has other labels ({_listed(trained)})")


def _listed(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _SHOWN} more" if len(labels) > _SHOWN else ""
    return ", ".join(map(repr, labels[:_SHOWN])) + more or "none"


def _by_name(labels: Sequence[str], trained: Sequence[str]) -> dict[str, int]:
    """Case is ignored where it tells no two labels apart, on either side."""
    counts = Counter(map(str.casefold, labels)) | Counter(map(str.casefold, trained))

    def key(label: str) -> str:
        return label.casefold() if counts[label.casefold()] == 1 else label

    rows = {key(label): row for row, label in enumerate(trained)}
    return {label: rows[key(label)] for label in labels if key(label) in rows}
