"""Putting a saved head on a loaded model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from finetune.errors import FinetuneError
from finetune.model import saving
from finetune.model.folders import module_folders, storage_errors
from finetune.model.multi_head import MultiHeadModel, one_branch
from finetune.model.sequential import Model
from heads import EmptyHeads, storage


def attached(
    model: Model, folder: Path, name: str | None, head_name: str | None, strict: bool, parts: list[Any]
) -> Model:
    source, upstream = _source(folder, head_name, parts), model.upstream
    if isinstance(source.head, EmptyHeads) or getattr(upstream, "has_own_head", False):
        raise FinetuneError(f"The head of {folder} cannot be attached: a transformer's own head goes with no other.")
    wanted = source.head.get_config().get("hidden_size") if hasattr(source.head, "get_config") else None
    if wanted is not None and wanted != getattr(upstream, "hidden_size", wanted):
        raise FinetuneError(
            f"The head of {folder} takes states of size {wanted}, and this upstream's have {upstream.hidden_size}. "
            "Train a head on this upstream."
        )
    if strict and not isinstance(source.upstream, torch.nn.Identity) and not _is_same(source.upstream, upstream):
        raise FinetuneError(
            f"The head of {folder} was trained on other upstream weights, and would predict badly on these. Train it "
            "with this model as --model and --freeze-upstream, or pass strict=False if you will train it further."
        )
    added = Model(upstream, *list(source)[1:]).to(next(model.parameters()).device)
    added.metadata = source.metadata
    if name is None:
        return added
    if isinstance(model, MultiHeadModel):
        branches, weights = {each: model.branch(each) for each in model.head_names}, model.weights
    else:
        branches, weights = (
            {} if isinstance(model.head, EmptyHeads) else {model.metadata.get("task", "main"): model},
            {},
        )
    if name in branches:
        raise FinetuneError(f"This model has a head named {name!r} already. Choose another name.")
    return MultiHeadModel._joining(upstream, branches | {name: added}, weights)


def _source(folder: Path, head_name: str | None, parts: list[Any]) -> Model:
    """With the upstream that the head was trained on, or an `Identity` where the head was saved alone."""
    if not (folder / storage.DESCRIPTION).exists():
        return one_branch(Model.load(folder, parts), head_name)
    with storage_errors():
        siblings = module_folders(folder.parent)
    if folder not in siblings[1:]:
        return Model(torch.nn.Identity(), saving.load_module(folder, parts))
    whole = Model.load(folder.parent, parts)
    return whole.branch(whole.head_names[siblings.index(folder) - 1]) if isinstance(whole, MultiHeadModel) else whole


def _is_same(first: Any, second: Any) -> bool:
    """To the rounding of a merged adapter."""
    ours, theirs = _effective_weights(first), _effective_weights(second)
    return ours.keys() == theirs.keys() and all(
        weight.shape == theirs[name].shape and torch.allclose(weight, theirs[name].to(weight), rtol=0, atol=1e-6)
        for name, weight in ours.items()
    )


def _effective_weights(upstream: Any) -> dict[str, torch.Tensor]:
    adapter = getattr(upstream, "_lora_adapter", None)
    merged = adapter and {f"transformer.{name}": weight for name, weight in adapter.merged_weights().items()}
    # A pooler that the checkpoint lacked is random, and never used.
    return {name: weight for name, weight in (merged or upstream.state_dict()).items() if ".pooler." not in name}
