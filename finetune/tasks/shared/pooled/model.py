"""What classification, multilabel and regression share: texts or pairs, and a head that pools each."""

import dataclasses
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor
from transformers.tokenization_utils_base import VERY_LARGE_INTEGER

from finetune.data.batching import MicroBatch
from finetune.data.inference import Output, infer, plan_batches
from finetune.errors import FinetuneError
from finetune.model.fast.execution import evaluating
from finetune.model.sequential import Model
from finetune.model.stock.heads import pretrained_pooler, required_wiring
from finetune.model.text.markers import frame_of
from finetune.model.upstream import Upstream, fast_layers
from finetune.schema import Example, Json, Pairs, Row, Rules, Tokenizer
from finetune.scoring import calibration
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays, Codec, without
from finetune.tasks.export import Export, Loaded, Outputs, label_settings, prefixed, tokens_in
from finetune.tasks.model import FileTask, by_example
from finetune.tasks.shared.pooled.codec import PooledCodec
from finetune.tasks.shared.pooled.fitting import inputs_of
from finetune.tasks.shared.pooled.linear import Fitter, Layer

_OF_THE_OUTPUT = ("forward", "logits")
_FOR_A_CENTRE, _FOR_ALL_CENTRES = 10, 100  # examples; the second where there are few classes
_USAGE = """\
from transformers import pipeline

classify = pipeline("text-classification", model=model, tokenizer=tokenizer, truncation=True{options})


def predict({arguments}):
    scores = classify([{row}], top_k=None)[0]
    return {result}"""


class PooledTask(FileTask):
    options: ClassVar[tuple[str, ...]] = ("pooling", "body", "windows", "window_overlap")

    codec: PooledCodec
    usual_rules: ClassVar[Rules] = Rules()
    _vectors: list[Tensor] | None = None  # that the output layer was given, while novelty is noted

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        # A user's module may combine the inputs otherwise.
        self.codec.checks_inputs = len(model) == 2 and type(model.head) is self.head_class
        if len(model) == 2 and type(model.upstream) is Upstream and model.upstream.has_own_head:
            raise FinetuneError(
                f"A {type(model.upstream.transformer).__name__} has a head already. "
                "To put another on its body, give its .base_model to the Upstream."
            )

    @classmethod
    def assemble(cls, settings: RunSettings, prefers_pooler: bool = False, **head_options: object) -> Model:
        """The upstream under a fresh head. `prefers_pooler` makes BERT's own head the default on BERT."""
        if settings.window_overlap is not None and not settings.windows:
            raise FinetuneError("--window-overlap has no effect without --windows. Give both, or neither.")
        upstream = Upstream(settings.model, max_length=settings.max_length)
        pooler = pretrained_pooler(upstream)
        body: str = settings.body or ("pooler" if pooler and prefers_pooler and not settings.pooling else "linear")
        pooling: str = settings.pooling or ("last" if upstream.is_causal else "first" if body == "pooler" else "mean")
        if settings.stock_head:
            wiring = required_wiring(settings, upstream)
            pooling, body = wiring.pooling, wiring.body
            head_options |= {"activation": wiring.activation or "tanh", "bias": wiring.has_bias}
        head = cls.head_class(upstream.hidden_size, pooling=pooling, body=body, **head_options)
        if pooler is not None and head.pooler is not None:
            head.pooler.load_state_dict(pooler.state_dict())
        model = Model(upstream, head)
        if settings.windows:
            model.metadata["windows"] = {"overlap": settings.window_overlap}
        return model

    def rules(self) -> Rules:
        rules = self.usual_rules
        if self.model.metadata.get("kept_head"):
            rules = dataclasses.replace(rules, head_lr=None)
        has_windows = "windows" in self.model.metadata  # an example is then several full sequences
        return dataclasses.replace(rules, batch_size=rules.batch_size // 2) if has_windows else rules

    @property
    def starts_fitted(self) -> bool:
        """Whether `build` has fitted the head."""
        return False

    @abstractmethod
    def fit(self, fitter: Fitter, vectors: Tensor, targets: Tensor) -> Layer:
        """The output layer for these inputs of it."""

    def decoded_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        targets = by_example(self.model.head.targets(batch.features), batch.size)
        return self.codec.pairs(self.outputs(output, batch), targets, batch.examples or ())

    def outputs(self, output: Output, batch: MicroBatch) -> Arrays:
        if self._vectors:
            found = calibration.novelties(_as_array(self._vectors.pop()), self.model.metadata["calibration"]["centres"])
            for example, novelty in zip(cast(list[Row], batch.examples), found.tolist(), strict=True):
                example["for_decoding"] = example.get("for_decoding", {}) | {"novelty": novelty}
        return super().outputs(output, batch)

    @contextmanager
    def noting_novelty(self) -> Iterator[None]:
        with ExitStack() as stack:
            if "centres" in self.model.metadata.get("calibration", ()):
                self._vectors = stack.enter_context(inputs_of(self.model.head.classifier))
            yield

    def centres(self, seen: Callable[[], list[Example]]) -> str | None:
        changed = (
            getattr(type(self.model.head), name) is not getattr(self.head_class, name) for name in _OF_THE_OUTPUT
        )
        if self.codec.tokenizing is None or any(changed) or len(self.model) != 2:
            return None
        examples = [each for each in seen() if each.get("for_decoding", {}).get("labelled", True)]
        classes, counts, chosen = list(map(self.codec.classes_of, examples)), Counter[int](), []
        quota = max(_FOR_A_CENTRE, _FOR_ALL_CENTRES // max(len(set().union(*classes)), 1))
        for place, own in enumerate(classes):
            if any(counts[each] < quota for each in own):
                counts.update(own)
                chosen.append(place)
        if not chosen:
            return None
        return calibration.centres_of(self._vectors_of([examples[i] for i in chosen]), [classes[i] for i in chosen])

    def novelties(self, examples: Sequence[Example], centres: str) -> np.ndarray:
        return calibration.novelties(self._vectors_of(examples), centres)

    def _vectors_of(self, examples: Sequence[Example]) -> np.ndarray:
        model, batcher = self.model, self.batcher()
        plan, device = plan_batches(examples, self.rules().batch_size), next(model.parameters()).device
        with evaluating(model), fast_layers(model), inputs_of(model.head.classifier) as inputs:
            batches = (batcher.collate([without(examples[i], "label", "labels") for i in each]) for each in plan)
            found = [infer(model, each, batcher, device, lambda *_: _as_array(inputs.pop()))[1] for each in batches]
        return np.concatenate(found)[np.concatenate(plan).argsort()]


def _as_array(vectors: Tensor) -> Any:
    return vectors.float().cpu().numpy()


class PooledExport(Export):
    """As a sequence classifier."""

    pipeline_tag = "text-classification"
    input_names, output_name = ("text", "text_pair"), "value"
    always_takes_pairs = False
    result = 'scores[0]["score"]'
    """What the card's `predict` returns of a pipeline's `scores`."""

    def __init__(self, model: Model, codec: Codec, may_be_stock: bool) -> None:
        super().__init__(model, codec, may_be_stock)
        self._shape = {"body": "linear", "inputs": 1, "compares_pair": False, "norm_eps": None} | self.head.get_config()
        self._is_apart, self._windows = self._shape["inputs"] == 2, self.model.metadata.get("windows")
        if self._shape["inputs"] > 2:
            raise FinetuneError(
                f"This head takes {self._shape['inputs']} texts, and transformers' tokenizers at most two. "
                "Use the model with finetune.load."
            )
        has_two_columns = len(self.model.metadata.get("columns", {}).get("text", ())) == 2
        self._takes_pairs = has_two_columns or self._is_apart or self.always_takes_pairs

    def settings(self) -> Json:
        """For a head with one number. Both entries keep a sigmoid off it: in a pipeline, and in a CrossEncoder."""
        raw = {"problem_type": "regression", "sentence_transformers": {"activation_fn": "torch.nn.Identity"}}
        return label_settings([self.output_name]) | raw

    def comparable(self, output: Tensor) -> Tensor:
        return output

    def labels(self) -> list[str]:
        return list(map(str, getattr(self.head, "labels", ())))

    def tokenizer_settings(self) -> Json:
        return super().tokenizer_settings() | ({"model_max_length": VERY_LARGE_INTEGER} if self._reading else {})

    def coded_head(self) -> tuple[Json, dict[str, Tensor]]:
        head, layers = self.head, self.layers()
        names = ("pooling", "body", "body_size", "inputs", "compares_pair", "norm_eps")
        shape = {name: self._shape.get(name) for name in names}
        shape |= {"activation": layers.activation, "dense_size": layers.dense and len(layers.dense["weight"])}
        weights = head.pooling.state_dict() | prefixed("norm", head.norm.state_dict())
        if getattr(head, "body", None) is not None:
            weights |= head.body.state_dict()
        return {"head": shape, "reading": self._reading}, weights

    def usage(self) -> str:
        names = self.input_names
        return _USAGE.format(
            options="".join(f", {name}={value}" for name, value in self._tokenizing.items()),
            arguments=", ".join(names) if self._takes_pairs else "text",
            row=f'{{"text": {names[0]}, "text_pair": {names[1]}}}' if self._takes_pairs else "text",
            result=self.result,
        )

    def notes(self) -> list[str]:
        limit = self.upstream.max_length
        if self._is_apart:
            return [f"Give the pair uncut: the model reads its texts apart, and cuts each to {limit} tokens."]
        if self._windows is not None:
            unit = "pair" if self._takes_pairs else "single text"
            return [f"Give each {unit} uncut: the model reads it in windows of {limit} tokens."]
        return [f"Pass `truncation=True`, to cut at {limit} tokens as in training."]

    def ours(self) -> Outputs:
        output = self.calibrated(self.output_for(self.codec.encode_inputs(self._inputs)))
        return {"logits": self.comparable(output.reshape(len(self._inputs), -1)), "labels": self.settings()["id2label"]}

    def theirs(self, loaded: Loaded) -> Outputs:
        texts = map(list, zip(*self._inputs, strict=True))
        batch = loaded["tokenizer"](*texts, padding=True, truncation=True, return_tensors="pt", **self._tokenizing)
        return {"logits": self.comparable(loaded["model"](**batch).logits), "labels": loaded["model"].config.id2label}

    def probes(self) -> list[Any]:
        return self._inputs

    def graph_inputs(self) -> list[str]:
        return super().graph_inputs() + ["example_ids"] * (self._windows is not None)

    def sequences_in_an_example(self) -> int:
        return 2 if self._reading else 1

    def output_axes(self) -> tuple[str, ...]:
        return ("examples" if self._reading else "batch",)

    def traced(self, network: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        vectors = self.traced_vectors(network, inputs)
        if not self.labels():
            return {"score": network.output(vectors)[:, 0]}
        return {"logits": network.output(vectors), "vector": vectors}

    def traced_vectors(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """What the output layer takes."""
        pooled = network.pooled(*tokens_in(inputs))
        if self._windows is not None:
            members = torch.arange(inputs["example_ids"].max() + 1)[:, None] == inputs["example_ids"]  # type: ignore[call-overload]
            weights = (members * inputs["attention_mask"].sum(1)).float()
            is_max = self._shape["pooling"] == "max"
            pooled = (
                pooled.where(members[..., None], -torch.inf).amax(1)
                if is_max
                else weights / weights.sum(1, keepdim=True) @ pooled
            )
        elif self._shape["compares_pair"]:
            pooled = torch.cosine_similarity(pooled[0::2], pooled[1::2])[:, None]
        elif self._is_apart:
            pooled = torch.cat([pooled[0::2], pooled[1::2]], 1)
        return network.norm(network.activation(network.dense(pooled)))

    @cached_property
    def _inputs(self) -> list[tuple[str, ...]]:
        texts = self.texts()
        return list(zip(texts, texts[1:] + texts[:1], strict=True)) if self._takes_pairs else list(zip(texts))

    @property
    def _tokenizing(self) -> dict[str, bool]:
        """Where no token separates a pair's texts, only their types can."""
        pair = self._reading and self._reading["pair"]
        return {"return_token_type_ids": True} if pair and not pair[1] else {}

    @cached_property
    def _reading(self) -> Json | None:
        """How the modelling file finds the texts among a row's tokens, where it has to."""
        if not self._is_apart and self._windows is None:
            return None
        tokenizer = self.upstream.tokenizer
        reading = {
            "apart": self._is_apart,
            "max_length": self.upstream.max_length,
            "cuts_left": tokenizer.truncation_side == "left",
            "overlap": (self._windows or {}).get("overlap"),
            "single": list(frame_of(tokenizer)),
        }
        return reading | (_pair_frame(tokenizer) if self._takes_pairs else {"pair": None})


def _pair_frame(tokenizer: Tokenizer) -> Json:
    """The special tokens before, between and after two texts, and how many between have the first one's type."""
    probe = tokenizer("a", "a", return_special_tokens_mask=True, return_token_type_ids=True)
    ids, types = probe["input_ids"], probe["token_type_ids"]
    own = [place for place, is_added in enumerate(probe["special_tokens_mask"]) if not is_added]
    border, second = own[len(own) // 2 - 1] + 1, own[len(own) // 2]
    is_typed = types == sorted(types) and types[border - 1] == 0 and types[second] == 1
    return {
        "pair": [ids[: own[0]], ids[border:second], ids[own[-1] + 1 :]],
        "typed_between": types[border:second].count(0) if is_typed else None,
    }
