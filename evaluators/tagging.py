"""Scores for one tag per word."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evaluators.base import Evaluator, Scores, mean, scores_by_class, scores_of_counts


class Entity(NamedTuple):
    label: str
    start: int
    end: int  # the word after it


def continues(before: str, after: str) -> bool:
    return before[0] in "BIM" and after[0] in "IMEL" and before[2:] == after[2:]


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """In any scheme. As in conlleval, a tag that cannot continue the entity before it starts a new one."""
    entities: list[Entity] = []
    for position, tag in enumerate(tags):
        if position and continues(tags[position - 1], tag):
            entities[-1] = entities[-1]._replace(end=position + 1)
        elif tag != "O":
            entities.append(Entity(tag[2:], position, position + 1))
    return entities


class TaggingEvaluator(Evaluator):
    """Takes a list of tags for each text. Gives F1, precision and recall over whole entities, and accuracy over words.

    With `entities=False` tags are plain classes, such as parts of speech, and accuracy decides.
    As in seqeval, a precision, recall or F1 with nothing to count is 0.
    """

    resamples = 30

    def __init__(self, entities: bool = True) -> None:
        self._entities = entities
        self.metric = "f1" if entities else "accuracy"

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        correct, predicted, support = Counter[str](), Counter[str](), Counter[str]()
        words = right_words = 0
        for prediction, reference in zip(predictions, references, strict=True):
            if len(prediction) != len(reference):
                raise ValueError(f"There are {len(prediction)} predicted tags for {len(reference)} words.")
            found, wanted = set(self._units(prediction)), set(self._units(reference))
            for counts, units in ((correct, found & wanted), (predicted, found), (support, wanted)):
                counts.update(unit.label for unit in units)
            words += len(reference)
            right_words += sum(one == other for one, other in zip(prediction, reference, strict=True))
        per_class = scores_by_class(correct, predicted, support)
        micro = scores_of_counts(correct.total(), predicted.total(), support.total())
        return {
            **({"f1": micro["f1"]} | micro if self._entities else {}),
            "accuracy": right_words / words if words else math.nan,
            "f1_macro": mean(each["f1"] for each in per_class.values()),
            "per_class": per_class,
        }

    def _units(self, tags: Sequence[str]) -> Iterable[Entity]:
        return entities_of(tags) if self._entities else (Entity(tag, i, i + 1) for i, tag in enumerate(tags))
