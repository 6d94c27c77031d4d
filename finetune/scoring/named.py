"""Evaluators that are given by name."""

from collections.abc import Callable, Mapping, Sequence

import evaluators
from evaluators.functions import as_evaluator
from finetune import plugins
from finetune.errors import FinetuneError, brief
from finetune.scores import by_prefix

BUILT_IN = {
    "classification": evaluators.ClassificationEvaluator,
    "multilabel": evaluators.MultilabelEvaluator,
    "regression": evaluators.RegressionEvaluator,
    "tagging": evaluators.TaggingEvaluator,
    "qa": evaluators.QAEvaluator,
    "similarity": evaluators.SimilarityEvaluator,
    "retrieval": evaluators.RetrievalEvaluator,
    "search": evaluators.SearchEvaluator,
    "ranking": evaluators.RankingEvaluator,
    "perplexity": evaluators.PerplexityEvaluator,
    "generation": evaluators.GenerationEvaluator,
    "loss": evaluators.LossEvaluator,
}


def resolved(given: object) -> object:
    """With an evaluator in the place of each name. A list of several names prefixes each one's scores."""
    if isinstance(given, Mapping):
        return {prefix: resolved(each) for prefix, each in given.items()}
    if isinstance(given, list | tuple) and given and all(isinstance(each, str) for each in given):
        return _named(given[0]) if len(given) == 1 else _by_short_name(given)
    return _named(given) if isinstance(given, str) else given


def evaluators_for(given: object, usual: Callable[[], evaluators.Evaluator]) -> dict[str, evaluators.Evaluator]:
    """By the prefix of their scores."""
    chosen = by_prefix(usual() if given is None else resolved(given))
    return {prefix: as_evaluator(each) for prefix, each in chosen.items()}


def _by_short_name(names: Sequence[str]) -> dict[str, evaluators.Evaluator]:
    found = {name.rpartition(":")[2]: _named(name) for name in names}
    if len(found) < len(names):
        raise FinetuneError(f"--evaluator: two of {', '.join(names)} have the same name. Rename one.")
    return found


def _named(name: str) -> evaluators.Evaluator:
    is_built_in = name in BUILT_IN and name not in plugins.available("evaluator")
    found = BUILT_IN[name] if is_built_in else plugins.find("evaluator", name, BUILT_IN)
    try:
        return as_evaluator(found() if isinstance(found, type) else found)
    except TypeError as error:
        raise FinetuneError(
            f"The evaluator {name} cannot be used ({brief(error)}). Name a function(predictions, references), or a "
            "subclass of evaluators.Evaluator that needs no arguments, or an instance of one."
        ) from error
