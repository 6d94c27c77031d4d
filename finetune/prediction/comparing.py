"""`finetune compare`: several models on the same rows."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from finetune.digest import plain
from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.notices import logger
from finetune.prediction.evaluation import Evaluation, Request
from finetune.prediction.files import check_output, write_predictions
from finetune.prediction.predictor import evaluation_of, load
from finetune.reading.inputs import STANDARD_INPUT, is_pipe, names_in
from finetune.schema import Json, Row
from finetune.scores import numbers_of, without_intervals
from finetune.scoring.intervals import Resampled, verdict
from finetune.texts import clipped

_RESAMPLES = 50
_FOR_LOADING = ("device", "batch_size", "precision", "head_name")
_OF_A_PREDICTION = ("prediction", "confidence")
_SHOWN_ROWS, _LONGEST_CELL = 10, 100


def compare(
    *models: str | os.PathLike[str],
    data: object,
    evaluator: object = None,
    metric: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    count_unknown_labels: bool = False,
    parts: Iterable[object] = (),
    **options: Any,
) -> Json:
    """Score `models`, each of which `load` can open, on the same labelled `data`, and say which is better.

    The result has the `metric`, the `models` from the best to the worst, the best one's `differences` from the others,
    a `verdict`, and the `rows` on which the predictions differ, which `output` also takes as CSV, TSV or JSON Lines.
    `options` are those of `load` and those for reading files.
    """
    names = _checked(models, data)
    if output is not None:
        destinations.guard(output, "--output (output=)", models=names, data=names_in(data) or ())
        check_output(Path(output), overwrite)
    loading = {name: options.pop(name) for name in _FOR_LOADING if name in options}
    request = Request(evaluator, None, count_unknown_labels, gives_details=True, resamples=_RESAMPLES)
    found: dict[str, _Outcome] = {}
    for name in names:  # one in memory at a time
        logger.info("Scoring %s.", name)
        predictor = load(name, parts=(parts := list(parts)), **loading)
        predictor.model.metadata.update({"metric": metric} if metric else {})
        try:
            found[name] = outcome = _Outcome(evaluation_of(predictor, data, request, dict(options)), metric)
            outcome.check_against(*next(iter(found.items())))
        except FinetuneError as error:
            raise FinetuneError(f"{name}: {error}") from None
        metric = outcome.resampled.name
        del predictor
    sign = 1 if found[names[0]].prefers_greater else -1
    best, *others = ranked = sorted(names, key=lambda name: -sign * found[name].resampled.value)
    leads = {name: found[best].resampled.lead_over(found[name].resampled, len(names)) for name in others}
    rows = list(_differing({name: each.lines for name, each in found.items()}))
    if output is not None:
        write_predictions((({"cells": _flat(row)}, {}) for row in rows), Path(output), overwrite)
    return {
        "metric": metric,
        "models": [found[name].summary(name) for name in ranked],
        "differences": [{"model": best, "other": name, **lead.as_json()} for name, lead in leads.items()],
        "verdict": " ".join(verdict(best, name, str(metric), lead) for name, lead in leads.items()),
        "rows": rows,
    }


def format_comparison(result: Json) -> list[str]:
    """Lines for a person."""
    width = max(len(each["model"]) for each in result["models"])
    lines = [f"{'':{width}}  {result['metric']}, with its 95% interval"]
    lines += [
        "{model:{width}}  {score:.4f}  ({low:.4f} to {high:.4f})".format(**each, width=width)
        for each in result["models"]
    ]
    lines += ["", result["verdict"]]
    if rows := result["rows"]:
        more = f" These are the first {_SHOWN_ROWS}; --output FILE takes all." * (len(rows) > _SHOWN_ROWS)
        lines += ["", f"The predictions differ on {len(rows)} row{'s' * (len(rows) > 1)}.{more}"]
    for row in rows[:_SHOWN_ROWS]:
        lines += ["", *(f"  {name}: {_cell(value)}" for name, value in _flat(row).items())]
    return lines


class _Outcome:
    """What is kept of an evaluation, without its model."""

    def __init__(self, evaluation: Evaluation, metric: str | None) -> None:
        scorer, self.scores = evaluation.scorer, numbers_of(evaluation.scores)
        if metric and not any(name == metric or name.endswith(f"/{metric}") for name in self.scores):
            known = ", ".join(without_intervals(self.scores))
            raise FinetuneError(f"There is no score {metric!r}. Compare models of one task, by one of: {known}.")
        if scorer.resampled is None:
            raise FinetuneError(
                "Its score has no interval: the rows are too few or all of one group, or the score is not finite. "
                "Give more rows, or another --metric."
            )
        self.resampled: Resampled = scorer.resampled
        self.prefers_greater = scorer.prefers_greater(self.resampled.name)
        self.lines: list[Row] = json.loads(json.dumps(list(evaluation.lines()), default=plain))
        self._kind = type(evaluation.codec)
        self._tokens = scorer.fingerprint() if self.resampled.name == "perplexity" else None

    def check_against(self, name: str, first: "_Outcome") -> None:
        if self._kind is not first._kind:
            raise FinetuneError(f"It is for another task than {name}. Compare models of one task.")
        if self._tokens != first._tokens:
            raise FinetuneError(f"It has other tokens than {name}, so their perplexities do not compare.")
        places = [[line.get("place") for line in each.lines] for each in (self, first)]
        if places[0] != places[1] or self.resampled.groups != first.resampled.groups:
            raise FinetuneError(
                f"It reads other rows or groups of the data than {name}. Give --text-column, --label-column and "
                "any --group-column, so that both read the same."
            )

    def summary(self, name: str) -> Json:
        return {"model": name, "score": self.resampled.value, **self.resampled.interval()._asdict()} | {
            "scores": self.scores
        }


def _checked(models: Sequence[object], data: object) -> list[str]:
    names = [os.fspath(each) for each in models if isinstance(each, str | os.PathLike)]
    if not 2 <= len(set(names)) == len(models):
        raise FinetuneError("compare takes two or more different models, each as a folder or a name on the hub.")
    if any(name == STANDARD_INPUT or is_pipe(name) for name in names_in(data) or ()):
        raise FinetuneError("--data is read once for each model, so it cannot be a pipe. Save it to a file.")
    return names


def _differing(lines: dict[str, list[Row]]) -> Iterator[Row]:
    """For numbers, which nearly always differ, the widest gaps come first."""
    rows = []
    for of_row in zip(*lines.values(), strict=True):
        answers = [each["answer"] if "answer" in _keys(each := line["prediction"]) else each for line in of_row]
        if any(each != answers[0] for each in answers):
            about = {key: value for key, value in of_row[0].items() if key not in _OF_A_PREDICTION}
            gap = max(answers) - min(answers) if all(isinstance(each, float) for each in answers) else 0
            rows.append((gap, about | {"predictions": dict(zip(lines, answers, strict=True))}))
    return (row for _, row in sorted(rows, key=lambda entry: -entry[0]))


def _keys(prediction: object) -> Iterable[str]:
    return prediction if isinstance(prediction, dict) else ()


def _flat(row: Row) -> Row:
    last = {"reference": row["reference"]} | {f"by {name}": each for name, each in row["predictions"].items()}
    return {key: value for key, value in row.items() if key not in ("reference", "predictions")} | last


def _cell(value: object) -> str:
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _LONGEST_CELL)
