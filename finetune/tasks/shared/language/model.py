"""What the tasks share whose head is the upstream's own, and predicts tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

import torch
import transformers

from finetune.data.batching import Batcher, MicroBatch
from finetune.model import generation, own_head
from finetune.model.generation import end_tokens
from finetune.model.loading import load_language_model
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, pretrained_location
from finetune.schema import HeadConfig, Json, Record, Row, Rules, Tokenizer
from finetune.settings.generation import SamplingSettings
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays
from finetune.tasks.export import Loaded, Outputs, WholeExport
from finetune.tasks.model import FileTask, TaskModel
from finetune.tasks.shared.language.codec import LanguageCodec, is_own
from heads import EmptyHeads

_CHECKED_TOKENS = 6
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_FOR_BEAMS = ("early_stopping", "length_penalty")


class LanguageTask(FileTask):
    head_class = EmptyHeads
    kind: ClassVar[str] = ""  # of its head, if that is another task's
    codec: LanguageCodec
    trains_on_hold_out = False  # a few rows have many tokens, and these models overfit within an epoch or two

    @classmethod
    def fits(cls, model: Model) -> bool:
        upstream = model.upstream
        return (
            len(model) == 2
            and super().fits(model)
            and isinstance(upstream, Upstream)
            and upstream.collates_natively
            and upstream.tokenizer is not None
            and own_head.language_task(upstream.transformer) == (cls.kind or cls.name)
        )

    @classmethod
    def load_model(cls, settings: RunSettings, longest: int) -> Model:
        """Memory grows with the length, so without --max-length a sequence is at most `longest`."""
        location = pretrained_location(str(settings.model))
        transformer = load_language_model(location, cls.kind or cls.name)
        upstream = Upstream(transformer, location, max_length=settings.max_length)
        if settings.max_length is None:
            upstream.max_length = min(upstream.max_length, longest)
        return Model(upstream)

    def rules(self) -> Rules:
        """A model from parts may be a ported script's, and keeps the general rules."""
        return self.own_rules() if self.model.metadata.get("task") == self.name else super().rules()

    @abstractmethod
    def own_rules(self) -> Rules: ...

    def head_config(self) -> HeadConfig:
        transformer = self.model.upstream.transformer
        limit = getattr(transformer.config.get_text_config(), "max_position_embeddings", None)
        ends = end_tokens(transformer, self.model.upstream.tokenizer) if transformer.can_generate() else []
        return {
            "ends": ends,
            "positions": limit if limit and limit > 0 else None,
            "vocabulary": transformer.config.get_text_config().vocab_size,
        }

    def predict(self, batch: MicroBatch, batcher: Batcher, **options: int) -> list[Record]:
        if not (examples := own_examples(batch)):
            return TaskModel(self.model).predict(batch, batcher)
        records = self.codec.decode(self.write(examples, **options), examples, **options)
        sampling = SamplingSettings.among(options)
        return [{"text": sampling.cut(each["text"])} for each in records] if sampling.stop else records

    def generate(self, examples: Sequence[Row], ends: Sequence[int], options: Json, beams: int = 1) -> Arrays:
        """For a `write` that generates texts."""
        sampling, codec = SamplingSettings.among(options), self.codec

        def has_stop(example: Row, ids: list[int]) -> bool:
            text = codec.decode([ids], [example])[0]["text"]
            return sampling.cut(text) != text

        stops = [partial(has_stop, example) for example in examples if sampling.stop]
        transformer, prompts = self.model.upstream.transformer, [example["input_ids"] for example in examples]
        return generation.generate(transformer, prompts, codec.new_tokens(options), ends, beams, sampling, stops)

    @abstractmethod
    def write(self, examples: Sequence[Row], **options: int) -> Arrays:
        """What the model makes of each example, as the codec's `decode` takes it."""


def own_examples(batch: MicroBatch) -> list[Row]:
    """Those of a batch that was made from text. One from tokenized rows or a user's collator has none."""
    examples = batch.examples or []
    return examples if all(map(is_own, examples)) else []


class GeneratorExport(WholeExport):
    """With a generation config that decodes as we do."""

    codec: LanguageCodec

    def write(self, folder: Path, as_adapter: bool) -> None:
        self.upstream.transformer.generation_config = self._generation_config()
        if own_head.has_router_loss(self.upstream.transformer):  # with which transformers cannot generate
            self.upstream.transformer.config.get_text_config().output_router_logits = False
        super().write(folder, as_adapter)

    def notes(self) -> list[str]:
        search = "greedily" if self._beams == 1 else f"with {self._beams} beams"
        return [f"`generation_config.json` decodes as the toolkit does: {search}, up to {self._new_tokens} tokens."]

    def ours(self) -> Outputs:
        model, tokens = self.upstream.transformer, min(_CHECKED_TOKENS, self._new_tokens)
        written = [generation.generate(model, [ids], tokens, self.ends(), self._beams)[0] for ids in self._prompts]
        return self._outputs(model, self.upstream.tokenizer) | {"generated tokens": written}

    def theirs(self, loaded: Loaded) -> Outputs:
        model, tokens, written = loaded["model"], min(_CHECKED_TOKENS, self._new_tokens), []
        for ids in self._prompts:
            inputs = torch.tensor([ids])
            output = model.generate(input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=tokens)
            new = output[0, len(ids) if self._is_causal else 1 :].tolist()
            written.append(new[:-1] if new[-1] in model.generation_config.eos_token_id else new)
        return self._outputs(model, loaded["tokenizer"]) | {"generated tokens": written}

    def _outputs(self, model: transformers.PreTrainedModel, tokenizer: Tokenizer) -> Outputs:
        inputs = torch.tensor(self._prompts[:1])
        logits = model(input_ids=inputs, use_cache=False, **{} if self._is_causal else {"labels": inputs}).logits
        return {"logits": logits, "token ids": [self.their_prompt(tokenizer, text) for text in self.texts(False)]}

    def their_prompt(self, tokenizer: Tokenizer, text: str) -> list[int]:
        return tokenizer(text, verbose=False)["input_ids"]

    def ends(self) -> list[int]:
        return self.codec.ends

    def _generation_config(self) -> transformers.GenerationConfig:
        """What `generation.generate` passes, on top of the model's own settings."""
        model = self.upstream.transformer
        dropped = ("max_length", "_from_model_config", *_FOR_SAMPLING, *(_FOR_BEAMS if self._beams == 1 else ()))
        kept = {name: value for name, value in model.generation_config.to_diff_dict().items() if name not in dropped}
        ours = {
            "max_new_tokens": self._new_tokens,
            "num_beams": self._beams,
            "eos_token_id": self.ends(),
            "pad_token_id": self.tokenizer.pad_token_id,
            "use_cache": generation.can_cache(model.config),
            "do_sample": False,
            "min_length": 0,
            "repetition_penalty": 1.0,
            "no_repeat_ngram_size": 0,
            "num_return_sequences": 1,
        }
        return transformers.GenerationConfig(**kept | ours)

    @property
    def _is_causal(self) -> bool:
        return not self.upstream.transformer.config.is_encoder_decoder

    @property
    def _beams(self) -> int:
        return self.model.metadata.get("beams", 1)

    @property
    def _new_tokens(self) -> int:
        return self.codec.new_tokens({})

    @cached_property
    def _prompts(self) -> list[list[int]]:
        return [example["input_ids"] for example in self.codec.encode_inputs(self.texts(with_long=False)[:2])]
