"""Plain texts, prompts with their completions, and chats."""

from contextlib import suppress

from finetune.errors import FinetuneError
from finetune.reading.earlier import is_earlier
from finetune.reading.inputs import Input
from finetune.reading.reader import Sample, Stream
from finetune.schema import Json, Row
from finetune.tasks.shared.language.columns import PAIRS_SIGN, chat_sign
from finetune.tasks.shared.language.reader import LanguageReader, is_plain_text, reason_to_write, row_of_prompt


class CausalLMReader(LanguageReader):
    needs_target = None

    def recognise(self, sample: Sample) -> str | None:
        if is_plain_text(sample):
            return (model := sample.suits("decoder")) and f"the file is plain text and {model}"
        if (sign := chat_sign(sample.table, sample.settings)) == PAIRS_SIGN:
            return None
        if sign:
            with suppress(FinetuneError):  # a model that is not there is reported later
                return None if sample.suits("encoder-decoder") else sign
            return sign
        return reason_to_write(sample, "decoder")

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        rows, decided = super().stream(data, known, labelled)
        form = (decided if labelled or not known else known)["form"]
        is_asked_in_chats = known.get("form") == "chat" and not is_earlier()

        def renamed(row: Row) -> Row:
            if is_asked_in_chats and isinstance(row.get("target"), str):  # as `predict` asks it
                row.update(row_of_prompt(row.pop("source"), "chat"))
                row["messages"].append({"role": "assistant", "content": row.pop("target")})
            if "source" in row:
                row.update(row_of_prompt(row.pop("source"), form))
            if "target" in row:
                row["completion"] = row.pop("target")
            return row

        return map(renamed, rows), decided

    def split_key(self, row: Row) -> Row:
        """The answers to one prompt, or to one opening of a chat, stay together."""
        messages = row.get("messages")
        if isinstance(messages, list):
            roles = [each.get("role") if isinstance(each, dict) else None for each in messages]
            messages = messages[: roles.index("user") + 2] if "user" in roles else messages
        return {"text": row.get("prompt") or row.get("text") or str(messages), "group": row.get("group")}
