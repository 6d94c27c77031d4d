"""LoRA: small trained matrices beside a transformer's frozen ones. peft puts them in, and the model keeps its class."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from finetune.errors import FinetuneError
from finetune.model import own_head
from finetune.model.adapters import frozen, half_layers, kept_bases, origins
from finetune.model.adapters.origins import Load, Origin
from finetune.model.folders import ADAPTER_WEIGHTS
from finetune.model.weight_files import write_tensors
from finetune.notices import logger
from finetune.runtime import shards
from finetune.schema import Json
from finetune.settings.options import AdaptingSettings

if TYPE_CHECKING:
    from peft import PeftConfig


_WRAPPING = re.compile(r"(\.token_adapter)?\.base_layer(?=\.)|\.original_module(?=\.)")


class Adapter:
    """Saves only what the base model does not hold: its own matrices, and any weight that is fresh or changed."""

    def __init__(self, model: PreTrainedModel, shape: Json, origin: Origin, own_names: set[str], load: Load) -> None:
        self.model, self.shape, self.origin, self._own_names = model, dict(shape), origin, own_names
        self._load = load
        self.is_rounded = self.has_rounded_experts = False
        self._checksums = self._checksums_of_origin()
        self._checked: dict[str, tuple[int, int, torch.Size]] = {}

    @classmethod
    def added_to(cls, model: PreTrainedModel, body: nn.Module, settings: AdaptingSettings, load: Load) -> Adapter:
        import_peft()
        shape = {
            "rank": settings.lora_rank,
            "alpha": 2.0 * settings.lora_rank if settings.lora_alpha is None else settings.lora_alpha,
            "dropout": settings.lora_dropout,
            "targets": _target_layers(model, body, settings.lora_targets),
        }
        origin, own_names = origins.trace(model, origins.weights_of(model), load)
        in_body = set(model.base_model.parameters())
        is_known = own_head.language_task(model) is not None  # a layer as large as the vocabulary, and trained already
        head = [
            weight
            for name, weight in model.named_parameters()
            if weight not in in_body and (name in own_names or not is_known)
        ]
        adapter = cls(model, shape, origin, own_names, load)
        halves = list(filter(half_layers.is_half, model.modules()))
        adapter.is_rounded, adapter.has_rounded_experts = bool(halves), any(map(half_layers.are_experts, halves))
        adapter._put_in()
        for weight in head:
            weight.requires_grad_(True)
        _tell_what_is_adapted(model, body)
        return adapter

    @classmethod
    def restored(cls, model: PreTrainedModel, folder: Path, saved: Json, load: Load) -> Adapter:
        """On a `model` that has just been read from the saved origin."""
        adapter = cls(model, saved["shape"], Origin(**saved["base"]), set(), load)
        adapter._put_in()
        adapter.restore(folder, saved)
        for name, weight in model.named_parameters():
            weight.requires_grad_(_plain_name(name) in saved["trained"])
        return adapter

    def peft_config(self) -> PeftConfig:
        layers = (self.model.get_submodule(name) for name in self.shape["targets"])
        return import_peft().LoraConfig(
            r=self.shape["rank"],
            lora_alpha=self.shape["alpha"],
            lora_dropout=self.shape["dropout"],
            target_modules=list(self.shape["targets"]),
            fan_in_fan_out=any(isinstance(getattr(layer, "base_layer", layer), Conv1D) for layer in layers),
        )

    def settings(self) -> Json:
        """For people to read."""
        return {f"lora_{name}": self.shape[name] for name in ("rank", "alpha", "dropout")} | self._quantizing()

    def own_weights(self) -> dict[str, Tensor]:
        """Under the names that they would have without peft's wrappers."""
        self._own_names |= self._trained_names()
        for name, weight in plain_weights(self.model).items():
            stamp = id(weight), weight._version, weight.shape  # a checksum of all at each save would be slow
            if name not in self._own_names and self._checked.get(name) != stamp:
                self._checked[name] = stamp
                if origins.checksum(weight) != self._checksums.get(name):
                    self._own_names.add(name)
        return {name: weight for name, weight in plain_weights(self.model).items() if name in self._own_names}

    def base_weights(self) -> list[Tensor]:
        own = self.own_weights()
        return [weight for name, weight in plain_weights(self.model).items() if name not in own]

    def save(self, folder: Path) -> Json:
        """Returns what `restore` needs beside the folder."""
        write_tensors(self.own_weights(), folder / ADAPTER_WEIGHTS)
        return {
            "shape": self.shape,
            "base": self.origin._asdict(),
            "trained": sorted(self._trained_names()),
            "bf16": self.is_rounded,
            **({"bf16_experts": True} if self.has_rounded_experts else {}),
            **self._quantizing(),
        }

    @torch.no_grad()
    def restore(self, folder: Path, saved: Json) -> None:
        if bool(saved.get("quantize")) != self.is_quantized:
            how = "without" if self.is_quantized else "with"
            raise FinetuneError(f"The adapter in {folder} was trained {how} --quantize. Use the same options.")
        weights, present = load_file(folder / ADAPTER_WEIGHTS), plain_weights(self.model)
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
        replaced = {present[name] for name in weights}
        for layer in filter(half_layers.is_half, self.model.modules()):
            if not replaced.isdisjoint(half_layers.matrices_of(layer)):  # a script has trained or changed it
                half_layers.widen(layer)
        for name, value in weights.items():
            shards.assign(present[name], value)
        self._own_names |= weights.keys()
        if saved["bf16"]:
            self.keep_frozen_in_bf16(saved.get("bf16_experts", False))

    def keep_frozen_in_bf16(self, with_experts: bool = False) -> None:
        """Under autocast they are rounded so in every product anyway. The saved model remembers it."""
        if self.is_quantized:
            return
        own = set(self.own_weights().values())
        for layer in frozen.narrow_layers(self.model, with_experts).values():
            if own.isdisjoint(half_layers.matrices_of(layer)) and half_layers.halve(layer):
                self.has_rounded_experts |= half_layers.are_experts(layer)
        self.is_rounded = True

    @property
    def is_quantized(self) -> bool:
        return any(frozen.checksum_before_quantizing(weight) is not None for weight in self.model.parameters())

    def unquantize(self) -> None:
        """Put the published matrices in the place of the 4-bit ones. That changes the model's outputs."""
        if not self.is_quantized:
            return
        model, origin = self.model, self.origin
        published, _ = self._load(type(model), origin.name, origin.revision, model.config, torch.float32, "fp32")
        for name, layer in list(model.named_modules()):
            if any(frozen.checksum_before_quantizing(each) is not None for each in layer.parameters(recurse=False)):
                original = published.get_submodule(name.removesuffix(".base_layer")).requires_grad_(False)
                model.set_submodule(name, original.to(layer.weight.device))
        for layer in adapted_layers(model).values():
            layer.fan_in_fan_out = isinstance(layer.get_base_layer(), Conv1D)

    def widen(self) -> None:
        """The same values in fp32, for a device that has the memory and would convert them in every call."""
        half_layers.widen(self.model)

    def merge(self) -> PreTrainedModel:
        """Add the matrices into the weights, and leave a plain transformers model. The adapter is then spent."""
        self.unquantize()
        self.widen()
        _merge_layers(self.model)
        output = None if self.model.config.is_encoder_decoder else self.model.get_output_embeddings()
        if output is not None and output.weight is not self.model.get_input_embeddings().weight:
            self.model.config.tie_word_embeddings = False  # an adapter may have parted them
        vars(self.model).pop("peft_config", None)
        return self.model.requires_grad_(True)

    def _put_in(self) -> None:
        before = set(self.model.requires_grad_(False).modules())
        with half_layers.seeming_fp32(self.model):
            self.inject()
        for module in set(self.model.modules()) - before:  # peft's new modules are all in training mode
            module.training = self.model.training

    def inject(self) -> None:
        try:
            import_peft().inject_adapter_in_model(self.peft_config(), self.model)
        except ValueError as error:
            raise FinetuneError(
                f"peft cannot adapt this model's layers ({error}). Name others with --lora-targets, or train it whole."
            ) from error

    def _go_back_to(self, base: Origin, replaced: Collection[str]) -> None:
        """The base model is newer than the run began with, or frozen weights were trained after the save."""
        model, form = self.model, self._form()
        published, absent = self._load(type(model), str(base.name), base.revision, model.config, "auto", form)
        present = plain_weights(model)
        for name, weight in origins.weights_of(published).items():
            is_from_base = name not in absent if ADAPTER_WEIGHTS in base.checksums else name in base.checksums
            if is_from_base and name not in replaced:
                shards.assign(present[name], weight)
                if frozen.checksum_before_quantizing(weight) is not None:
                    vars(present[name])["quant_state"] = vars(weight)["quant_state"]
                    present[name].to(present[name].device)  # which takes the scales along
        self.origin = base
        self._checksums = self._checksums_of_origin()

    def _quantizing(self) -> Json:
        return {"quantize": "4bit"} if self.is_quantized else {}

    def _form(self) -> frozen.Form:
        return frozen.form_of({"bf16": self.is_rounded, "bf16_experts": self.has_rounded_experts} | self._quantizing())

    def _checksums_of_origin(self) -> dict[str, int]:
        if ADAPTER_WEIGHTS not in self.origin.checksums:
            return self.origin.checksums
        return {name: origins.checksum(weight) for name, weight in plain_weights(self.model).items()}

    def _trained_names(self) -> set[str]:
        named = self.model.named_parameters()
        return {_plain_name(name) for name, weight in named if weight.requires_grad or ".lora_" in name}


def import_peft() -> ModuleType:
    try:
        import peft
    except ImportError:
        raise FinetuneError("LoRA needs peft. Install it with: pip install peft") from None
    return peft


def plain_weights(model: nn.Module) -> dict[str, Tensor]:
    """Under the names that they would have without peft's wrappers."""
    return {_plain_name(name): weight for name, weight in origins.weights_of(model).items()}


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    kind = import_peft().tuners.tuners_utils.BaseTunerLayer
    return {name: each for name, each in model.named_modules() if isinstance(each, kind) and ".base_layer" not in name}


def keep_only_frozen_matrices_half(model: PreTrainedModel) -> None:
    """A model that came in half precision then computes as it will when it is loaded again, in little more memory."""
    layers = (layer for _, layer in frozen.linear_layers(model, model.base_model) if not layer.weight.requires_grad)
    for layer in layers:
        if layer.weight.dtype == torch.bfloat16:
            half_layers.halve(layer)
    kept = {each for layer in filter(half_layers.is_half, model.modules()) for each in half_layers.matrices_of(layer)}
    half_layers.make_fp32(model, but=kept)


def _plain_name(name: str) -> str:
    return _WRAPPING.sub("", name).replace("lora_A.default.", "lora_A.").replace("lora_B.default.", "lora_B.")


def _merge_layers(model: nn.Module) -> None:
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in adapted_layers(model).values():
        base = layer.get_base_layer()
        if hasattr(base, "weight") and uses[base.weight] > 1:  # what it is tied to has no part in this adapter
            base.weight = nn.Parameter(base.weight.detach().clone())

    def unwrap(parent: PreTrainedModel) -> None:
        for name, child in list(parent.named_children()):
            if hasattr(child, "unload_and_optionally_merge_module"):
                child = child.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            elif hasattr(child, "base_layer"):
                child.merge()
                child = child.get_base_layer()
            setattr(parent, name, child)
            unwrap(child)

    unwrap(model)


def _tell_what_is_adapted(model: nn.Module, body: nn.Module) -> None:
    adapted = adapted_layers(model)
    has_adapter = {weight for layer in adapted.values() for weight in layer.parameters()}
    tables = {weight for each in body.modules() if isinstance(each, nn.Embedding) for weight in each.parameters()}
    pooler = set((getattr(body, "pooler", None) or nn.Identity()).parameters())
    matrices = {weight for weight in body.parameters() if weight.dim() > 1} - tables - pooler
    left = {
        name: weight for name, weight in model.named_parameters() if weight in matrices and weight not in has_adapter
    }
    told = f"LoRA adapts {len(adapted)} layers: {_endings(adapted)}."
    if left:
        share = sum(map(frozen.size_of, left.values())) / sum(map(frozen.size_of, matrices))
        told += f" These have no adapter and stay as they are, {share:.0%} of the layers' weights: {_endings(left)}."
    logger.info("%s", told)


def _endings(names: Iterable[str]) -> str:
    """The last two parts of each name, once."""
    parts = ([part for part in name.split(".") if not part.isdecimal() and part != "weight"] for name in names)
    return ", ".join(dict.fromkeys(".".join(each[-2:]) for each in parts))


def _target_layers(model: PreTrainedModel, body: nn.Module, wanted: Sequence[str] | None) -> list[str]:
    names = [name for name, _ in frozen.linear_layers(model, body)]
    for target in wanted or ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise FinetuneError(f"--lora-targets: this model has no linear layer {target!r}. It has: {endings}.")
    if not names:
        raise FinetuneError("This model has no linear layers for LoRA to adapt. Train it whole.")
    return [name for name in names if not wanted or any(f".{name}".endswith(f".{target}") for target in wanted)]
