"""An ONNX export in use. It needs neither torch nor transformers."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from evaluators import Evaluator
from finetune.errors import FinetuneError, brief
from finetune.model.text.bare_tokenizer import BareTokenizer
from finetune.model.text.tokenization import RowTokenizer
from finetune.notices import report_truncation
from finetune.prediction.base import BasePredictor
from finetune.prediction.evaluation import Request, Scoring
from finetune.reading.reader import Reader
from finetune.run_files import ONNX_MODEL, ONNX_SETTINGS
from finetune.schema import Example, Json, Metadata, Record, Row, Scores, count_truncated
from finetune.scoring.calibration import novelties
from finetune.scoring.intervals import Parts
from finetune.scoring.judging import Inferred, PairScorer, tell_of_groups
from finetune.scoring.named import evaluators_for
from finetune.tasks.codec import Arrays, Codec
from finetune.tasks.spec import BUILT_IN
from heads.tags import Transitions

ONNX_VERSION = 2
TOKENIZER = "tokenizer.json"

_TOKENS_AT_ONCE = 1024
_COST_OF_A_CALL = 16  # in tokens of padding


class OnnxSettings(TypedDict):
    """`finetune_onnx.json`."""

    onnx_format_version: int
    task: str
    int8: bool
    metadata: Metadata  # with a temperature of 1, since the graph has applied it
    head: Json
    tokenizer: Json
    reading: Json  # the rest of a `RowTokenizer`
    pad_id: int
    by_sequence: bool  # whether the output has a row for each sequence, and not for each example


def open_onnx(
    folder: Path, device: str | None, batch_size: int | None, precision: str, head_name: str | None
) -> "OnnxPredictor":
    given = {"--device": device not in (None, "cpu"), "--precision": precision != "fp32", "--head-name": head_name}
    for flag in filter(given.get, given):
        raise FinetuneError(f"{folder} is an ONNX export, which runs as it is, on the CPU. Leave {flag} out.")
    return OnnxPredictor(folder, batch_size)


def import_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise FinetuneError("An ONNX export needs ONNX Runtime: pip install -r its requirements.txt") from None
    return onnxruntime


class OnnxPredictor(BasePredictor):
    def __init__(self, folder: Path, batch_size: int | None = None) -> None:
        if batch_size is not None and batch_size < 1:
            raise FinetuneError(f"--batch-size (batch_size=) must be at least 1, not {batch_size}.")
        runtime, self._folder, self._batch_size = import_onnxruntime(), folder, batch_size or _TOKENS_AT_ONCE
        if missing := [name for name in (ONNX_MODEL, TOKENIZER) if not (folder / name).is_file()]:
            raise FinetuneError(f"{folder} lacks {' and '.join(missing)}. Copy all its files again.")
        try:
            self.settings: OnnxSettings = json.loads((folder / ONNX_SETTINGS).read_bytes())
            if self.settings["onnx_format_version"] > ONNX_VERSION:
                raise FinetuneError(f"{folder} was written by a later release. Upgrade finetune to open it.")
            tokenizer = BareTokenizer(folder / TOKENIZER, self.settings["tokenizer"])
            self._session = runtime.InferenceSession(folder / ONNX_MODEL, providers=["CPUExecutionProvider"])
        except FinetuneError:
            raise
        except Exception as error:  # each library has errors of its own
            raise FinetuneError(f"{folder} is damaged ({brief(error)}). Copy all its files again.") from error
        self._task_name, head = self.settings["task"], dict(self.settings["head"])
        if head.get("transitions") is not None:
            head["transitions"] = Transitions(*map(_with_infinities, head["transitions"]))
        reading = RowTokenizer(tokenizer, **self.settings["reading"])
        self._codec = BUILT_IN[self._task_name].codec(self.settings["metadata"], head, reading)
        self._began_earlier = reading.earlier_encoding
        self._inputs_taken = [each.name for each in self._session.get_inputs()]
        self._outputs_given = [each.name for each in self._session.get_outputs()]

    def inputs_and_outputs(self) -> list[tuple[str, str, str, str]]:
        """The role, name, type and shape of each."""
        sides = {"input": self._session.get_inputs(), "output": self._session.get_outputs()}
        return [
            (role, each.name, each.type.removeprefix("tensor(").rstrip(")"), " x ".join(map(str, each.shape)))
            for role, side in sides.items()
            for each in side
        ]

    def _decoded(self, examples: list, options: Json, notes_novelty: bool) -> list[Record]:
        return self._codec.decode(self._outputs(examples, notes_novelty), examples, **options) if examples else []

    @contextmanager
    def _scoring(self, request: Request, data: object) -> Iterator[Scoring]:
        codec = copy.copy(self._codec)
        codec.suit(data)
        evaluators = evaluators_for(request.evaluator, codec.evaluator)
        if any(each.needs != "decoded" for each in evaluators.values()):
            raise FinetuneError("An ONNX export gives no loss or raw outputs to score. Choose another evaluator.")
        outputs = partial(self._outputs, notes_novelty=request.min_precision is not None)
        yield Scoring(codec, evaluators, lambda sets: _Scorer(sets, evaluators, codec, outputs))

    def _reader(self) -> Reader:
        return BUILT_IN[self._task_name].reader

    def _bases(self) -> list[str]:
        return [str(self._folder)]

    def _outputs(self, examples: Sequence[Row], notes_novelty: bool) -> Arrays:
        of_each = list(map(self._codec.sequences_to_run, examples))
        if self.settings["by_sequence"]:
            found = iter(self._run([[sequence] for each in of_each for sequence in each], self._outputs_given[:1]))
            return [
                self._codec.joined([next(found)[0] for _ in each], example)
                for each, example in zip(of_each, examples, strict=True)
            ]
        centres = notes_novelty and self._codec.saved["calibration"].get("centres")
        results = self._run(of_each, self._outputs_given[: 2 if centres else 1])
        if centres:
            for example, novelty in zip(
                examples, novelties(np.stack([each[1] for each in results]), centres), strict=True
            ):
                example["for_decoding"] = example.get("for_decoding", {}) | {"novelty": float(novelty)}
        return [each[0] for each in results]

    def _run(self, units: Sequence[Sequence[Example]], names: Sequence[str]) -> list[tuple[np.ndarray, ...]]:
        """The outputs for each unit, whose sequences go through the graph together."""
        found: dict[int, tuple[np.ndarray, ...]] = {}
        for places in self._batches(units):
            outputs = self._session.run(names, self._feed([units[place] for place in places]))
            found.update(zip(places, zip(*outputs, strict=True), strict=True))
        return [found[place] for place in range(len(units))]

    def _batches(self, units: Sequence[Sequence[Example]]) -> Iterator[list[int]]:
        """Of like lengths: a batch ends where its padding would cost more than another call."""
        lengths = [max(len(each["input_ids"]) for each in unit) for unit in units]
        batch, tokens, padding = list[int](), 0, 0
        for place in sorted(range(len(units)), key=lambda place: -lengths[place]):
            width = lengths[batch[0] if batch else place]
            padding += width - lengths[place]
            if batch and (padding > _COST_OF_A_CALL or tokens >= _TOKENS_AT_ONCE or len(batch) == self._batch_size):
                yield batch
                batch, tokens, padding, width = [], 0, 0, lengths[place]
            batch.append(place)
            tokens += width * len(units[place])
        yield from [batch] if batch else ()

    def _feed(self, units: Sequence[Sequence[Example]]) -> dict[str, np.ndarray]:
        sequences = [sequence for unit in units for sequence in unit]
        makers: dict[str, Callable[[], np.ndarray]] = {
            "input_ids": lambda: _padded([each["input_ids"] for each in sequences], self.settings["pad_id"]),
            "attention_mask": lambda: _padded([[1] * len(each["input_ids"]) for each in sequences]),
            "token_type_ids": lambda: _padded(
                [each.get("token_type_ids") or [0] * len(each["input_ids"]) for each in sequences]
            ),
            "example_ids": lambda: np.repeat(np.arange(len(units), dtype=np.int64), list(map(len, units))),
            "prompt_length": lambda: np.array([each["prompt_length"] for each in sequences], np.int64),
            "word_positions": lambda: _padded([each["word_positions"] for each in sequences]),
            "word_count": lambda: np.array([each["word_count"] for each in sequences], np.int64),
        }
        return {name: makers[name]() for name in self._inputs_taken}


class _Scorer(PairScorer):
    def __init__(
        self,
        sets: Mapping[str, Any],
        evaluators: Mapping[str, Evaluator],
        codec: Codec,
        outputs: Callable[[Sequence[Row]], Arrays],
    ) -> None:
        super().__init__(list(sets), evaluators, codec, {} if codec.saved.get("metric") == "loss" else codec.saved)
        self._sets, self._codec, self._outputs = {name: list(rows) for name, rows in sets.items()}, codec, outputs
        self.sizes = list(map(len, self._sets.values()))

    def score(self, should_stop: Callable[[], bool] = bool) -> Scores:
        codec, scores = self._codec, Scores()
        for prefix, rows in self._sets.items():
            if not (examples := codec.encode(rows)):
                raise FinetuneError("No row has anything to score. Check the rows.")
            report_truncation(count_truncated(examples), len(examples), "evaluation")
            tell_of_groups(rows)
            inferred = self.completed(self._infer(examples)._replace(rows=rows), codec, self._infer)
            if not scores:
                self.look_at(inferred)
            found = self.scores_of([inferred], calibrates=False, is_trial=False)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores

    def _infer(self, examples: list[Row]) -> Inferred:
        pairs = self._codec.pairs(self._outputs(examples), list(map(self._codec.target_of, examples)), examples)
        return Inferred(list(zip(pairs)), [], Parts(np.zeros(0, int), 0), (), examples)


def _padded(rows: Sequence[Sequence[int]], fill: int = 0) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)


def _with_infinities(scores: list) -> np.ndarray:
    """JSON has null for what is forbidden."""
    return np.nan_to_num(np.array(scores, np.float32), nan=-np.inf)
