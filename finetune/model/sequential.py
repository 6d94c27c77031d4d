"""The model: modules that pass on one dictionary of features."""

from __future__ import annotations

import copy
import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from finetune.errors import FinetuneError
from finetune.model import saving
from finetune.model.fast.lean_encoder import first_tokens_only
from finetune.model.fast.swaps import has_hooks
from finetune.model.folders import module_folders
from finetune.model.upstream import Upstream, adapter_of, marked_for
from finetune.runtime.ranks import is_main_process
from finetune.schema import Json, Metadata
from heads import EmptyHeads, storage
from heads.layout import Features, padded_view
from heads.pooling import Pooling
from heads.storage import PathLike


class Model(nn.Sequential):
    """An upstream, any modules in between, and a head. `model(features)` returns `(loss, output)`."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and not isinstance(modules[0], OrderedDict):  # a slice passes a dictionary
            modules = (*modules, EmptyHeads())
        super().__init__(*modules)
        for module in self:
            if not isinstance(module, nn.Module):
                raise FinetuneError(f"The parts of a Model are nn.Modules; got {module!r}.")
        self.metadata: Metadata = {}
        """JSON values that are saved and loaded with the model."""

    @property
    def upstream(self) -> Any:
        return self[0]

    @property
    def head(self) -> Any:
        return self[-1]

    def forward(self, features: Any) -> Any:
        features = marked_for(self.head, self.upstream, features)
        with first_tokens_only(len(self) == 2 and _reads_first_tokens(self.upstream, self.head)):
            for module in self:
                features = module(view_for(module, features))
        return features

    def save(self, folder: PathLike) -> None:
        """Write each module into a folder of its own. Of several processes, only the main one writes."""
        if is_main_process():
            save_model(self, Path(folder))

    @classmethod
    def load(cls, folder: PathLike, parts: Iterable[object] = ()) -> Model:
        """Open a saved model or a run. `parts` holds your own classes, or instances to fill with the weights."""
        modules, description = saving.load_modules(Path(folder), list(parts))
        kind = Model if cls is MultiHeadModel else cls
        model = _as_saved(modules, description["heads"]) if "heads" in description else kind(*modules)
        model.metadata = description["metadata"]
        saving.tie(model, description["tied"])
        return model.eval()

    def with_head(
        self,
        folder: PathLike,
        name: str | None = None,
        *,
        head_name: str | None = None,
        strict: bool = True,
        parts: Iterable[object] = (),
    ) -> Model:
        """A model on the same upstream with a saved head: alone, or under `name` beside those that are there.

        `folder` is a run, a saved model or a head's folder; `head_name` chooses among several in it. Unless `strict`
        is False, the head must have been trained on the same upstream weights.
        """
        source = _source(Path(folder), head_name, list(parts))
        _check_fit(source, self.upstream, Path(folder), strict)
        added = Model(self.upstream, *list(source)[1:]).to(next(self.parameters()).device)
        added.metadata = source.metadata
        if name is None:
            return added.train(self.training)
        branches, weights = {} if isinstance(self.head, EmptyHeads) else {self.metadata.get("task", "main"): self}, {}
        if isinstance(self, MultiHeadModel):
            branches, weights = {each: self.branch(each) for each in self.head_names}, self.weights
        if name in branches:
            raise FinetuneError(f"This model has a head named {name!r} already. Choose another name.")
        return joined(self.upstream, branches | {name: added}, weights).train(self.training)


def _reads_first_tokens(upstream: nn.Module, head: nn.Module) -> bool:
    """Whether the other tokens' states reach neither the head nor any code of a script's."""
    is_ours = type(upstream) is Upstream and saving.is_built_in(head) and not (has_hooks(upstream) or has_hooks(head))
    pooling = getattr(head, "pooling", None)
    return is_ours and type(pooling) is Pooling and pooling.mode == "first" and getattr(head, "body", None) is None


def view_for(module: nn.Module, features: Any) -> Any:
    """The features in the layout that `module` takes."""
    if isinstance(features, Mapping) and "layout" in features and not accepts_packed(module):
        return padded_view(dict(features))
    return features


def accepts_packed(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own has to opt in again."""
    for owner in (module, *type(module).__mro__):
        if "accepts_packed" in vars(owner):
            return bool(vars(owner)["accepts_packed"])
        if "forward" in vars(owner):
            break
    return False


HEAD_NAME = "head_name"
"""The key of an example or a batch that says whose it is."""


class MultiHeadModel(Model):
    """`heads` and `weights` go by name. A batch is for one head, whose loss is multiplied by its weight."""

    def __init__(
        self, upstream: nn.Module, heads: Mapping[str, nn.Module], weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(heads, Mapping) or not heads:
            raise FinetuneError("A MultiHeadModel takes an upstream, and a dictionary of heads by their names.")
        if getattr(upstream, "has_own_head", False) or any(isinstance(head, EmptyHeads) for head in heads.values()):
            raise FinetuneError("A transformer's own head, as in the language tasks, cannot be one of several.")
        super().__init__(upstream, *heads.values())
        self.weights = dict.fromkeys(heads, 1.0) | dict(weights or {})
        for name, weight in self.weights.items():
            if name not in heads:
                raise FinetuneError(f"There is a weight for {name!r}, but no such head. They are: {', '.join(heads)}.")
            check_head(name, weight)
        self._metadata: dict[str, Metadata] = {name: {} for name in heads}

    @property
    def head_names(self) -> list[str]:
        return list(self._metadata)

    def branch(self, name: str | None) -> Model:
        """The upstream with one head, as an ordinary model that shares their weights."""
        if name not in self._metadata:
            fault = "This model has several heads" if name is None else f"This model has no head {name!r}"
            raise FinetuneError(f"{fault}. Give --head-name (head_name=) one of: {', '.join(self._metadata)}.")
        model = Model(self.upstream, heads_of(self)[self.head_names.index(name)])
        model.metadata, model.training = self._metadata[name], self.training
        return model

    def forward(self, features: Features) -> tuple[torch.Tensor | None, object]:
        name = features.get(HEAD_NAME) if isinstance(features, Mapping) else None
        if name not in self._metadata:
            raise FinetuneError(
                f"A batch is for one of the heads {', '.join(self._metadata)}. Call model.branch(name)."
            )
        head = heads_of(self)[self.head_names.index(name)]
        states = self.upstream(view_for(self.upstream, marked_for(head, self.upstream, features)))
        loss, output = head(view_for(head, states))
        return None if loss is None else loss * self.weights[name], output


def joined(upstream: nn.Module, branches: Mapping[str, Model], weights: Mapping[str, float]) -> MultiHeadModel:
    if any(len(branch) != 2 for branch in branches.values()):
        raise FinetuneError("Each of several heads sits right on the upstream. Move what is between into the head.")
    model = MultiHeadModel(upstream, {name: branch.head for name, branch in branches.items()}, weights)
    model._metadata = {name: branch.metadata for name, branch in branches.items()}
    return model


def heads_of(model: Model) -> list[Any]:
    return list(model)[1:] if isinstance(model, MultiHeadModel) else [model.head]


def describe_heads(model: Model) -> Json | None:
    """What a model with several heads keeps about each."""
    if not isinstance(model, MultiHeadModel):
        return None
    return {name: {"weight": model.weights[name], "metadata": each} for name, each in model._metadata.items()}


def save_model(model: Model, folder: Path, trust_own_format: bool = True) -> None:
    """Without `trust_own_format`, a user's `save` is passed over: it may leave out state that resuming needs."""
    saving.save_modules(model, folder, describe_heads(model), trust_own_format)


def check_head(name: object, weight: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise FinetuneError(f"A head's name has letters, digits, - and _ alone, unlike {name!r}. Rename it.")
    if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 < weight < math.inf:
        raise FinetuneError(f"The weight of the head {name} must be a number above 0, not {weight!r}.")


def _as_saved(modules: list[nn.Module], described: Json) -> MultiHeadModel:
    weights = {name: each["weight"] for name, each in described.items()}
    model = MultiHeadModel(modules[0], dict(zip(described, modules[1:], strict=True)), weights)
    model._metadata = {name: each["metadata"] for name, each in described.items()}
    return model


def one_branch(model: Model, name: str | None) -> Model:
    """What predicting, scoring and exporting work on."""
    if isinstance(model, MultiHeadModel):
        return model.branch(model.head_names[0] if name is None and len(model.head_names) == 1 else name)
    if name is not None:
        raise FinetuneError("This model has one head, so there is none to choose. Leave --head-name (head_name=) out.")
    return model


def _check_fit(source: Model, upstream: Any, folder: Path, strict: bool) -> None:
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


def _source(folder: Path, head_name: str | None, parts: list[object]) -> Model:
    """With the upstream that the head was trained on, or an `Identity` where the head was saved alone."""
    if not (folder / storage.DESCRIPTION).exists():
        return one_branch(Model.load(folder, parts), head_name)
    siblings = module_folders(folder.parent)
    if folder not in siblings[1:]:
        return Model(torch.nn.Identity(), saving.load_module(folder, parts))
    whole = Model.load(folder.parent, parts)
    return whole.branch(whole.head_names[siblings.index(folder) - 1]) if isinstance(whole, MultiHeadModel) else whole


def _is_same(first: nn.Module, second: nn.Module) -> bool:
    """To the rounding of a merged adapter."""
    ours, theirs = _effective_weights(first), _effective_weights(second)
    return ours.keys() == theirs.keys() and all(
        weight.shape == theirs[name].shape and torch.allclose(weight, theirs[name].to(weight), rtol=0, atol=1e-6)
        for name, weight in ours.items()
    )


def _effective_weights(upstream: nn.Module) -> dict[str, torch.Tensor]:
    adapter = adapter_of(upstream) if isinstance(upstream, Upstream) else None
    weights = copy.deepcopy(adapter).merge().state_dict(prefix="transformer.") if adapter else upstream.state_dict()
    # A pooler that the checkpoint lacked is random, and never used.
    return {name: weight for name, weight in weights.items() if ".pooler." not in name}
