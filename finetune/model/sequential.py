"""The model: modules that pass on one dictionary of features."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from finetune.errors import FinetuneError
from finetune.model import saving
from finetune.ranks import is_main_process
from heads import EmptyHeads
from heads.layout import padded_view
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
        self.metadata: dict[str, Any] = {}
        """JSON values that are saved and loaded with the model."""

    @property
    def upstream(self) -> Any:
        return self[0]

    @property
    def head(self) -> Any:
        return self[-1]

    def forward(self, features: Any) -> Any:
        for module in self:
            features = module(view_for(module, features))
        return features

    def save(self, folder: PathLike) -> None:
        """Write each module into a folder of its own. Of several processes, only the main one writes."""
        if is_main_process():
            saving.save_model(self, Path(folder))

    @classmethod
    def load(cls, folder: PathLike, parts: Iterable[Any] = ()) -> Model:
        """Open a saved model or a run. `parts` holds your own classes, or instances to fill with the weights."""
        model = cls(*saving.load_modules(Path(folder), list(parts)))
        saving.restore_description(model, Path(folder))
        return model.eval()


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
