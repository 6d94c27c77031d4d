"""Adapters that a script made itself, with peft's `get_peft_model` or transformers' `add_adapter`."""

from __future__ import annotations

import json
import sys
import warnings
from typing import TYPE_CHECKING

from torch import nn
from transformers import PreTrainedModel

from finetune.errors import FinetuneError
from finetune.model.adapters import origins
from finetune.model.adapters.lora import Adapter, import_peft, plain_weights
from finetune.schema import Json

if TYPE_CHECKING:
    from peft import PeftConfig

# They say where and when the adapter was made, not what it computes.
_INCIDENTAL = ("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")
_QUICK_STARTS = (True, False, "gaussian")


class BroughtAdapter(Adapter):
    """Its `shape` has peft's config of each adapter under "peft", and the names of the "active" ones."""

    @classmethod
    def found_in(cls, model: PreTrainedModel, load: origins.Load) -> BroughtAdapter:
        peft = import_peft()
        layers = [each for each in model.modules() if isinstance(each, peft.tuners.tuners_utils.BaseTunerLayer)]
        if any(layer.merged or layer.disable_adapters for layer in layers):
            raise FinetuneError(
                "This model's adapter is merged or switched off, and so would not be trained. "
                "Call unmerge_adapter() or enable it, or pass the result of merge_and_unload()."
            )
        shape = {
            "peft": {name: _described(config) for name, config in model.peft_config.items()},
            "active": list(dict.fromkeys(name for layer in layers for name in layer.active_adapters)),
        }
        return cls(model, shape, *origins.trace(model, plain_weights(model), load), load)

    def peft_config(self) -> PeftConfig:
        if len(self.shape["active"]) != 1:
            raise FinetuneError("Several adapters are active, and peft's format holds one. Merge them instead.")
        return _config(self.shape["peft"][self.shape["active"][0]])

    def settings(self) -> Json:
        config = self.shape["peft"][self.shape["active"][0]]
        return {name: config[name] for name in ("peft_type", "r", "lora_alpha", "lora_dropout") if name in config}

    def keep_frozen_in_bf16(self, with_experts: bool = False) -> None:
        """The script goes on using its model, and may merge it: its weights stay as they are."""

    def inject(self) -> None:
        (first, config), *others = ((name, _config(each)) for name, each in self.shape["peft"].items())
        with warnings.catch_warnings(action="ignore"):  # the script has had them
            wrapper = import_peft().PeftModel(self.model, config, first)
            for name, config in others:
                wrapper.add_adapter(name, config)
            wrapper.base_model.set_adapter(self.shape["active"])


def has_adapters(model: nn.Module) -> bool:
    """A quantised model is left to transformers, which alone can read its weights again."""
    return bool(vars(model).get("peft_config")) and not getattr(model, "is_quantized", False)


def unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model inside a `PeftModel`, which holds all of its layers. Any other as it is."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return model
    config, usual = model.active_peft_config, peft.tuners.tuners_utils.BaseTuner.forward
    has_hooks = config.peft_type in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or has_hooks or type(model.base_model).forward is not usual:
        raise FinetuneError(
            f"A {type(config).__name__} works outside the model's layers, where we cannot load it again. "
            "Use an adapter such as LoraConfig, or train the PeftModel as a plain module, with step=."
        )
    return model.get_base_model()


def _described(config: PeftConfig) -> Json:
    values = {name: value for name, value in config.to_dict().items() if name not in _INCIDENTAL}
    return json.loads(json.dumps(values, default=sorted))  # a set's order differs between processes


def _config(values: Json) -> PeftConfig:
    if values.get("init_lora_weights", True) not in _QUICK_STARTS:  # such as PiSSA, which would change the base again
        values = {**values, "init_lora_weights": True, "loftq_config": {}}
    return import_peft().PeftConfig.from_peft_type(**values)
