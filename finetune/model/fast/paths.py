"""Which of the fast paths a transformer has passed the checks for, and running it on them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from finetune.model import own_head
from finetune.model.collation import Side, collate_padded
from finetune.model.fast import execution, flash_attention, padding
from finetune.model.fast.attention import caps_scores, packed_attention_for
from finetune.model.fast.cheap_layers import cheap_layers_for
from finetune.model.fast.lean_encoder import LeanEncoder, first_tokens_only, is_stock
from finetune.model.fast.split_head import SplitHead
from finetune.model.fast.swaps import Swaps, has_hooks
from finetune.notices import logger
from finetune.schema import Example
from heads.layout import Features, Layout, padded_view

_PACKED_INPUTS = {"input_ids", "token_type_ids", "position_ids"}  # the check of packing says nothing of others


class Paths:
    def __init__(
        self, model: PreTrainedModel, max_length: int, pad_id: int, special_ids: Collection[int], pads_left: bool
    ) -> None:
        self.model, self._max_length, self.pad_id = model, max_length, pad_id
        self._special_ids = {pad_id, *special_ids}
        self._pads_left = pads_left
        has_stacks = model.config.is_encoder_decoder and hasattr(model.base_model, "decoder")
        self._has_own_head = own_head.is_present(model)
        self.body = model.get_encoder() if has_stacks else model.base_model if self._has_own_head else model
        self.body_inputs = own_head.input_names(self.body) - {"labels"}  # Gemma 3's body names them too
        self._is_fast: bool | None = None
        self._is_checked = self._can_pack = self._has_packed_attention = False
        self._lean: LeanEncoder | None = None
        self._split_head: SplitHead | None = None
        self._flash: tuple[torch.device, torch.dtype] | None = None
        self.swaps = Swaps()  # which the `run_` methods need to be applied

    @property
    def kernel(self) -> str:
        """How the body attends in training."""
        return "padded" if not (self._is_fast and self._can_pack) else "flash" if self._flash else "grouped"

    @property
    def unpads_batches(self) -> bool:
        """Whether a model with its own head gains nothing from batches of like length, or must not get them."""
        is_split = self._is_fast and self._split_head and not self.model.config.is_encoder_decoder
        return bool(is_split) or self.padding_side is None or own_head.has_router_loss(self.model)

    @cached_property
    def padding_side(self) -> Side | None:
        """Where padding changes no output. None if it does on both, so that only rows of one length share a call."""
        model, body = self.model, self.body
        name = type(model).__name__
        if getattr(model.config, "attention_type", None) == "block_sparse":  # and a probe would switch it off
            logger.warning(
                "A row's output from %s depends on its batch: block-sparse attention reads the padding, and "
                'transformers gives it up at the first short batch. Its attention_type "original_full" does neither.',
                name,
            )
            return "right"
        if self._can_pack:
            return "right"
        side: Side | None
        if self._has_own_head and not model.config.is_encoder_decoder and (self._pads_left or _is_unchanged(model)):
            run = lambda batch: own_head.run(model, batch, own_head.input_names(model))["logits"]  # noqa: E731
            side = padding.harmless_side(model, run, self._probe, self.pad_id, ["right", "left"])
        else:
            side = padding.harmless_side(body, lambda batch: body(**batch)[0], self._probe, self.pad_id, ["right"])
        if side is None and self._has_own_head and not own_head.has_separable_loss(model):
            logger.warning(
                "Padding changes the outputs of %s, so a row's output depends on its batch. To avoid that, "
                "pad all rows to one length, or use a batch size of 1 with --accumulation-steps.",
                name,
            )
            return "left" if self._pads_left else "right"
        if side is None:
            logger.info("%s runs only rows of one length together: its outputs differ with padding.", name)
        return side

    @cached_property
    def shortest_row(self) -> int:
        return padding.shortest_row(self.body, self._probe) if self.padding_side is None else 1

    def choose(self, fast: bool | None) -> None:
        """None keeps the choice made before, or else takes the fast paths."""
        if fast is None and self._is_fast is not None:
            return
        fast = fast is not False
        self._is_fast, self._flash = fast, None
        if fast and not self._is_checked:
            self._is_checked = True
            if (reason := self._check()) and self.padding_side is not None:
                logger.info("%s runs on padded batches: %s.", type(self.model).__name__, reason)
        self.swaps = self._fast_swaps() if fast else Swaps()
        _ = self.shortest_row  # probed now, and not by the threads or processes that collate

    def use_flash(self, dtype: torch.dtype | None) -> None:
        """Under autocast to `dtype`, if the kernel passes its check on the model's device. None turns it off."""
        self._flash = None
        if dtype is None or self.kernel == "padded" or not self._has_packed_attention or caps_scores(self.body.config):
            return
        if reason := flash_attention.check(execution.attention_shapes(self.body), self.model.device, dtype):
            logger.info("Attention runs in groups of like length, since the flash kernel cannot be used: %s.", reason)
        else:
            self._flash = self.model.device, dtype

    def run_body(self, inputs: Mapping[str, Tensor], layout: Layout) -> Tensor:
        """Each input is `[tokens]`. Returns `[tokens, hidden]`."""
        inputs = {name: values for name, values in inputs.items() if name in self.body_inputs}
        device = layout.offsets.device
        if self.padding_side is None:
            layout = Layout.of(layout.lengths, group_cost=0).to(device)
        lean = self._lean if self._lean and self._lean.can_run else None
        if self.kernel == "padded" or inputs.keys() - _PACKED_INPUTS or not (lean or self._has_packed_attention):
            return execution.run_padded(self.body, inputs, layout, self.pad_id, self.shortest_row)
        now = device, torch.get_autocast_dtype(device.type)
        is_flash = self._flash == now and torch.is_autocast_enabled(device.type)
        return execution.run_packed(self.body, inputs, layout, now[1] if is_flash else None, lean)

    def collate_whole(self, examples: Sequence[Example]) -> Features:
        """A padded batch for a model with its own head."""
        # A decoder's classifier finds the last token by the padding id, and refuses batches without one.
        # A language model gets none: once saved, it would freeze the embedding of the end token that stands in.
        model = self.model
        if getattr(model.config, "pad_token_id", None) is None and own_head.language_task(model) in (None, "seq2seq"):
            model.config.pad_token_id = self.pad_id
        features = collate_padded(examples, self.pad_id, self.padding_side or "right")
        if self.padding_side is None:
            features[padding.ROW_LENGTHS] = [len(example["input_ids"]) for example in examples]
        return features

    def run_with_head(self, features: Features, accepted: Collection[str]) -> Features:
        if "split_head" in features:
            assert self._split_head is not None
            with first_tokens_only(self._reads_first_tokens()):
                return self._split_head.run(features)
        features = padded_view(features)
        if padding.ROW_LENGTHS in features:
            return padding.run_by_length(self.model, features, accepted, self.shortest_row, self.pad_id)
        return own_head.run(self.model, features, accepted)

    def prepare(self, features: object, group_cost: int, loss_only: bool) -> Features | None:
        """A padded batch for the body and the head apart, or None if the model must run whole."""
        return self._split_head.prepare(features, group_cost, loss_only) if self._is_fast and self._split_head else None

    @property
    def _probe(self) -> Tensor:
        return execution.probe_sequences(self.body, min(self._max_length, 24), self._special_ids)[1]

    def _reads_first_tokens(self) -> bool:
        """As transformers' own classifier does for every family that runs lean."""
        if self._lean is None or not type(self.model).__name__.endswith("ForSequenceClassification"):
            return False
        parts = [each for each in (*self.model.children(), getattr(self.body, "pooler", None)) if each is not None]
        return all(is_stock(each) for part in parts if part is not self.body for each in part.modules())

    def _fast_swaps(self) -> Swaps:
        swaps = cheap_layers_for(self.model)
        if self._can_pack:
            swaps += packed_attention_for(self.body.config) if self._has_packed_attention else []
            swaps += self._lean.swaps() if self._lean else []
        return Swaps(swaps)

    def _check(self) -> str | None:
        model = self.model
        if self._has_own_head and not own_head.has_separable_loss(model):
            return "its head may read padding"
        if self._has_own_head and model.config.is_encoder_decoder and own_head.language_task(model) is None:
            return "its head needs its decoder"
        sequences = execution.probe_sequences(self.body, self._max_length, self._special_ids)
        is_two_stacks = self._has_own_head and model.config.is_encoder_decoder
        reason = "it has a decoder too" if is_two_stacks else execution.check_packing(self.body, sequences)
        self._has_packed_attention = reason is None
        if (lean := LeanEncoder.of(self.body)) and not execution.check_packing(self.body, sequences, lean):
            self._lean, reason = lean, None
        self._can_pack = reason is None
        if self._has_own_head and self.padding_side != "right":
            return "its outputs depend on where the padding is"
        if self._has_own_head:
            split_head = SplitHead(model, self.run_body, self.pad_id)
            with self._fast_swaps().applied(), first_tokens_only(self._reads_first_tokens()):
                failure = split_head.check(sequences)
            if failure is None:
                self._split_head = split_head
            else:
                self._can_pack, reason = False, failure
        return reason


def _is_unchanged(model: PreTrainedModel) -> bool:
    """A user's own forward or hook is not called with made-up rows, unless there is a reason to."""
    return type(model).forward.__module__.startswith("transformers.") and not has_hooks(model)
