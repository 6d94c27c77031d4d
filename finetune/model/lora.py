"""LoRA: small trained matrices beside a transformer's frozen ones. peft puts them in, and the model keeps its class."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from finetune.errors import FinetuneError
from finetune.model import half_layers, kept_bases, origins, own_head, pretrained
from finetune.model.folders import ADAPTER_WEIGHTS
from finetune.model.origins import Origin


class Adapter:
    """Saves only what the base model does not hold: its own matrices, and any weight that is fresh or changed."""

    def __init__(self, model: Any, shape: Mapping[str, Any], origin: Origin, own_names: set[str]) -> None:
        self._model, self.shape, self.origin, self._own_names = model, dict(shape), origin, own_names
        self.is_rounded = False
        self._checksums = self._checksums_of_origin()
        self._checked: dict[str, tuple[Any, ...]] = {}
        peft = import_peft()
        model.requires_grad_(False)
        peft.inject_adapter_in_model(self.peft_config(), model)
        for module in model.modules():  # peft's new modules are all in training mode
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.train(model.training)

    @classmethod
    def added_to(
        cls, model: Any, body: nn.Module, rank: int, alpha: float | None, dropout: float, targets: Sequence[str] | None
    ) -> Adapter:
        import_peft()
        shape = {
            "rank": rank,
            "alpha": 2.0 * rank if alpha is None else alpha,
            "dropout": dropout,
            "targets": _target_layers(model, body, targets),
        }
        origin, own_names = origins.trace(model)
        in_body = set(model.base_model.parameters())
        is_known = own_head.language_task(model) is not None  # a layer as large as the vocabulary, and trained already
        head = [
            weight
            for name, weight in model.named_parameters()
            if weight not in in_body and (name in own_names or not is_known)
        ]
        adapter = cls(model, shape, origin, own_names)
        for weight in head:
            weight.requires_grad_(True)
        return adapter

    @classmethod
    def restored(cls, model: Any, folder: Path, saved: Mapping[str, Any]) -> Adapter:
        """On a `model` that has just been read from the saved origin."""
        adapter = cls(model, saved["shape"], Origin(**saved["base"]), set())
        adapter.restore(folder, saved)
        for name, weight in model.named_parameters():
            weight.requires_grad_(_plain_name(name) in saved["trained"])
        return adapter

    def peft_config(self) -> Any:
        layers = (self._model.get_submodule(name) for name in self.shape["targets"])
        return import_peft().LoraConfig(
            r=self.shape["rank"],
            lora_alpha=self.shape["alpha"],
            lora_dropout=self.shape["dropout"],
            target_modules=list(self.shape["targets"]),
            fan_in_fan_out=any(isinstance(getattr(layer, "base_layer", layer), Conv1D) for layer in layers),
        )

    def own_weights(self) -> dict[str, Tensor]:
        """Under the names that they would have without peft's wrappers."""
        self._own_names |= self._trained_names()
        for name, weight in self._weights().items():
            stamp = id(weight), weight._version, weight.shape  # a checksum of all at each save would be slow
            if name not in self._own_names and self._checked.get(name) != stamp:
                self._checked[name] = stamp
                if origins.checksum(weight) != self._checksums.get(name):
                    self._own_names.add(name)
        return {name: weight for name, weight in self._weights().items() if name in self._own_names}

    def save(self, folder: Path) -> dict[str, Any]:
        """Returns what `restore` needs beside the folder."""
        weights = {name: each.detach().to("cpu", copy=True).contiguous() for name, each in self.own_weights().items()}
        save_file(weights, folder / ADAPTER_WEIGHTS)
        return {
            "shape": self.shape,
            "base": self.origin._asdict(),
            "trained": sorted(self._trained_names()),
            "bf16": self.is_rounded,
        }

    @torch.no_grad()
    def restore(self, folder: Path, saved: Mapping[str, Any]) -> None:
        weights, present = load_file(folder / ADAPTER_WEIGHTS), self._weights()
        misfits = [name for name, each in weights.items() if name not in present or present[name].shape != each.shape]
        if misfits := misfits or [name for name in present if ".lora_" in name and name not in weights]:
            raise FinetuneError(
                f"The adapter in {folder} does not fit this model, first {misfits[0]}. Use the same model and options."
            )
        base = Origin(**saved["base"])
        is_newer = base.name == self.origin.name and base.revision not in (None, self.origin.revision)
        if is_newer or (self._own_names - weights.keys()) & base.checksums.keys():
            self._go_back_to(base if is_newer else self.origin, weights.keys())
        is_other = origins.mismatch(self.origin.name, present, base.checksums, weights.keys())
        if is_other and (kept := kept_bases.stand_in(saved["base"], folder)):
            self._go_back_to(base._replace(name=kept), weights.keys())
            is_other = origins.mismatch(kept, present, base.checksums, weights.keys())
        if is_other:
            raise FinetuneError(
                f"The adapter in {folder} was trained on other weights than {self.origin.name} holds now. "
                "Bring back the base model as it was."
            )
        for name, value in weights.items():
            present[name].copy_(value)
        self._own_names |= weights.keys()
        if saved["bf16"]:
            self.keep_frozen_in_bf16()

    def keep_frozen_in_bf16(self) -> None:
        """Under autocast they are rounded so in every product anyway. The saved model remembers it."""
        self.is_rounded = True
        own = set(self.own_weights().values())
        exempt = getattr(self._model, "_keep_in_fp32_modules", None) or ()
        for name, layer in _linear_layers(self._model, self._model.base_model):
            if layer.weight not in own and set(exempt).isdisjoint(name.split(".")):
                half_layers.halve(layer)

    def widen(self) -> None:
        """The same values in fp32, for a device that has the memory and would convert them in every call."""
        half_layers.widen(self._model)

    def merge(self) -> None:
        """Add the matrices into the weights, and leave a plain transformers model. The adapter is then spent."""
        self.widen()
        for name in self.shape["targets"]:
            layer = self._model.get_submodule(name)
            layer.merge()
            self._model.set_submodule(name, layer.get_base_layer())
        vars(self._model).pop("peft_config", None)
        self._model.requires_grad_(True)

    def merged_weights(self) -> dict[str, Tensor]:
        twin = copy.deepcopy(self)
        twin.merge()
        return twin._model.state_dict()

    def _go_back_to(self, base: Origin, replaced: Collection[str]) -> None:
        """The base model is newer than the run began with, or frozen weights were trained after the save."""
        kind, config = type(self._model), self._model.config
        published, absent = pretrained.load_published(kind, str(base.name), base.revision, config, "auto")
        present = self._weights()
        for name, weight in origins.weights_of(published).items():
            is_from_base = name not in absent if ADAPTER_WEIGHTS in base.checksums else name in base.checksums
            if is_from_base and name not in replaced:
                present[name].copy_(weight)
        self.origin = base
        self._checksums = self._checksums_of_origin()

    def _checksums_of_origin(self) -> dict[str, int]:
        if ADAPTER_WEIGHTS not in self.origin.checksums:
            return self.origin.checksums
        return {name: origins.checksum(weight) for name, weight in self._weights().items()}

    def _trained_names(self) -> set[str]:
        named = self._model.named_parameters()
        return {_plain_name(name) for name, weight in named if weight.requires_grad or ".lora_" in name}

    def _weights(self) -> dict[str, Tensor]:
        return {_plain_name(name): weight for name, weight in origins.weights_of(self._model).items()}


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise FinetuneError("LoRA needs peft. Install it with: pip install peft") from None
    return peft


def _plain_name(name: str) -> str:
    return name.replace(".base_layer.", ".").replace("lora_A.default.", "lora_A.").replace("lora_B.default.", "lora_B.")


def _linear_layers(model: Any, body: nn.Module) -> Iterator[tuple[str, Any]]:
    """Those that compute the token states."""
    pooler = getattr(body, "pooler", None) or nn.Identity()
    inside = set(body.modules()) - {*pooler.modules(), model.get_output_embeddings()}
    return (
        (name, each) for name, each in model.named_modules() if each in inside and isinstance(each, nn.Linear | Conv1D)
    )


def _target_layers(model: Any, body: nn.Module, wanted: Sequence[str] | None) -> list[str]:
    names = [name for name, _ in _linear_layers(model, body)]
    for target in wanted or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise FinetuneError(f"--lora-targets: this model has no linear layer {target!r}. It has: {endings}.")
    if not names:
        raise FinetuneError("This model has no linear layers for LoRA to adapt. Train it whole.")
    return [name for name in names if not wanted or any(f".{name}".endswith(f".{target}") for target in wanted)]
