"""Autocast and loss scaling, held by each trainer for itself."""

import os

import torch
from torch import Tensor

from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.schema import State

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_INTERVAL = 2000
_LEAST_WIDTH_FOR_BF16 = 256  # on a CPU; smaller products do not repay the casts


def is_supported(precision: str, device: torch.device) -> bool:
    return precision != "bf16" or device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)


def automatic_precision(device: torch.device, width: int) -> str:
    """`width` is the upstream's, or 0 where nothing is known about how the model bears half precision."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")  # accelerate launch --mixed_precision
    if launched in _TYPES:
        return launched
    if device.type != "cuda":
        return "bf16" if device.type == "cpu" and width >= _LEAST_WIDTH_FOR_BF16 and _cpu_has_bf16() else "fp32"
    return "bf16" if is_supported("bf16", device) else "fp16"


def is_emulated(precision: str, device: torch.device) -> bool:
    """Whether a CPU is known to lack the instructions, and so is several times slower than in fp32."""
    if precision not in _TYPES or device.type != "cpu" or not torch.cpu._is_avx2_supported():
        return False
    return not (_cpu_has_bf16() if precision == "bf16" else torch.ops.mkldnn._is_mkldnn_fp16_supported())


def warn_if_emulated(precision: str, device: torch.device) -> None:
    if is_emulated(precision, device):
        logger.warning(
            "This processor has no %s instructions, so that is several times slower here than fp32. Use --precision "
            "fp32 (precision=), and to resume a run with it, --allow-changes (allow_changes=True).",
            precision,
        )


def _cpu_has_bf16() -> bool:
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return has_instructions and torch.backends.mkldnn.is_available()


class Precision:
    """The loss scale is 1 unless the precision is fp16. It lives on the device and changes without a host read."""

    def __init__(self, name: str, device: torch.device) -> None:
        if not is_supported(name, device):
            raise FinetuneError("This GPU has no bf16. Use --precision fp16 or fp32.")
        self.name, self.half_type = name, _TYPES.get(name)
        self._device = device
        self.scale = torch.tensor(2.0**16 if name == "fp16" else 1.0, device=device)
        self._good_steps = torch.zeros((), dtype=torch.int64, device=device)

    def autocast(self, caches: bool = True) -> torch.autocast:
        """A graph must cast the weights in each replay, and so cannot use the cache."""
        return torch.autocast(self._device.type, self.half_type, self.half_type is not None, caches)

    def adapt(self, loss: Tensor, norm: Tensor) -> Tensor:
        """Halve the scale after an overflow, double it after a long calm. Returns whether the scale was to blame."""
        overflowed = loss.isfinite() & ~norm.isfinite() & (self.scale > 1)
        if self.name == "fp16":
            self._good_steps.add_(1).mul_(norm.isfinite())
            grows = self._good_steps >= _GROWTH_INTERVAL
            self._good_steps.mul_(~grows)
            self.scale.mul_(torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))).clamp_(max=2.0**24)
        return overflowed

    def state_dict(self) -> State:
        return {"name": self.name, "scale": float(self.scale), "good_steps": int(self._good_steps)}

    def load_state_dict(self, state: State) -> None:
        if state["name"] == self.name:
            self.scale.fill_(state["scale"])
            self._good_steps.fill_(state["good_steps"])
