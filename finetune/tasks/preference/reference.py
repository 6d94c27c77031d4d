"""The reference: the model as it was before the first step, against which every answer is measured."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from finetune.data.batching import MicroBatch
from finetune.data.inference import infer, plan_batches
from finetune.data.sources import EncodedExamples
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model.collation import to_device
from finetune.model.fast.execution import evaluating, probing
from finetune.model.loading import load_language_model
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, adapter_of
from finetune.notices import Notices, logger, recording
from finetune.runtime.processes import Runtime
from finetune.schema import Example, Json, State
from finetune.tasks.preference.batches import PairBatcher, answer_scores
from heads.labels import IGNORED_LABEL

_PAIRS_AT_ONCE, _SECONDS_BETWEEN_LINES = 8, 15
_PROBE_TOLERANCE = 2e-4


@dataclass
class _Kept:
    scores: dict[int, Sequence[float]] = field(default_factory=dict)  # by the pairs' keys
    expected: list[Any] = field(default_factory=list)  # sets of rows
    is_unchanged: bool = False  # whether the model is still its own reference


_kept: WeakKeyDictionary[Upstream, _Kept] = WeakKeyDictionary()  # a run makes several tasks for its model


class Reference:
    """A run scores its pairs once, before it changes the model. For any other pair, that model must be found again.

    `metadata["reference"]` says how: it is the `base` under the adapter, or else it has a `name`, and is known by its
    scores for a `probe`. Until a run has noted the probe, nothing has been trained.
    """

    def __init__(self, model: Model, batcher: PairBatcher) -> None:
        self._model, self._batcher = model, batcher
        self._kept = _kept.setdefault(model.upstream, _Kept())
        self._loaded: Model | None = None

    def expect(self, data: object) -> None:
        if isinstance(data, EncodedExamples) or (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
            self._kept.expected.append(data)

    def note_origin(self) -> None:
        name = self._model.upstream.transformer.name_or_path
        name = str(Path(name).absolute()) if name and Path(name).exists() else name
        self._model.metadata.setdefault("reference", {"name": name, "base": self._base})

    def settle(self, is_start: bool, runtime: Runtime, should_stop: Callable[[], bool]) -> bool:
        """False if it was cut short. What has been scored by then is kept."""
        if "probe" not in self._described:
            if not all(self._score(self._examples_of(data), runtime, should_stop) for data in self._kept.expected):
                return False
            self._described["probe"], self._kept.is_unchanged = _probe(self._model), True
        self._kept.expected = []
        self._kept.is_unchanged &= is_start
        return True

    def note_step(self) -> None:
        self._kept.is_unchanged = False

    def margins(self, scores: Tensor, batch: MicroBatch) -> Tensor:
        """How much more than the reference the model prefers each chosen answer, given its `answer_scores`."""
        gains = scores - self._scores_for(scores, batch)
        return gains[:, 0] - gains[:, 1]

    def state_dict(self) -> State:
        keys, scores = np.array(list(self._kept.scores), np.int64), np.array(list(self._kept.scores.values()), "f4")
        return {"described": self._described, "keys": keys, "scores": scores, "is_unchanged": self._kept.is_unchanged}

    def load_state_dict(self, state: State) -> None:
        self._model.metadata["reference"], self._kept.is_unchanged = state["described"], state["is_unchanged"]
        self._kept.scores = dict(zip(state["keys"].tolist(), state["scores"].tolist(), strict=True))

    @property
    def _described(self) -> Json:
        return self._model.metadata.get("reference", {})

    @property
    def _base(self) -> str | None:
        """What the model is with its adapter off, if it trains nothing else."""
        adapter = adapter_of(self._model.upstream)
        trained = (name for name, weight in self._model.named_parameters() if weight.requires_grad)
        return digest([adapter.origin.checksums]) if adapter and all(".lora_" in name for name in trained) else None

    def _scores_for(self, own: Tensor, batch: MicroBatch) -> Tensor:
        if self._kept.is_unchanged or "probe" not in self._described:  # another batch would round otherwise
            return own.detach()
        keys = [_key(each) for each in batch.examples or ()]
        if all(key in self._kept.scores for key in keys):
            return to_device(torch.tensor([self._kept.scores[key] for key in keys]), own.device)
        is_base = (base := self._base) is not None and base == self._described["base"]
        model = self._model if is_base else self._starting_model(own.device)
        with _adapter_off(model) if is_base else nullcontext():
            return own.new_tensor(_scores(model, batch.examples or []))

    def _examples_of(self, data: Any) -> Sequence[Example]:
        if isinstance(data, EncodedExamples):
            return data.examples
        with Notices().gathering(), recording():  # whoever uses the rows tells of their faults
            return self._batcher.encode([data[place] for place in range(len(data))])

    def _score(self, examples: Sequence[Example], runtime: Runtime, should_stop: Callable[[], bool]) -> bool:
        """The batches are the same on any number of processes, and after a pause."""
        known, own, told_at = self._kept.scores, {}, time.monotonic()
        plan = plan_batches(examples, _PAIRS_AT_ONCE)
        plan = [places for places in plan if not all(_key(examples[place]) in known for place in places)]
        for number in range(runtime.rank, len(plan), runtime.processes):
            if should_stop():
                break
            pairs = [examples[place] for place in plan[number]]
            own[number] = list(zip(map(_key, pairs), _scores(self._model, pairs, self._batcher), strict=True))
            if time.monotonic() - told_at >= _SECONDS_BETWEEN_LINES:
                told_at = time.monotonic()
                logger.info(
                    "Scoring %d pairs with the starting model: %.0f%%.", len(examples), 100 * number / len(plan)
                )
        found = {number: part for each in runtime.gather(own) for number, part in each.items()}
        for key, scores in (entry for number in sorted(found) for entry in found[number]):
            known.setdefault(key, scores)
        return len(found) == len(plan)

    def _starting_model(self, device: torch.device) -> Model:
        if self._loaded is not None:
            return self._loaded
        fault = "Rewards are measured against the model that training started from"
        if not (name := self._described.get("name")):
            raise FinetuneError(f"{fault}, and this model does not say where that is. Give the run's own folder.")
        logger.info("Loading %s, the model that training started from, to measure the rewards against.", name)
        try:
            model = Model(Upstream(load_language_model(name, "causal-lm"), self._model.upstream.tokenizer))
        except FinetuneError as error:
            raise FinetuneError(f"{fault}, {name}, which cannot be read. Put it back there.") from error
        model.to(device).upstream.choose_path()
        if not np.allclose(_probe(model), self._described["probe"], rtol=_PROBE_TOLERANCE, atol=0):
            raise FinetuneError(f"{fault}, but {name} now computes something else. Bring back that model as it was.")
        self._loaded = model
        return model


def _key(example: Example) -> int:
    return example["for_decoding"]["key"]


def _scores(model: Model, pairs: list[Example], batcher: PairBatcher | None = None) -> list[list[float]]:
    batcher, device = batcher or PairBatcher(model, list), model.upstream.transformer.device
    with evaluating(model):
        return infer(model, batcher.collate(pairs), batcher, device, lambda *given: answer_scores(*given).tolist())[1]


def _probe(model: Model) -> list[float]:
    """Made-up tokens, since a saved model must hold none of the data."""
    ids = list(range(5, 21))
    inputs = [{"input_ids": each, "labels": [IGNORED_LABEL, *each[1:]]} for each in (ids, ids[::-1])]
    with probing(model.upstream.transformer):
        return _scores(model, [{"inputs": inputs, "for_decoding": {"targets": [len(ids) - 1] * 2}}])[0]


@contextmanager
def _adapter_off(model: Model) -> Iterator[None]:
    """For this thread alone, unlike peft's switch: others may be predicting."""
    thread = get_ident()

    def silence(layer: object, given: object, output: Tensor) -> Tensor | None:
        return torch.zeros_like(output) if get_ident() == thread else None

    with ExitStack() as stack:
        for layer in (each for name, each in model.named_modules() if ".lora_B." in name):
            stack.enter_context(layer.register_forward_hook(silence))
        yield
