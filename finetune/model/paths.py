"""Which of the fast paths a transformer has passed the checks for, and running it on them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from finetune.model import execution, flash_attention, own_head
from finetune.model.cheap_layers import use_cheap_layers
from finetune.model.split_head import SplitHead
from heads.layout import Features, Layout

logger = logging.getLogger("finetune")


class Paths:
    def __init__(self, model: Any, max_length: int, pad_id: int, special_ids: Collection[int]) -> None:
        self.model, self._max_length, self._pad_id = model, max_length, pad_id
        self._special_ids = {pad_id, *special_ids}
        has_stacks = model.config.is_encoder_decoder and hasattr(model, "decoder")
        self._has_own_head = own_head.is_present(model)
        self.body = model.get_encoder() if has_stacks else model.base_model if self._has_own_head else model
        self._body_inputs = own_head.input_names(self.body)
        self._is_fast: bool | None = None
        self._is_checked = self._can_pack = False
        self._split_head: SplitHead | None = None
        self._flash: tuple[torch.device, torch.dtype] | None = None

    @property
    def is_undecided(self) -> bool:
        return self._is_fast is None

    @property
    def kernel(self) -> str:
        """How the body attends in training."""
        return "padded" if not (self._is_fast and self._can_pack) else "flash" if self._flash else "grouped"

    @property
    def unpads_batches(self) -> bool:
        """Whether a model with its own head gains nothing from batches of like length."""
        return bool(self._is_fast and self._split_head and not self.model.config.is_encoder_decoder)

    def choose(self, fast: bool) -> None:
        self._is_fast, self._flash = fast, None
        use_cheap_layers(self.model, fast)
        if fast and not self._is_checked:
            self._is_checked = True
            if reason := self._check():
                logger.info("%s runs on padded batches: %s.", type(self.model).__name__, reason)

    def use_flash(self, dtype: torch.dtype | None) -> None:
        """Under autocast to `dtype`, if the kernel passes its check on the model's device. None turns it off."""
        self._flash = None
        if dtype is None or self.kernel == "padded":
            return
        if reason := flash_attention.check(self.model.config.get_text_config(), self.model.device, dtype):
            logger.info("Attention runs in groups of like length, since the flash kernel cannot be used: %s.", reason)
        else:
            self._flash = self.model.device, dtype

    def run_body(self, inputs: Mapping[str, Tensor], layout: Layout) -> Tensor:
        """Each input is `[tokens]`. Returns `[tokens, hidden]`."""
        if self.is_undecided:
            self.choose(True)
        inputs = {name: values for name, values in inputs.items() if name in self._body_inputs}
        if self.kernel == "padded":
            return execution.run_padded(self.body, inputs, layout, self._pad_id)
        device = layout.offsets.device
        now = device, torch.get_autocast_dtype(device.type)
        is_flash = self._flash == now and torch.is_autocast_enabled(device.type)
        return execution.run_packed(self.body, inputs, layout, now[1] if is_flash else None)

    def prepare(self, features: Any, group_cost: int, loss_only: bool) -> Features | None:
        """A padded batch as `run_split` takes it, or None if the model must run whole."""
        return self._split_head.prepare(features, group_cost, loss_only) if self._is_fast and self._split_head else None

    def run_split(self, features: Features) -> Features:
        assert self._split_head is not None
        return self._split_head.run(features)

    def _check(self) -> str | None:
        model = self.model
        if self._has_own_head and not own_head.has_separable_loss(model):
            return "its head may read padding"
        if self._has_own_head and model.config.is_encoder_decoder and own_head.language_task(model) is None:
            return "its head needs its decoder"
        sequences = execution.probe_sequences(self.body, self._max_length, self._special_ids)
        is_two_stacks = self._has_own_head and model.config.is_encoder_decoder
        reason = "it has a decoder too" if is_two_stacks else execution.enable_packing(self.body, sequences)
        self._can_pack = reason is None
        if self._has_own_head:
            split_head = SplitHead(model, self.run_body, self._pad_id)
            if (failure := split_head.check(sequences)) is None:
                self._split_head = split_head
            else:
                self._can_pack, reason = False, failure
        return reason
