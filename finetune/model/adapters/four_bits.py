"""Frozen linear layers in bitsandbytes' NF4. Import it through `frozen.import_four_bits`."""

from collections.abc import Collection
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.integrations.bitsandbytes import Bnb4bitQuantize, replace_with_bnb_linear

from finetune.errors import FinetuneError
from finetune.model.adapters import origins
from finetune.runtime.memory import return_freed_memory


class FourBitLinear(bitsandbytes.nn.Linear4bit):
    """Computes in autocast's type, or else in the input's.

    The stock forward has one fixed type, and rounds the bias to it for good. On a CPU with AVX-512 it also repacks
    the matrix in an evaluation, after which all gradients are wrong.
    """

    weight: bitsandbytes.nn.Params4bit

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return bitsandbytes.matmul_4bit(x, self.weight, self.weight.quant_state, bias=bias)

    _save_to_state_dict = nn.Linear._save_to_state_dict  # the scales are never saved, but made again


class Quantize(Bnb4bitQuantize):
    """Notes the checksum of the published matrix, which unlike that of its 4 bits is the same on every machine."""

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        quantized = super().convert(input_dict, **options)
        for name, given in input_dict.items():
            quantized[name].quant_state.checksum = origins.checksum(given[0] if isinstance(given, list) else given)
        return_freed_memory()
        return quantized


def put_in(model: PreTrainedModel, wanted: Collection[str]) -> list[str]:
    """In the place of the `wanted` layers of a model whose weights are still to be read. Returns their names."""
    tied = {name.removesuffix(".weight") for pair in model.all_tied_weights_keys.items() for name in pair}
    others = [f"{name}$" for name, _ in model.named_modules() if name not in wanted or name in tied]
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    replace_with_bnb_linear(model, ["|".join(others)], config)
    layers = {name: each for name, each in model.named_modules() if type(each) is bitsandbytes.nn.Linear4bit}
    if not layers:
        raise FinetuneError(
            f"--quantize is not for a {model.config.model_type} model: it has no plain linear layers. Leave it out."
        )
    for layer in layers.values():
        layer.__class__ = FourBitLinear
    return list(layers)
