"""What exporting needs to know of a kind of model."""

import copy
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.data.inference import Output
from finetune.errors import FinetuneError
from finetune.model.pretrained import auto_class_of_body
from finetune.model.sequential import Model
from finetune.model.stock.heads import Layers, distinct_pad_token, layers_of, stock_class, stock_weights
from finetune.model.stock.networks import Coded, Network, Stock, repeat_rope_settings
from finetune.model.upstream import paths_of
from finetune.schema import Example, Json, Tokenizer
from finetune.tasks.codec import CalibratedCodec, Codec
from heads.base import FOR_ANSWERS, FOR_SEQUENCES, FOR_TOKENS

Outputs = dict[str, object]
"""By name: tensors, which must be close, and other values, which must be equal."""

Loaded = Mapping[str, Any]
"""The variables that a kind's loading lines leave."""

_SENTENCE = "Zoë's café, in São Paulo, opened in 2019 and isn't CHEAP."
_LONGEST_PROBE = 512
_PIPELINE_TAGS = {
    FOR_SEQUENCES: "text-classification",
    FOR_TOKENS: "token-classification",
    FOR_ANSWERS: "question-answering",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForSeq2SeqLM": None,
    "AutoModelForImageTextToText": "text-generation",
    "AutoModel": "feature-extraction",
    "AutoModelForTextEncoding": "feature-extraction",
}
_USAGE = """\
def predict(text):
    return model(**tokenizer(text, truncation=True, return_tensors="pt"))"""
_FILLING = """\
from transformers import pipeline

fill = pipeline("fill-mask", model=model, tokenizer=tokenizer)


def predict(text):
    \"\"\"The likeliest word for the one tokenizer.mask_token in the text.\"\"\"
    guesses = fill(text, top_k=len(tokenizer.all_special_ids) + 1)
    return next(each["token_str"].strip() for each in guesses if each["token"] not in tokenizer.all_special_ids)"""


class Export(ABC):
    """Unless it `may_be_stock`, a head gets the modelling file even where a stock class seems to match it."""

    pipeline_tag: str | None = None
    library = "transformers"
    checks_usage = False  # whether `theirs` calls what `usage` defines
    slack = 0.0
    """A difference that the export cannot avoid, beyond the usual rounding."""

    def __init__(self, model: Model, codec: Codec, may_be_stock: bool) -> None:
        self.model, self.codec, self.may_be_stock = model, codec, may_be_stock
        self.upstream, self.head = model.upstream, model.head
        self.temperature = codec.temperature if isinstance(codec, CalibratedCodec) else 1.0  # goes into the weights

    def layers(self) -> Layers:
        layers = layers_of(self.model)
        weight, bias = layers.output["weight"] / self.temperature, self.calibrated(layers.output["bias"])
        return layers._replace(output={"weight": weight, "bias": bias})

    def calibrated(self, logits: Tensor) -> Tensor:
        pivot = self.model.metadata["calibration"].get("pivot", 0) if self.temperature != 1 else 0
        return logits / self.temperature + pivot * (1 - 1 / self.temperature)

    @cached_property
    def network(self) -> Network:
        auto_class, settings = self.head.counterpart.auto_class, self.settings()
        if self.may_be_stock and (weights := stock_weights(self.model, self.layers())) is not None:
            if self.upstream.is_causal:  # its classifier finds the last token by the padding
                settings["pad_token_id"] = self.tokenizer.pad_token_id
            return Stock(self.upstream, auto_class, settings, weights)
        (shape, weights), layers = self.coded_head(), self.layers()
        weights |= prefixed("output", layers.output) | prefixed("dense", layers.dense)
        return Coded(self.upstream, auto_class, settings | shape | self.body_settings(), weights)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A copy that pads, and cuts where training did."""
        tokenizer = copy.deepcopy(self.upstream.tokenizer)
        if self.upstream.is_causal or tokenizer.pad_token is None:
            tokenizer.pad_token = distinct_pad_token(tokenizer) or tokenizer.pad_token or tokenizer.eos_token
        for name, value in self.tokenizer_settings().items():
            setattr(tokenizer, name, value)
            tokenizer.init_kwargs[name] = value
        return tokenizer

    def tokenizer_settings(self) -> Json:
        return {
            "model_max_length": self.upstream.max_length,
            "padding_side": paths_of(self.upstream).padding_side or "right",
        }

    def settings(self) -> Json:
        """For the config, whichever class loads it."""
        return {}

    def body_settings(self) -> Json:
        """How the modelling file must call the transformer, if not plainly."""
        upstream = self.upstream
        settings: Json = {}
        if tokens := upstream.global_tokens(self.head):
            settings["global_attention"] = {"separator": upstream.separator_id if tokens == "question" else None}
        if paths_of(upstream).padding_side is None:
            settings["rows_alone"] = {"shortest": paths_of(upstream).shortest_row}
        return settings

    def input_notes(self) -> list[str]:
        """What must be done to a text before its tokens go into the ONNX graph."""
        return []

    def body_notes(self) -> list[str]:
        if paths_of(self.upstream).padding_side is None and isinstance(self.network, Stock):
            return ["Padding changes this model's outputs, and training used none. Give it one text at a time."]
        return []

    def coded_head(self) -> tuple[Json, dict[str, Tensor]]:
        """The settings and weights that the modelling file needs, beyond the `layers`."""
        return {}, {}

    def labels(self) -> list[str]:
        return []

    def write(self, folder: Path, as_adapter: bool) -> None:
        (self.network.write_adapter if as_adapter else self.network.write)(folder)
        if self.tokenizer.is_fast:  # the last call's truncation would be saved
            self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.save_pretrained(folder)
        repeat_rope_settings(folder)

    def loading(self, as_adapter: bool) -> str:
        return self.network.loading(as_adapter)

    def checked_loading(self, as_adapter: bool) -> str:
        """The lines by which the comparison loads the folder."""
        return f"{self.loading(as_adapter)}\n{self.usage()}" if self.checks_usage else self.loading(as_adapter)

    @abstractmethod
    def usage(self) -> str:
        """Lines that follow the loading ones, and define `predict`."""

    @abstractmethod
    def notes(self) -> list[str]:
        """In Markdown: what a user must know, and what the export does not reproduce."""

    @abstractmethod
    def ours(self) -> Outputs: ...

    @abstractmethod
    def theirs(self, loaded: Loaded) -> Outputs:
        """As `ours`, from the loaded folder alone."""

    def probes(self) -> list[Any]:
        """Inputs to predict, for the check of an ONNX export."""
        return self.texts()

    def graph_inputs(self) -> list[str]:
        has_types = "token_type_ids" in self.upstream.input_names and "token_type_ids" in self.upstream.tokenizer("a")
        return ["input_ids", "attention_mask", *["token_type_ids"] * has_types]

    def sequences_in_an_example(self) -> int:
        """That the graph joins."""
        return 1

    def output_axes(self) -> tuple[str, ...]:
        """The names of those that vary."""
        return ("batch",)

    def traced(self, network: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The ONNX graph's outputs, by the modelling file's class. It must hold for any batch size and length."""
        raise NotImplementedError

    def output_for(self, examples: Sequence[Example]) -> Output:
        return self.model(self.upstream.collate(examples))[1]

    def texts(self, with_long: bool = True) -> list[str]:
        """Of unlike lengths, in the model's own words. The long one has to be cut, unless that would be slow."""
        tokenizer, draw, limit = self.upstream.tokenizer, random.Random(0), self.upstream.max_length
        ids = draw.sample(range(len(tokenizer)), min(len(tokenizer), 300))
        decoded = (tokenizer.decode([each], skip_special_tokens=True).strip() for each in ids)
        words = [word for word in decoded if word.isalpha()] or _SENTENCE.split()
        least = paths_of(self.upstream).shortest_row
        counts = [least + 1, least + 6, *[min(limit, _LONGEST_PROBE) + 3] * with_long]
        return [_SENTENCE, *(" ".join(draw.choices(words, k=count)) for count in counts)]


def tokens_in(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    return inputs["input_ids"], inputs["attention_mask"], inputs.get("token_type_ids")


def label_settings(names: Sequence[str]) -> Json:
    return {"id2label": dict(enumerate(names)), "label2id": {name: row for row, name in enumerate(names)}}


def prefixed(prefix: str, weights: Mapping[str, Tensor] | None) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": value for name, value in (weights or {}).items()}


class WholeExport(Export):
    """A transformers model that was trained as it is, with its own head or none."""

    def __init__(self, model: Model, codec: Codec, may_be_stock: bool) -> None:
        super().__init__(model, codec, may_be_stock)
        self.pipeline_tag = _PIPELINE_TAGS[self.network.auto_class]

    @cached_property
    def network(self) -> Network:
        transformer = self.upstream.transformer
        for auto_class in (auto_class_of_body(transformer.config), *_PIPELINE_TAGS):
            if stock_class(transformer.config, auto_class) is type(transformer):
                return Stock(self.upstream, auto_class)
        raise FinetuneError(
            f"A {type(transformer).__name__} is not what one of transformers' Auto classes for text loads, so it "
            "cannot be exported. Share its class with the folder 0_Upstream, which its from_pretrained opens."
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer, pad_id = super().tokenizer, getattr(self.upstream.transformer.config, "pad_token_id", None)
        if self.network.auto_class == FOR_SEQUENCES and pad_id is not None:  # by which a decoder finds its last token
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
        return tokenizer

    def labels(self) -> list[str]:
        has_labels = self.network.auto_class in (FOR_SEQUENCES, FOR_TOKENS)
        return list(map(str, self.upstream.transformer.config.id2label.values())) if has_labels else []

    def usage(self) -> str:
        return _FILLING if self.pipeline_tag == "fill-mask" else _USAGE

    def notes(self) -> list[str]:
        return []

    def ours(self) -> Outputs:
        found = [self.output_for(self.upstream.encode([{"text": text}])) for text in self.texts(with_long=False)]
        return {"outputs": _joined(found)}

    def theirs(self, loaded: Loaded) -> Outputs:
        model, found = loaded["model"], []
        if not self.upstream.has_own_head and model.config.is_encoder_decoder and hasattr(model, "decoder"):
            model = model.get_encoder()
        for text in self.texts(with_long=False):
            output = model(**loaded["tokenizer"](text, truncation=True, return_tensors="pt"))
            found.append((output.start_logits, output.end_logits) if "start_logits" in output else output[0])
        return {"outputs": _joined(found)}


def _joined(outputs: list[Output]) -> Tensor:
    return torch.cat([part.flatten() for each in outputs for part in (each if isinstance(each, tuple) else [each])])
