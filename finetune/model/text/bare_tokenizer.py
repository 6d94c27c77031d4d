"""A `tokenizer.json` without transformers, which takes seconds to import. It does as much as the codecs ask."""

from pathlib import Path
from typing import Any

import tokenizers

from finetune.schema import Json, Tokenizer

_KEPT = (
    *("truncation_side", "split_special_tokens", "model_input_names", "all_special_ids"),
    *("unk_token_id", "bos_token_id", "eos_token_id", "cls_token_id"),
)


def settings_of(tokenizer: Tokenizer) -> Json:
    """What transformers knows beside that file."""
    return {name: getattr(tokenizer, name) for name in _KEPT}


class _Encoded(dict[str, Any]):
    is_fast = True

    def __init__(self, fields: Json, encodings: list[tokenizers.Encoding]) -> None:
        super().__init__(fields)
        self._encodings = encodings

    def sequence_ids(self, number: int) -> list[int | None]:
        return self._encodings[number].sequence_ids


class BareTokenizer:
    is_fast = True
    truncation_side: str
    model_input_names: list[str]

    def __init__(self, file: Path, settings: Json) -> None:
        vars(self).update({name: settings[name] for name in _KEPT})
        self._inner = tokenizers.Tokenizer.from_file(str(file))
        self._inner.no_padding()
        self._inner.encode_special_tokens = settings["split_special_tokens"]

    def __call__(
        self,
        texts: Any,
        pairs: Any = None,
        *,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int = 0,
        return_special_tokens_mask: bool = False,
        return_offsets_mapping: bool = False,
        **_: object,
    ) -> _Encoded:
        if truncation:
            self._inner.enable_truncation(max_length, direction=self.truncation_side)
        else:
            self._inner.no_truncation()
        if is_single := isinstance(texts, str):
            texts, pairs = [texts], None if pairs is None else [pairs]
        given = zip(texts, pairs or [None] * len(texts), strict=True)
        # Its own threads would fight those of ONNX Runtime, which keep spinning after a call.
        found = [self._inner.encode(text, pair, add_special_tokens=add_special_tokens) for text, pair in given]
        wanted = {
            "input_ids": "ids",
            "token_type_ids": "token_type_ids" in self.model_input_names and "type_ids",
            "special_tokens_mask": return_special_tokens_mask and "special_tokens_mask",
            "offset_mapping": return_offsets_mapping and "offsets",
        }
        fields = {name: [getattr(each, key) for each in found] for name, key in wanted.items() if isinstance(key, str)}
        return _Encoded({name: values[0] for name, values in fields.items()} if is_single else fields, found)

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return self._inner.num_special_tokens_to_add(pair)

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | None]:
        return list(map(self._inner.id_to_token, ids))
