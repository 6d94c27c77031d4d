"""What held-out answers show about a model's scores, and which texts are unlike its training. Imports no torch."""

import base64
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from finetune.errors import FinetuneError
from finetune.schema import Calibration
from finetune.scoring.intervals import wilson

Answers = Callable[[float], tuple[np.ndarray, np.ndarray]]
"""At a temperature: the score of each answer, and whether it is right."""

FEWEST_ROWS = 25
MOST_HELD_OUT = 300  # rows of a model that set its limit of novelty
REMEDY = f"Train with --folds 5, or with {FEWEST_ROWS} or more rows as --dev"

_WIDEST_LOG, _LOG_STEP = 4, 0.02  # of temperatures; steps keep rounding in the logits from showing
_MOST_THRESHOLDS, _MOST_BINS, _FEWEST_IN_A_BIN = 200, 10, 15
_CAUTION = 1.0  # standard errors that a promised precision keeps below the measured one
_FAMILIAR_SHARE = 0.975
_ROUNDING = 1e-5  # by which another batch or runtime may change a score


def calibrated(chances: Answers | None, answers: Answers, rows: int) -> Calibration | None:
    """The temperature suits the `chances`, or is 1 without them. None where there is too little to go by."""
    if rows < FEWEST_ROWS or len(first := (chances or answers)(1)[0]) < FEWEST_ROWS or not np.isfinite(first).all():
        return None
    temperature = _temperature(chances) if chances else 1.0
    scores, right = answers(temperature)
    order = np.argsort(-scores, kind="stable")
    scores, right = scores[order], right[order]
    bins = np.array_split(np.arange(len(scores)), np.clip(len(scores) // _FEWEST_IN_A_BIN, 1, _MOST_BINS))
    reliability = [[float(scores[each].mean()), float(right[each].mean())] for each in reversed(bins) if len(each)]
    return Calibration(
        temperature=temperature, rows=rows, thresholds=_thresholds(scores, right), reliability=reliability
    )


def least_score(calibration: Calibration | None, precision: object) -> float:
    """From which answers have that precision."""
    option = "--min-precision (min_precision=)"
    if isinstance(precision, bool) or not isinstance(precision, int | float) or not 0 < precision <= 1:
        raise FinetuneError(f"{option} must be a share above 0 and up to 1, such as 0.95, not {precision!r}.")
    if calibration is None:
        raise FinetuneError(f"{option} needs a calibrated model, and this one is not. {REMEDY}.")
    thresholds = calibration["thresholds"]
    if enough := [score for score, _, _, promised in thresholds if promised >= precision]:
        return min(enough)
    _, _, coverage, best = max(thresholds, key=lambda each: each[3], default=[0, 0, 0, 0])
    raise FinetuneError(
        f"{option}: the {calibration['rows']} held-out rows cannot support {precision:g}. The most is "
        f"{math.floor(best * 1000) / 1000:g}, at a coverage of {coverage:.0%}. Ask for that or less. More rows, "
        "--folds and mending wrong labels can raise it."
    )


def calibration_error(scores: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between score and accuracy, over 15 bins of equal width."""
    gaps = np.bincount(np.minimum(scores * 15, 14).astype(int), scores - right)
    return float(np.abs(gaps).sum() / len(scores)) if len(scores) else math.nan


def centres_of(vectors: np.ndarray, classes: Sequence[Collection[int]]) -> str:
    """The direction of each class's vectors, packed."""
    units = _units(vectors)
    means = [units[[each in own for own in classes]].mean(0) for each in sorted(set().union(*classes))]
    return base64.b64encode(_units(np.stack(means)).astype("<f2").tobytes()).decode()


def novelties(vectors: np.ndarray, centres: str) -> np.ndarray:
    """One minus the cosine with the nearest centre."""
    unpacked = np.frombuffer(base64.b64decode(centres), "<f2").reshape(-1, vectors.shape[1])
    return 1 - (_units(vectors) @ unpacked.astype(np.float64).T).max(1)


def most_novelty(of_held_out: Sequence[float] | np.ndarray) -> float:
    """That which few texts like these exceed. Where they are too few to show it, the greatest gets some room."""
    ordered = np.sort(of_held_out)
    rank = math.ceil((len(ordered) + 1) * _FAMILIAR_SHARE)
    return _ROUNDING + float(ordered[rank - 1] if rank <= len(ordered) else ordered[-1] * (1 + 3 / len(ordered)))


def _temperature(chances: Answers) -> float:
    from scipy.optimize import minimize_scalar

    def loss(log_temperature: float) -> float:
        scores, right = chances(math.exp(log_temperature))
        scores = scores.clip(1e-12, 1 - 1e-12)
        wanted = right * (right.sum() + 1) / (right.sum() + 2)  # Platt's: rows without a mistake prove no certainty
        return -float(wanted @ np.log(scores) + (1 - wanted) @ np.log1p(-scores))

    found = minimize_scalar(loss, bounds=(-_WIDEST_LOG, _WIDEST_LOG), method="bounded", options={"xatol": _LOG_STEP})
    return math.exp(_LOG_STEP * round(found.x / _LOG_STEP))


def _thresholds(scores: np.ndarray, right: np.ndarray) -> list[list[float]]:
    """`scores` fall. No threshold parts those that only rounding tells apart."""
    ends = np.flatnonzero(np.diff(scores, append=-1) < -_ROUNDING)
    ends = ends[np.unique(np.linspace(0, len(ends) - 1, min(len(ends), _MOST_THRESHOLDS)).round().astype(int))]
    precisions = right.cumsum()[ends] / (ends + 1)
    between = (scores[ends] + np.append(scores, 0)[ends + 1]) / 2
    promised = wilson(precisions, ends + 1, _CAUTION)[0]
    return np.stack([between, precisions, (ends + 1) / max(len(scores), 1), promised], 1).tolist()


def _units(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
