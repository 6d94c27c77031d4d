"""How far a model's scores can be trusted, as its calibration tells."""

from typing import NamedTuple

from finetune.reports.charts import Chart, chart_of_shares
from finetune.reports.records import RunRecord
from finetune.schema import Calibration


class Trust(NamedTuple):
    head: str
    note: str
    charts: list[Chart]


def trust_of(run: RunRecord) -> list[Trust]:
    calibrations = ((head, each) for head, each in run.calibrations.items() if each["thresholds"])
    return [Trust(head, _note(each, run), _charts(each)) for head, each in calibrations]


def _note(calibration: Calibration, run: RunRecord) -> str:
    rows = "training rows, out of fold" if run.folds or "start" in calibration else "dev rows"
    whose = ", by the model at the start of training" * ("start" in calibration)
    return (
        f"From {calibration['rows']:,} {rows}{whose}. On the left, answers of like scores and how often they are "
        "right. On the right, the precision if only the surest answers are given, and what --min-precision promises."
    )


def _charts(calibration: Calibration) -> list[Chart]:
    reliability = [(score, right) for score, right in calibration["reliability"]]
    thresholds = calibration["thresholds"]
    measured = [(coverage, precision) for _, precision, coverage, _ in thresholds]
    floor = thresholds[-1][3]  # the surest few alone promise little, and would stretch the axis
    promised = [(coverage, promise) for _, _, coverage, promise in thresholds if promise >= floor]
    return [
        chart_of_shares("Reliability", "score", {"share right": reliability, "ideal": [(0, 0), (1, 1)]}),
        chart_of_shares("Precision against coverage", "coverage", {"precision": measured, "promised": promised}),
    ]
