"""Generating for a batch what each of its prompts would give alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from finetune.model.pretrained import quiet_transformers


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The ids that end a text; the first is the one to learn."""
    configured = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(candidates) if token is not None]


def generate(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, ends: Sequence[int], beams: int = 1
) -> list[list[int]]:
    """The new tokens for each prompt, without sampling, up to the first of `ends`. The caller sets the mode."""
    has_encoder = model.config.is_encoder_decoder
    filler = getattr(model.config, "pad_token_id", None)
    filler = ends[0] if filler is None else filler
    width = max(map(len, prompts))
    ids = torch.full((len(prompts), width), filler)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        # A decoder goes on from its last position, so its padding is on the left.
        place = slice(len(prompt)) if has_encoder else slice(width - len(prompt), width)
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    with quiet_transformers(hide_progress=False):
        output = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=max_new_tokens,
            num_beams=beams,
            eos_token_id=list(ends),
            pad_token_id=filler,
            use_cache=_can_cache(model.config),
            # A model's stored settings suit what it did before, and its penalties would count the padding.
            do_sample=False,
            min_length=0,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            num_return_sequences=1,
            return_dict_in_generate=False,
        )
    rows = output[:, 1 if has_encoder else width :].tolist()
    return [row[: next((place for place, token in enumerate(row) if token in ends), len(row))] for row in rows]


def _can_cache(config: Any) -> bool:
    """transformers sizes a T5's cache by its encoder, and fails where the decoder is deeper."""
    return (getattr(config, "num_decoder_layers", None) or 0) <= getattr(config, "num_layers", float("inf"))
