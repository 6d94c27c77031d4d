"""A decoder with its own output layer."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.reading.storage import Rows
from finetune.schema import Json, Row, Rules, Tokenizer
from finetune.settings.options import RunSettings
from finetune.tasks.causal_lm.codec import TEMPLATE_UNUSED, CausalLMCodec
from finetune.tasks.codec import Arrays
from finetune.tasks.shared.language.codec import is_tokenized
from finetune.tasks.shared.language.model import GeneratorExport, LanguageTask
from finetune.texts import spread

_BLOCK_LENGTH = 512  # plain text is split at this length and loses nothing
_ANSWERED_LENGTH = 1024  # prompts and answers are cut
_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_OPENING = 3, 32, 60
_CONTINUING = """\
from transformers import pipeline

generate = pipeline("text-generation", model=model, tokenizer=tokenizer, clean_up_tokenization_spaces=False)


def predict(prompt):
    return generate({prompt}, return_full_text=False)[0]["generated_text"]{trimming}"""


class CausalLMExport(GeneratorExport):
    codec: CausalLMCodec

    def tokenizer_settings(self) -> Json:
        # The limit stays the model's own, since a prompt may be longer than the training examples.
        return {"padding_side": "left"}

    def usage(self) -> str:
        prompt = '[{"role": "user", "content": prompt}]' if self.codec.form == "chat" else "prompt"
        trimming = {"chat": ".strip()", "pairs": '.removeprefix(" ")'}.get(self.codec.form, "")
        return _CONTINUING.format(prompt=prompt, trimming=trimming)

    def notes(self) -> list[str]:
        notes = [*super().notes(), "The toolkit shortens a prompt that is too long for the model. The export does not."]
        if self.their_prompt(self.upstream.tokenizer, "a") != self.codec.encode_inputs(["a"])[0]["input_ids"]:
            how = "The chat template's generation prompt" if self.codec.form == "chat" else "The tokenizer's encoding"
            notes.append(f"{how} is not quite what training put before an answer, so the texts can differ from ours.")
        return notes

    def their_prompt(self, tokenizer: Tokenizer, text: str) -> list[int]:
        if self.codec.form != "chat":
            return super().their_prompt(tokenizer, text)
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    def ends(self) -> list[int]:
        """A model from parts does not say whether it was trained on chats."""
        may_chat = self.codec.form == "chat" or ("columns" not in self.model.metadata and self.tokenizer.chat_template)
        return list(dict.fromkeys([self.codec.end_of_turn, *self.codec.ends])) if may_chat else self.codec.ends


class CausalLMTask(LanguageTask):
    name = "causal-lm"
    codec_class, export_class = CausalLMCodec, CausalLMExport
    options: ClassVar[tuple[str, ...]] = ("max_new_tokens", "chat_template", "router_loss")
    codec: CausalLMCodec

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        model = cls.load_model(settings, _BLOCK_LENGTH if "text" in rows[0] else _ANSWERED_LENGTH)
        model.metadata["max_new_tokens"] = settings.max_new_tokens
        cls(model).codec.new_tokens({})  # refuses a number that the model cannot take
        has_template = bool(model.upstream.tokenizer.chat_template)
        if settings.chat_template:
            if "text" in rows[0] or not has_template:
                cause = "this data is plain text" if has_template else f"{settings.model} has no chat template"
                raise FinetuneError(
                    f"--chat-template is for prompts and completions on a chat model, but {cause}. Leave it out."
                )
            model.metadata["chat_template"] = True
        elif has_template and isinstance(rows[0].get("prompt"), str):
            logger.warning("%sgive --chat-template (chat_template=True).", TEMPLATE_UNUSED)
        return model

    def own_rules(self) -> Rules:
        # Every token is a target, so a small batch holds many, and a few passes are enough to overfit.
        return Rules(head_lr=None, batch_size=8, wanted_steps=1000, fewest_epochs=2, most_epochs=4)

    def write(self, examples: Sequence[Row], **options: int) -> Arrays:
        return self.generate(examples, self.codec.ends_of(examples), options)

    def sampler(self, dev_data: Any) -> Callable[[], list[dict[str, str]]] | None:
        if not (isinstance(dev_data, list | tuple) or hasattr(dev_data, "select")):  # a stream is not read twice
            return None
        codec, rows = self.codec, spread(dev_data, _SAMPLES)
        if not rows or any(map(is_tokenized, rows)):
            return None
        length = min(_SAMPLE_TOKENS, codec.new_tokens({}))
        try:
            examples = codec.encode_inputs([_with_opening_only(row) for row in rows], max_new_tokens=length)
        except FinetuneError:  # rows for a user's collator; a fault in ours is reported when they are scored
            return None

        def sample() -> list[dict[str, str]]:
            records = zip(examples, codec.decode(self.write(examples, max_new_tokens=length), examples), strict=True)
            return [{"prompt": codec.decoded(example["input_ids"])} | record for example, record in records]

        return sample


def _with_opening_only(row: Row) -> Row:
    """A plain text is cut short, so that there is something to go on with."""
    if not isinstance(text := row.get("text"), str):
        return row
    return {**row, "text": text[: min(len(text) // 2, _SAMPLE_OPENING)].rsplit(" ", 1)[0]}
