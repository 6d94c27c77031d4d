"""The form in which an adapter's base model keeps its frozen matrices, and reading them straight into it."""

from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from finetune.errors import FinetuneError
from finetune.model.adapters import half_layers
from finetune.model.layer_parts import InParts, KeepOwnRows, names_to_split
from finetune.schema import Json

Form = Literal["fp32", "bf16", "bf16 without experts", "4bit"]

_METHOD = "finetune_frozen"
# Their kernels take these layers' matrices and never call the layers, so an adapter would have no effect.
_MAMBAS, _READ_BY_MAMBA = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"), (".out_proj", ".dt_proj")


def form_of(saved: Json) -> Form:
    """Of the base of an adapter that was saved with this description."""
    if saved.get("quantize"):
        return "4bit"
    return "bf16" if saved.get("bf16_experts") else "bf16 without experts" if saved["bf16"] else "fp32"


def reading_options(form: Form, parts: InParts | None = None) -> Json:
    """For `from_pretrained`. All else is read in fp32."""
    return {"dtype": torch.float32, "quantization_config": _Wanted(form, parts)} if form != "fp32" or parts else {}


def import_four_bits() -> ModuleType:
    try:
        import_module("bitsandbytes")
    except ImportError:
        raise FinetuneError("A 4-bit model needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    return import_module("finetune.model.adapters.four_bits")


def linear_layers(model: PreTrainedModel, body: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """Those that compute the token states, and are called as layers."""
    pooler = getattr(body, "pooler", None) or nn.Identity()
    inside = set(body.modules()) - {*pooler.modules(), model.get_output_embeddings()}
    uncalled = _READ_BY_MAMBA if model.config.model_type in _MAMBAS else ()
    for name, each in model.named_modules():
        if each in inside and isinstance(each, nn.Linear | Conv1D) and not name.endswith(uncalled):
            yield name, each


def narrow_layers(model: PreTrainedModel, with_experts: bool) -> dict[str, nn.Module]:
    """Those whose matrices need not be in fp32."""
    layers: dict[str, nn.Module] = dict(linear_layers(model, model.base_model))
    layers |= {name: each for name, each in model.named_modules() if with_experts and half_layers.are_experts(each)}
    exempt = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return {name: each for name, each in layers.items() if exempt.isdisjoint(name.split("."))}


def checksum_before_quantizing(weight: Tensor) -> int | None:
    """None for a weight that was not read into 4 bits here."""
    return getattr(getattr(weight, "quant_state", None), "checksum", None)


def size_of(weight: Tensor) -> int:
    """A 4-bit matrix has two weights in each of its bytes."""
    return weight.numel() * (1 if checksum_before_quantizing(weight) is None else 2)


class _Wanted(QuantizationConfigMixin):
    def __init__(self, form: Form, parts: InParts | None) -> None:
        self.quant_method, self.form, self.parts = _METHOD, form, parts


@register_quantizer(_METHOD)
class _Reader(HfQuantizer):
    """transformers shows a quantizer the model before it has weights, and then reads them one by one."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def preprocess_model(self, model: PreTrainedModel, **options: object) -> None:
        form, self._quantized = self.quantization_config.form, set()
        layers = narrow_layers(model, with_experts=form == "bf16")
        if form == "4bit":
            _refuse_4_bits(model)
            self._quantized = {f"{name}.weight" for name in import_four_bits().put_in(model, layers)}
        for layer in layers.values() if form.startswith("bf16") else ():
            half_layers.halve(layer)  # each weight is then read in the type that it has here
        if self.quantization_config.parts:
            self._quantized = names_to_split(model)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **options: object) -> bool:
        return param_name in self._quantized

    def get_quantize_ops(self) -> object:
        return KeepOwnRows(parts) if (parts := self.quantization_config.parts) else import_four_bits().Quantize(self)

    def postprocess_model(self, model: PreTrainedModel, **options: object) -> None:
        """The config stays that of the published model, which is what is saved and exported."""
        del model.hf_quantizer, model.config.quantization_config
        for weight in model.parameters():
            if weight.dtype != torch.float32:
                weight.requires_grad_(False)


def _refuse_4_bits(model: PreTrainedModel) -> None:
    stacked = (each for name, each in model.named_parameters() if each.dim() == 3 and "expert" in name)
    if share := sum(map(Tensor.numel, stacked)) / sum(map(Tensor.numel, model.parameters())):
        reason = f"bitsandbytes cannot hold its experts, which are {share:.0%} of its weights"
    elif any(type(each).__name__.endswith(("Mixer", "RwkvBlock")) for each in model.modules()):  # Mamba's, RWKV's
        reason = "its layers read their matrices directly"
    else:
        return
    raise FinetuneError(
        f"--quantize is not for a {model.config.model_type} model: {reason}. Leave it out; with --precision bf16, "
        "--lora keeps the frozen matrices in 16 bits."
    )
