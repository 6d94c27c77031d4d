"""Comparing generated texts with their references."""

import math
import re
import unicodedata
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import zip_longest
from statistics import fmean

from evaluators.base import Evaluator, Scores

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_PACKAGES = {"sacrebleu": "sacrebleu", "rouge_score": "rouge-score"}


class GenerationEvaluator(Evaluator):
    """`rouge_l`, `bleu` and `chrf`, each from 0 to 1. A prediction's reference is a text or a list of texts."""

    metric: str | None = "rouge_l"
    resamples = 10

    @staticmethod
    def check_installed() -> None:
        if missing := [package for module, package in _PACKAGES.items() if find_spec(module) is None]:
            raise ImportError(f'Scoring generated texts needs {" and ".join(missing)}: pip install ".[generation]"')

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        self.check_installed()
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu.metrics import BLEU, CHRF

        if not len(predictions):
            return dict.fromkeys(("rouge_l", "bleu", "chrf"), math.nan)
        groups = [[each] if isinstance(each, str) else list(each) for each in references]
        rouge = RougeScorer(["rougeL"], tokenizer=_AnyScriptTokenizer())
        pairs = zip(groups, predictions, strict=True)
        streams: list = list(zip_longest(*groups))  # sacrebleu takes None for a reference that is absent
        written = "".join(group[0] for group in groups)
        is_unspaced = len(_UNSPACED.findall(written)) > len(written) / 2
        bleu = BLEU(tokenize="char" if is_unspaced else "13a", force=True)
        return {
            "rouge_l": fmean(rouge.score_multi(group, text)["rougeL"].fmeasure for group, text in pairs),
            "bleu": min(bleu.corpus_score(list(predictions), streams).score / 100, 1.0),  # rounding can pass 100
            "chrf": CHRF().corpus_score(list(predictions), streams).score / 100,
        }


class _AnyScriptTokenizer:
    """The same as rouge-score's own on ASCII. That one drops every other letter."""

    def tokenize(self, text: str) -> list[str]:
        lowered = unicodedata.normalize("NFC", text).lower()
        kept = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in lowered)
        return _UNSPACED.sub(r" \g<0> ", kept).split()
