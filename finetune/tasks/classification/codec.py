"""Label names to ids, and logits to labels."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial

import numpy as np

from evaluators import ClassificationEvaluator, Evaluator
from finetune.errors import FinetuneError
from finetune.schema import Example, Pairs, Record, Row, Scored, Shown
from finetune.tasks.codec import Arrays
from finetune.tasks.shared.choices import ChoosingCodec
from finetune.tasks.shared.mistakes import worst
from finetune.tasks.shared.pooled.codec import UNKNOWN_LABEL_REMEDY, PooledCodec, ranked_details, unknown_labels
from heads.labels import IGNORED_LABEL, LabelIndex


class ClassificationCodec(ChoosingCodec, PooledCodec):
    @cached_property
    def label_id(self) -> Callable[[object], int]:
        return partial(LabelIndex(self.head["labels"]).id_of, ignored=IGNORED_LABEL)

    def encode_label(self, example: Row, key: str) -> None:
        try:
            example[key] = self.label_id(example[key])
        except ValueError as error:
            if not self.counts_unknown_labels:
                raise ValueError(f"{error}. {UNKNOWN_LABEL_REMEDY}") from None
            example["for_decoding"], example[key] = {"unknown": [example[key]]}, IGNORED_LABEL

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        labels = self.head["labels"]
        found = (ranked_details(labels, each, **options) for each in self.probabilities(np.stack(outputs)).tolist())
        return [{"label": ranked[0][0], "score": ranked[0][1], **details} for ranked, details in found]

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        labels, others = self.head["labels"], unknown_labels(examples, len(outputs))
        found = [other if i is None or i < 0 else [labels[i]] for i, other in zip(targets, others, strict=True)]
        if not all(found):
            raise FinetuneError("Some rows to score have no label. Remove them, or give each a 'label'.")
        places = (-1 if target is None else int(target) for target in targets)
        return [(self.guess(row, labels, i), label) for row, i, (label,) in zip(outputs, places, found, strict=True)]

    def sure_part(self, record: Record, least: float) -> tuple[object, Row]:
        return record["label"], {} if record["score"] >= least else {"label": None}

    def classes_of(self, example: Example) -> Collection[int]:
        return [label] if (label := int(example.get("label", example.get("labels", -1)))) >= 0 else []

    def evaluator(self) -> Evaluator:
        return ClassificationEvaluator()

    def mistakes(self, scored: Scored) -> Shown:
        return worst("mistakes", self.confident_mistakes(scored), self, scored)
