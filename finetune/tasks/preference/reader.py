"""Prompts, each with a chosen and a rejected answer."""

from contextlib import suppress

from finetune.errors import FinetuneError
from finetune.reading.inputs import Input
from finetune.reading.reader import Sample, Stream
from finetune.schema import Json, Row
from finetune.tasks.causal_lm.reader import CausalLMReader
from finetune.tasks.shared.language.columns import PAIRS_SIGN, chat_sign
from finetune.tasks.shared.language.reader import LanguageReader


class PreferenceReader(LanguageReader):
    """Rows of `prompt`, `chosen` and `rejected`: three texts, or three lists of messages."""

    needs_target = None
    needs_rejected = True
    unit, kept_apart = "pairs", "prompts"

    def recognise(self, sample: Sample) -> str | None:
        if chat_sign(sample.table, sample.settings) != PAIRS_SIGN:
            return None
        with suppress(FinetuneError):  # a model that is not there is reported later
            return None if sample.suits("encoder-decoder") else PAIRS_SIGN
        return PAIRS_SIGN

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        if not labelled:
            return CausalLMReader().stream(data, known, labelled)
        rows, decided = super().stream(data, known, labelled)
        if "rejected" not in decided:
            raise FinetuneError(
                f"{data.name} is not read as preference pairs. Put the better answer of each row in a column 'chosen' "
                "and the other in 'rejected'. With --text-column for the prompt, also give --label-column chosen."
            )
        return map(_as_chat, rows) if known.get("form") == "chat" else rows, decided

    def split_key(self, row: Row) -> Row:
        """The pairs of one prompt stay together."""
        return {"text": str(row["prompt"]), "group": row.get("group")}


def _as_chat(row: Row) -> Row:
    """As `predict` asks a model of chats."""
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items() if type(row[key]) is str}
