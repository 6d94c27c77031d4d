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
from finetune.prediction.base import codec_of, evaluation_of
from finetune.prediction.evaluation import Evaluation, Request
from finetune.prediction.files import check_output, write_predictions
from finetune.prediction.loading import load
from finetune.reading.inputs import STANDARD_INPUT, is_pipe, names_in
from finetune.schema import Json, Metadata, Row
from finetune.scores import numbers_of, without_intervals
from finetune.scoring.intervals import RESAMPLES_TO_COMPARE, Resampled, verdict
from finetune.texts import clipped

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
    request = Request(evaluator, None, count_unknown_labels, gives_details=True, resamples=RESAMPLES_TO_COMPARE)
    found, parts = dict[str, _Outcome](), list(parts)

    def score(name: str, **reading: object) -> None:
        """One model is in memory at a time."""
        logger.info("Scoring %s.", name)
        predictor, first = load(name, parts=parts, **loading), next(iter(found.values()), None)
        saved, wanted = codec_of(predictor).saved, first.resampled.name if first else metric
        saved.update({"metric": wanted} if wanted else {})
        try:
            if first and saved.get("task", first.task) != first.task is not None:
                raise FinetuneError(f"It is for {saved['task']}, and {names[0]} for {first.task}. Give one task's.")
            found[name] = _Outcome(evaluation_of(predictor, data, request, options | reading), wanted, saved)
            found[name].check_against(names[0], found[names[0]])
        except FinetuneError as error:
            raise FinetuneError(f"{name}: {error}") from None

    for name in names:
        score(name)
    grouped = min(found.values(), key=lambda each: each.resampled.groups)
    for name in (name for name in names if found[name].resampled.groups != grouped.resampled.groups):
        logger.info("Another model groups the rows by %r, which is now taken for all.", grouped.group_column)
        score(name, group_column=grouped.group_column)
    if len({each.resampled.groups for each in found.values()}) > 1:
        raise FinetuneError("The models group the rows differently. Give --group-column.")
    metric = grouped.resampled.name
    sign = 1 if found[names[0]].prefers_greater else -1
    best, *others = ranked = sorted(names, key=lambda name: -sign * found[name].resampled.value)
    leads = {name: found[best].resampled.lead_over(found[name].resampled, len(names)) for name in others}
    rows = list(_differing({name: each.lines for name, each in found.items()}))
    if output is not None:
        write_predictions((({"cells": _flat(row)}, {}) for row in rows), Path(output), overwrite)
        logger.info("Wrote the %d rows on which they differ to %s.", len(rows), output)

    def told(name: str) -> str:
        pair = {each: found[each].lines for each in (best, name)}
        if pair[best] and not leads[name].difference and not any(_differing(pair)):
            return f"{best} and {name} cannot be told apart: they predict the same for all {len(pair[best])} rows."
        return verdict(best, name, str(metric), leads[name])

    return {
        "metric": metric,
        "models": [found[name].summary(name) for name in ranked],
        "differences": [{"model": best, "other": name, **lead.as_json()} for name, lead in leads.items()],
        "verdict": "\n".join(map(told, others)),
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
    lines += ["", *result["verdict"].split("\n")]
    if rows := result["rows"]:
        more = f" These are the first {_SHOWN_ROWS}; --output FILE has all." * (len(rows) > _SHOWN_ROWS)
        lines += ["", f"The predictions differ on {len(rows)} row{'s' * (len(rows) > 1)}.{more}"]
    for row in rows[:_SHOWN_ROWS]:
        lines += ["", *(f"  {name}: {_cell(value)}" for name, value in _flat(row).items())]
    return lines


class _Outcome:
    """What is kept of an evaluation, without its model."""

    def __init__(self, evaluation: Evaluation, metric: str | None, saved: Metadata) -> None:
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
        self.task, columns = saved.get("task"), saved.get("columns", {})
        self.group_column = columns.get("group") or columns.get("group_column")
        self._tokens = scorer.fingerprint() if self.resampled.name == "perplexity" else None

    def check_against(self, name: str, first: "_Outcome") -> None:
        if self._tokens != first._tokens:
            raise FinetuneError(f"It has other tokens than {name}, so their perplexities do not compare.")
        places = [[line.get("place") for line in each.lines] for each in (self, first)]
        if places[0] != places[1]:
            raise FinetuneError(f"It reads other rows of the data than {name}. Give --text-column and --label-column.")

    def summary(self, name: str) -> Json:
        return {"model": name, "score": self.resampled.value, **self.resampled.interval()._asdict()} | {
            "scores": self.scores
        }


def _checked(models: Sequence[object], data: object) -> list[str]:
    names = [os.fspath(each) for each in models if isinstance(each, str | os.PathLike)]
    if not 2 <= len(set(map(os.path.normpath, names))) == len(models):
        raise FinetuneError("compare takes two or more different models, as separate arguments: folders or hub names.")
    if any(name == STANDARD_INPUT or is_pipe(name) for name in names_in(data) or ()):
        raise FinetuneError("--data is read once for each model, so it cannot be a pipe. Save it to a file.")
    return names


def _differing(lines: dict[str, list[Row]]) -> Iterator[Row]:
    """For numbers, which nearly always differ, the widest gaps come first."""
    rows, references = [], [[line["reference"] for line in each] for each in lines.values()]
    spells_otherwise = any(each != references[0] for each in references)
    for of_row in zip(*lines.values(), strict=True):
        answers = [each["answer"] if "answer" in _keys(each := line["prediction"]) else each for line in of_row]
        # Models that spell a label in other cases have each read the reference in theirs.
        keys = [str(each).casefold() for each in answers] if spells_otherwise else answers
        if any(each != keys[0] for each in keys):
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
    value = f"{value:.4g}" if isinstance(value, float) else value
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _LONGEST_CELL)
