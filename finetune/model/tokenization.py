"""Rows of text to token ids."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from finetune.errors import FinetuneError
from finetune.model.collation import Example, has_several_inputs, sequences_of

_CHUNK = 1024

# A fast tokenizer changes its own truncation setting on each call, so two threads cannot share it.
_tokenizer_lock = threading.Lock()


def tokenizer_lock() -> threading.Lock:
    """Hold this around every call to a tokenizer."""
    return _tokenizer_lock


def tokenize_rows(tokenizer: Any, rows: Sequence[Example], max_length: int) -> list[dict[str, Any]]:
    """Add token ids to rows with `text` (and `text_pair`) or `texts`. Rows that have ids are kept as they are."""
    examples = [dict(row) for row in rows]
    singles, pairs = [], []
    for example in examples:
        if "input_ids" in example or has_several_inputs(example):
            continue
        if "texts" in example:
            example["inputs"] = [{"text": text} for text in example["texts"]]
            singles += example["inputs"]
        elif example.get("text_pair") is None:
            singles.append(example)
        else:
            pairs.append(example)
    for pending, keys in ((singles, ["text"]), (pairs, ["text", "text_pair"])):
        for start in range(0, len(pending), _CHUNK):
            _add_ids(tokenizer, pending[start : start + _CHUNK], keys, max_length)
    for example in examples:
        if any(sequence.get("truncated") for sequence in sequences_of(example)):
            example["truncated"] = True
    return examples


def _add_ids(tokenizer: Any, sequences: list[dict[str, Any]], keys: list[str], max_length: int) -> None:
    for sequence in sequences:
        if not all(isinstance(sequence.get(key), str) for key in keys):
            raise FinetuneError(
                "A row needs a string under 'text' (and 'text_pair'), strings under 'texts', or 'input_ids'; "
                f"got {str(sequence)[:200]}. Rename its fields, or pass collate_fn=."
            )
    if tokenizer is None:
        raise FinetuneError("The rows hold text, but the model came without a tokenizer. Pass tokenizer=.")

    def encode(chosen: list[dict[str, Any]], **options: Any) -> None:
        texts = ([sequence[key] for sequence in chosen] for key in keys)
        with _tokenizer_lock:
            encoded = tokenizer(*texts, return_attention_mask=False, verbose=False, **options)
        for name, values in encoded.items():
            for sequence, value in zip(chosen, values, strict=True):
                sequence[name] = value

    encode(sequences)
    if too_long := [sequence for sequence in sequences if len(sequence["input_ids"]) > max_length]:
        encode(too_long, truncation=True, max_length=max_length)
        for sequence in too_long:
            sequence["truncated"] = True
    for sequence in sequences:
        if not sequence["input_ids"]:  # an empty text, where the tokenizer adds no special tokens
            sequence["input_ids"] = [tokenizer.eos_token_id or 0]
            if "token_type_ids" in sequence:
                sequence["token_type_ids"] = [0]
