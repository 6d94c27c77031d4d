"""F1 and exact match of answers, as SQuAD 2.0 defines them."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence

from evaluators.base import Evaluator, Scores, mean

_WITHOUT_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


class QAEvaluator(Evaluator):
    """Scores from 0 to 1, each against the gold answer that suits the prediction best.

    A prediction is a text, or a record with `answer`; an empty one abstains. A reference is the list of gold texts,
    empty for an unanswerable question. If there is such a question, or with `by_kind`, the two kinds are also scored
    apart; `best_guess_f1` is then what the answerable ones would get from each record's `best_guess`.
    """

    resamples = 20

    def __init__(self, metric: str = "f1", by_kind: bool = False) -> None:
        self.metric = metric
        self.by_kind = by_kind

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        records: list[Mapping] = [each if isinstance(each, Mapping) else {"answer": each} for each in predictions]
        golds = [([each] if each else []) if isinstance(each, str) else list(each) for each in references]
        pairs = list(zip(records, golds, strict=True))
        answerable = [(record, gold) for record, gold in pairs if gold]
        scores = _mean_scores(pairs)
        if not self.by_kind and len(answerable) == len(pairs):
            return scores
        guesses = [answer_f1(record.get("best_guess", record["answer"]), gold) for record, gold in answerable]
        return {
            **scores,
            **{f"answerable_{name}": value for name, value in _mean_scores(answerable).items()},
            "unanswerable_accuracy": mean(exact_match(record["answer"], []) for record, gold in pairs if not gold),
            "best_guess_f1": mean(guesses),
        }


def answer_f1(answer: str, golds: Sequence[str]) -> float:
    words = Counter(_words(answer))
    return max(_overlap(words, Counter(gold)) for gold in _gold_words(golds))


def exact_match(answer: str, golds: Sequence[str]) -> float:
    return float(_words(answer) in _gold_words(golds))


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_WITHOUT_PUNCTUATION)).split()


def _gold_words(golds: Sequence[str]) -> list[list[str]]:
    return [words for gold in golds if (words := _words(gold))] or [[]]


def _overlap(first: Counter[str], second: Counter[str]) -> float:
    total = first.total() + second.total()
    return 2 * (first & second).total() / total if total else 1.0


def _mean_scores(pairs: Sequence[tuple[Mapping[str, str], list[str]]]) -> dict[str, float]:
    return {
        "f1": mean(answer_f1(record["answer"], gold) for record, gold in pairs),
        "exact_match": mean(exact_match(record["answer"], gold) for record, gold in pairs),
    }
