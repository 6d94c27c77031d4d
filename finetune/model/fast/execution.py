"""Two ways to run a transformer on packed inputs, and the check that chooses between them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from finetune.errors import brief
from finetune.model.collation import fill_of
from finetune.model.fast.attention import caps_scores, packed_attention_for
from finetune.model.fast.flash_attention import FlashAttention
from finetune.model.fast.grouped_attention import GroupedAttention, Pattern
from finetune.model.fast.lean_encoder import LeanEncoder, first_tokens_only
from finetune.model.fast.swaps import Swaps
from finetune.model.vocabulary import table_size
from heads.layout import Layout

TokenInputs = Mapping[str, Tensor]  # each [tokens, ...]

# In half precision a CPU compiles, and keeps, a kernel for each shape of product.
_CPU_HALF_TOKEN_STEP = 16
_PROBED_IDS = 2000


def first_position(encoder: PreTrainedModel) -> int:
    """The RoBERTa family numbers positions from just after its padding id."""
    table = getattr(getattr(encoder, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    return 0 if padding_id is None else padding_id + 1


def has_position_table(model: PreTrainedModel) -> bool:
    """Rotary and relative positions have no hard end, but a learnt table has."""
    return any(name.endswith(("position_embeddings", "embed_positions", "wpe")) for name, _ in model.named_modules())


def run_packed(
    encoder: PreTrainedModel,
    inputs: TokenInputs,
    layout: Layout,
    flash: torch.dtype | None = None,
    lean: LeanEncoder | None = None,
) -> Tensor:
    """One call on one row of tokens, with flash attention if its type is given. Returns `[tokens, hidden]`."""
    tokens = len(layout.positions)
    is_half_on_cpu = flash is None and layout.positions.is_cpu and torch.is_autocast_enabled("cpu")
    if is_half_on_cpu and (filler := -tokens % _CPU_HALF_TOKEN_STEP):
        inputs = {name: functional.pad(values, (0, filler)) for name, values in inputs.items()}
        return run_packed(encoder, inputs, _with_filler(layout, filler), lean=lean)[:tokens]
    kernel = GroupedAttention(layout) if flash is None else FlashAttention(layout, flash)
    return _run_with(kernel, encoder, inputs, layout, lean)


def attention_shapes(encoder: PreTrainedModel) -> set[tuple[torch.Size, ...]]:
    """The `[heads, size]` of the queries, keys and values in each kind of layer. A config does not tell them all."""
    layout, shapes = Layout.of([2]).to(encoder.device), set()
    attend = GroupedAttention(layout)

    def kernel(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
        shapes.add(tuple(states.shape[1:] for states in (query, key, value)))
        return attend(query, key, value, pattern)

    with probing(encoder), Swaps(packed_attention_for(encoder.config)).applied():
        _run_with(kernel, encoder, {"input_ids": torch.zeros_like(layout.positions)}, layout)
    return shapes


def _run_with(
    kernel: Callable[..., Tensor],
    encoder: PreTrainedModel,
    inputs: TokenInputs,
    layout: Layout,
    lean: LeanEncoder | None = None,
) -> Tensor:
    row = {"position_ids": layout.positions + first_position(encoder), **inputs}
    batch = {name: values[None] for name, values in row.items()}
    if lean is not None:
        return lean.run(kernel, batch, layout)
    # transformers hands a 4D mask on as it is; without one it would build a tokens x tokens mask.
    placeholder = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=layout.positions.device)
    return _states(encoder, **batch, attention_mask=placeholder, packed_kernel=kernel).squeeze(0)


def _with_filler(layout: Layout, filler: int) -> Layout:
    return replace(
        layout,
        positions=functional.pad(layout.positions, (0, filler)),
        sequence_ids=functional.pad(layout.sequence_ids, (0, filler), value=layout.sequences),
        group_slots=functional.pad(layout.group_slots, (0, filler)),
        known_lengths=None,
    )


def run_padded(encoder: PreTrainedModel, inputs: TokenInputs, layout: Layout, pad_id: int, shortest: int = 1) -> Tensor:
    """One plain call for each group of sequences of like length. Returns `[tokens, hidden]`."""
    blocks = []
    for group in layout.groups:
        width = group.mask.shape[1]
        if width < shortest:
            index, mask = (functional.pad(each, (0, shortest - width)) for each in (group.index, group.mask))
            group = group._replace(index=index, mask=mask)
        batch = {
            name: group.take(values).masked_fill(~group.mask[..., *[None] * (values.dim() - 1)], fill_of(name, pad_id))
            for name, values in inputs.items()
        }
        states = _states(encoder, **batch, attention_mask=group.mask.long())
        blocks.append(states if states.shape[1] == width else states[:, :width])
    return layout.ungroup(blocks)


def check_packing(encoder: PreTrainedModel, sequences: list[Tensor], lean: LeanEncoder | None = None) -> str | None:
    """Why `encoder` cannot run with packed attention, or as `lean`, or None if that equals its plain forward."""
    is_usual = getattr(encoder, "_supports_sdpa", False) or caps_scores(encoder.config)
    if not (lean or (encoder._can_set_attn_implementation() and is_usual)):
        return "its attention cannot be replaced"
    if "position_ids" not in inspect.signature(encoder.forward).parameters:
        return "it takes no position ids"
    sequences = [sequence.to(encoder.device) for sequence in sequences]
    layout = Layout.of([len(sequence) for sequence in sequences]).to(encoder.device)
    try:
        with probing(encoder):
            expected = torch.cat([_states(encoder, input_ids=sequence[None])[0] for sequence in sequences])
            run = partial(run_packed, encoder, {"input_ids": torch.cat(sequences)}, layout, lean=lean)
            with Swaps(lean.swaps() if lean else packed_attention_for(encoder.config)).applied():
                found, firsts = run(), layout.offsets[:-1]
                if lean:
                    with first_tokens_only(True):
                        found, expected = torch.cat([found, run()[firsts]]), torch.cat([expected, expected[firsts]])
        # The worst token, not the mean: a wrong window touches only a few.
        error = float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
    except Exception as failure:  # any model may be given, and each fails in its own way
        return f"a packed batch fails ({brief(failure)})"
    return None if error <= tolerance(encoder) else f"packed outputs differ from plain ones by {error:.1e}"


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module then gets back the mode it had."""
    modes = [(module, module.training) for module in model.modules()]
    if any(training for _, training in modes):  # setting them all takes a quarter as long as predicting one text
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training


@contextmanager
def probing(model: PreTrainedModel) -> Iterator[None]:
    with evaluating(model), torch.autocast(model.device.type, enabled=False):
        yield


def _states(encoder: PreTrainedModel, **inputs: object) -> Tensor:
    if getattr(encoder.config, "use_cache", False):
        inputs["use_cache"] = False
    return encoder(**inputs)[0]


def tolerance(encoder: PreTrainedModel) -> float:
    # This switch reflects every way of asking for TF32. `get_float32_matmul_precision` raises after the newer ones.
    products = (torch.backends.cuda if encoder.device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    return 1e-4 if encoder.dtype == torch.float32 and products in ("none", "ieee") else 2e-2


def is_close(encoder: PreTrainedModel, found: Tensor, expected: Tensor) -> bool:
    """In the worst row."""
    return bool(((found - expected).norm(dim=-1) <= tolerance(encoder) * expected.norm(dim=-1).clamp(min=0.1)).all())


def probe_sequences(encoder: PreTrainedModel, max_length: int, special_ids: set[int]) -> list[Tensor]:
    """Random sequences; one is longer than any local attention window that real inputs can exceed."""
    config = encoder.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    longest = max([24, *(window + 24 for window in windows if isinstance(window, int) and window < max_length)])
    vocabulary = min(table_size(encoder) or _PROBED_IDS, _PROBED_IDS)
    ids = torch.tensor([i for i in range(vocabulary) if i not in special_ids])
    generator = torch.Generator().manual_seed(0)
    lengths = [min(length, max_length) for length in (5, longest, 2, 9)]
    return [ids[torch.randint(len(ids), (length,), generator=generator)] for length in lengths]
