"""Simulate how often an interval covers the true score, and how often equal models are called different.

    python benchmarks/intervals.py [--draws 1000]

The true score is that of 200,000 simulated rows. Two equal models err on different rows, and share half of their noise.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from evaluators import ClassificationEvaluator, Evaluator, RegressionEvaluator
from finetune.scoring.intervals import Resampled
from finetune.scoring.judging import resample, scores_by


class Draw(NamedTuple):
    predictions: np.ndarray  # a row for each of two models
    references: np.ndarray
    groups: np.ndarray


def classes(generator: np.random.Generator, rows: int, group_size: int = 1) -> Draw:
    """Four classes of unequal size. The rows of a group are alike in difficulty, and in which model they suit."""
    groups, references = np.arange(rows) // group_size, generator.choice(4, rows, p=[0.4, 0.3, 0.2, 0.1])
    of_groups = generator.normal(size=(3, groups[-1] + 1))[:, groups]
    difficulty = of_groups[0] + generator.normal(size=rows) + of_groups[1:] + generator.normal(size=(2, rows))
    wrong = (references + generator.integers(1, 4, (2, rows))) % 4
    return Draw(np.where(difficulty < 1.8, references, wrong), references, groups)


def numbers(generator: np.random.Generator, rows: int) -> Draw:
    references = generator.normal(size=rows)
    noise = generator.normal(size=rows) + generator.normal(size=(2, rows))
    return Draw(references + 0.4 * noise, references, np.arange(rows))


class Case(NamedTuple):
    evaluator: Evaluator
    draw: Callable[[np.random.Generator, int], Draw]
    rows: int


CASES = {
    "accuracy, 30 rows": Case(ClassificationEvaluator(), classes, 30),
    "accuracy, 300 rows": Case(ClassificationEvaluator(), classes, 300),
    "accuracy, 3,000 rows": Case(ClassificationEvaluator(), classes, 3000),
    "accuracy, 30 groups of 10 rows": Case(ClassificationEvaluator(), partial(classes, group_size=10), 300),
    "macro F1, 100 rows": Case(ClassificationEvaluator("f1_macro"), classes, 100),
    "Pearson, 60 rows": Case(RegressionEvaluator(), numbers, 60),
    "RMSE, 60 rows": Case(RegressionEvaluator("rmse"), numbers, 60),
}


def pairs_of(draw: Draw, model: int) -> list[tuple[object, object]]:
    return list(zip(draw.predictions[model].tolist(), draw.references.tolist(), strict=True))


def resampled(evaluator: Evaluator, draw: Draw, model: int) -> Resampled:
    pairs, name, rows = pairs_of(draw, model), str(evaluator.metric), [{"group": each} for each in draw.groups]
    found = resample(evaluator, name, scores_by(evaluator, pairs)[name], pairs, rows, evaluator.resamples)
    assert found is not None
    return found


def simulate(case: Case, draws: int) -> tuple[float, float]:
    """The share of intervals that cover the truth, and that of false alarms."""
    generator, evaluator = np.random.default_rng(0), case.evaluator
    truth = scores_by(evaluator, pairs_of(case.draw(generator, 200_000), 0))[str(evaluator.metric)]
    covered = alarms = 0
    for _ in range(draws):
        draw = case.draw(generator, case.rows)
        first, second = (resampled(evaluator, draw, model) for model in (0, 1))
        covered += sum(low <= truth <= high for low, high in (first.interval(), second.interval()))
        alarms += first.lead_over(second).is_clear
    return covered / (2 * draws), alarms / draws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=1000)
    draws = parser.parse_args().draws
    for name, case in CASES.items():
        print("{}: covered {:.1%}, called different {:.1%}".format(name, *simulate(case, draws)), flush=True)


if __name__ == "__main__":
    main()
