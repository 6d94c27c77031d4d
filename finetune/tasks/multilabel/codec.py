"""Sets of labels to vectors, and logits to the labels that pass a threshold."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np

from evaluators import Evaluator
from evaluators.multilabel import MultilabelEvaluator, best_threshold
from finetune.errors import FinetuneError
from finetune.schema import Calibration, Example, Pairs, Record, Row, Scored, Shown
from finetune.scoring.calibration import Answers, calibrated
from finetune.tasks.codec import Arrays, CalibratedCodec
from finetune.tasks.shared.mistakes import worst
from finetune.tasks.shared.pooled.codec import UNKNOWN_LABEL_REMEDY, PooledCodec, ranked_details, unknown_labels
from heads.labels import Label, LabelIndex


class MultilabelCodec(CalibratedCodec, PooledCodec):
    options = ("top_k", "probabilities", "min_precision")

    @cached_property
    def label_vector(self) -> Callable[[object], list[float]]:
        return LabelIndex(self.head["labels"]).vector_of

    def encode_label(self, example: Row, key: str) -> None:
        given, known = example.pop(key), set(map(str, self.head["labels"]))
        is_names = isinstance(given, list | tuple | set) and all(isinstance(label, str) for label in given)
        if self.counts_unknown_labels and is_names:
            example["for_decoding"] = {"unknown": [label for label in given if label not in known]}
            given = [label for label in given if label in known]
        try:
            example["labels"] = self.label_vector(given)
        except ValueError as error:
            raise ValueError(f"{error}. {UNKNOWN_LABEL_REMEDY if is_names else 'Correct or remove the row'}") from None

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        labels, records = self.head["labels"], []
        for logits in outputs:
            ranked, details = ranked_details(labels, self._probabilities(logits).tolist(), **options)
            passing = set(self._names(self._passes(logits)))
            chosen = {label: score for label, score in ranked if label in passing}
            records.append({"labels": list(chosen), "scores": list(chosen.values()), **details})
        return records

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        """Logits and 0/1 vectors, which `finish` turns into names once the threshold is known."""
        if targets[0] is None:
            raise FinetuneError("The rows to score have no labels. Give each a list under 'labels'.")
        references = zip(np.stack(targets) > 0.5, unknown_labels(examples, len(outputs)), strict=True)
        return list(zip(outputs, references, strict=True))

    def calibrate(self, pairs: Pairs) -> dict[str, float]:
        logits, truth = _stacked(pairs)
        return {} if (threshold := best_threshold(_sigmoid(logits), truth)) is None else {"threshold": threshold}

    def finish(self, pairs: Pairs) -> Pairs:
        return [(self._names(self._passes(logits)), self._names(truth) + more) for logits, (truth, more) in pairs]

    def confidence(self, decoded: Record, finished: Record) -> float:
        """Of the least sure label's being there, or not."""
        chances = self._probabilities(decoded).astype(np.float64)
        return float(np.where(self._passes(decoded), chances, 1 - chances).min())

    @property
    def pivot(self) -> float:
        """The logit that the temperature leaves as it is. It is the threshold's, so that no label changes."""
        if "calibration" in self.saved:
            return self.saved["calibration"]["pivot"]
        return math.log(threshold / (1 - threshold)) if 0 < (threshold := self.head["threshold"]) < 1 else 0.0

    def calibration_from(self, scored: Scored) -> Calibration | None:
        chances = self.chances(scored.decoded) if self.head.get("bias", True) else None  # an export's pivot needs one
        found = calibrated(chances, self.answers(scored.decoded), len(scored.finished))
        return found and found | {"pivot": self.pivot}

    def answers(self, pairs: Pairs) -> Answers:
        logits, truth = _stacked(pairs)
        return self._at_temperatures(logits[self._passes(logits)], truth[self._passes(logits)])

    def chances(self, pairs: Pairs) -> Answers:
        return self._at_temperatures(*(each.ravel() for each in _stacked(pairs)))

    def answer_counts(self, pairs: Pairs) -> Sequence[int]:
        return self._passes(_stacked(pairs)[0]).sum(1).tolist()

    def sure_part(self, record: Record, least: float) -> tuple[object, Row]:
        count = sum(score >= least for score in record["scores"])
        return record["labels"], {name: record[name][:count] for name in ("labels", "scores")}

    def classes_of(self, example: Example) -> Collection[int]:
        """Rows without a label are a class too."""
        return np.flatnonzero(example.get("labels", ())).tolist() or [-1]

    def doubts(self, scored: Scored) -> list[float]:
        logits, truth = _stacked(scored.decoded)
        return np.abs(self._probabilities(logits) - truth).max(1).tolist()

    def evaluator(self) -> Evaluator:
        return MultilabelEvaluator()

    def mistakes(self, scored: Scored) -> Shown:
        """By the label about which the model is most surely wrong."""
        wrong = {}
        for place, (logits, (truth, _)) in enumerate(scored.decoded):
            if (missed := self._passes(logits) != truth).any():
                wrong[place] = float(np.abs(self._probabilities(logits) - truth)[missed].max())
        return worst("mistakes", wrong, self, scored)

    def _passes(self, logits: np.ndarray) -> np.ndarray:
        return self._probabilities(logits).astype(np.float64) >= self.head["threshold"]

    def _probabilities(self, logits: np.ndarray, temperature: float | None = None) -> np.ndarray:
        temperature = temperature or self.temperature
        return _sigmoid(logits.astype(np.float64) / temperature + self.pivot * (1 - 1 / temperature))

    def _at_temperatures(self, logits: np.ndarray, truth: np.ndarray) -> Answers:
        return lambda temperature: (self._probabilities(logits, temperature).astype(np.float64), truth)

    def _names(self, flags: np.ndarray) -> list[Label]:
        labels = self.head["labels"]
        return [labels[i] for i in np.flatnonzero(flags)]


def _stacked(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    return np.stack([logits for logits, _ in pairs]), np.stack([truth for _, (truth, _) in pairs])


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64))).astype(np.float32)
