"""Numbers to the last digit, in the targets' own units."""

from collections.abc import Mapping, Sequence

import numpy as np

from evaluators import Evaluator
from evaluators.regression import RegressionEvaluator
from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.schema import Pairs, Record, Row, Scored, Shown
from finetune.tasks.codec import Arrays, without
from finetune.tasks.regression.reader import LARGEST_TARGET
from finetune.tasks.shared.mistakes import largest_errors
from finetune.tasks.shared.pooled.codec import PooledCodec
from heads.labels import plain

FAR_FROM_STANDARD = 20


class RegressionCodec(PooledCodec):
    _has_warned = False

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        if self.head.get("compares_pair"):
            rows = [_apart(row) if isinstance(row, Mapping) and "text_pair" in row else row for row in rows]
        return super().encode(rows)

    def encode_label(self, example: Row, key: str) -> None:
        try:
            value = float(plain(example[key]))
        except (TypeError, ValueError):
            value = np.nan
        if not abs(value) <= LARGEST_TARGET:
            raise ValueError(f"the label must be a finite number, not {example[key]!r:.80}. Correct or remove the row")
        # Batches are fp32, in which 1,700,000,001 and 1,700,000,002 are one number.
        example[key], example["label_remainder"] = value, value - float(np.float32(value))
        is_far = abs(value) > FAR_FROM_STANDARD
        if is_far and not self._has_warned and (self.head["mean"], self.head["scale"]) == (0, 1):
            logger.warning("A label is %g, but the head expects values near 0. Give RegressionHead the targets.", value)
            self._has_warned = True

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return [{"value": float(value)} for value in outputs]

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        if targets[0] is None:
            raise FinetuneError("The rows to score have no label. Give each a number under 'label'.")
        if examples and isinstance(examples[0], Mapping) and "label_remainder" in examples[0]:  # to the last digit
            targets = [example.get("labels", example.get("label")) for example in examples]
        return list(zip(map(float, outputs), map(float, targets), strict=True))

    def doubts(self, scored: Scored) -> list[float]:
        return [abs(prediction - target) for prediction, target in scored.finished]

    def evaluator(self) -> Evaluator:
        return RegressionEvaluator()

    def mistakes(self, scored: Scored) -> Shown:
        return largest_errors(self, scored)


def _apart(row: Row) -> Row:
    return {"texts": [row.get("text"), row["text_pair"]], **without(row, "text", "text_pair")}
