"""Which of a run's numbers share a chart."""

from collections import defaultdict
from collections.abc import Sequence

from finetune.reports.charts import COLOURS, Chart, Line, Marks, chart
from finetune.reports.records import RunRecord, Series
from finetune.scores import without_intervals
from finetune.texts import spread

_TRAIN, _DEV = 0, 1  # colours
_MOST_RATES, _MOST_OTHERS = 4, 24


def run_charts(run: RunRecord) -> tuple[list[Chart], list[Chart]]:
    """The main charts, and those of all other scores. A score has a line for each dev set or head."""
    marks = Marks(run.last_step, run.saved_step, run.saved_as, run.resumes)
    lines: dict[str, list[Line]] = defaultdict(list)
    for name, series in run.series.items():
        if name.startswith("loss_train/"):
            lines["loss"].append(Line(f"optimizer {name.partition('/')[2]}", series, 2 + len(lines["loss"]), True))
        elif name.endswith("_train"):
            lines[name.removesuffix("_train")].append(Line("train", series, _TRAIN, is_noisy=True))
    colours: dict[str, int] = {}
    for name, series in dev_series(run).items():
        part, _, metric = name.rpartition("/")
        colour = colours.setdefault(part, _DEV + len(colours))
        lines[metric].append(Line(part or "dev", series, colour, has_dots=True, saved_step=run.saved_step))
    deciding = (run.metric or "").rpartition("/")[2]
    norms = [Line("before clipping", run.series["grad_norm"], _TRAIN, True)] if "grad_norm" in run.series else []
    main = [
        chart("Loss", lines.pop("loss", [])[:COLOURS], marks),
        chart(f"Dev {deciding}", lines.pop(deciding, [])[:COLOURS], marks),
        chart("Learning rate", _rates(run), marks),
        chart("Gradient norm", norms, marks),
    ]
    others = [chart(name, each[:COLOURS], marks) for name, each in list(lines.items())[:_MOST_OTHERS]]
    return list(filter(None, main)), list(filter(None, others))


def comparison_charts(runs: Sequence[RunRecord], names: Sequence[str]) -> list[Chart]:
    marks = Marks(max(run.last_step for run in runs))

    def of_steps(title: str, key: str, is_noisy: bool) -> Chart | None:
        found = ((colour, run.series[key]) for colour, run in enumerate(runs) if key in run.series)
        return chart(title, [Line(names[i], series, i, is_noisy) for i, series in found], marks, shows_noise=False)

    def of_evaluations(metric: str) -> Chart | None:
        found = ((colour, run, dev_series(run).get(metric)) for colour, run in enumerate(runs))
        lines = [Line(names[i], series, i, False, True, run.dev_step) for i, run, series in found if series]
        return chart(f"Dev {metric}", lines, marks)

    metrics = dict.fromkeys([*(run.metric for run in runs if run.metric), "loss"])
    rest = [of_steps("Training loss", "loss_train", True), of_steps("Learning rate", "lr", False)]
    return list(filter(None, [*map(of_evaluations, metrics), *rest]))


def dev_series(run: RunRecord) -> dict[str, Series]:
    """By the scores' own names."""
    names = (name for name in run.series if name == "loss_dev" or (name.startswith("eval_") and name.endswith("_dev")))
    return without_intervals({name.removeprefix("eval_").removesuffix("_dev"): run.series[name] for name in names})


def _rates(run: RunRecord) -> list[Line]:
    """Groups that differ only in weight decay have one curve."""
    groups: dict[bytes, tuple[str, Series]] = {}
    for name in [name for name in run.series if name.startswith("lr/")] or run.series.keys() & {"lr"}:
        groups.setdefault(run.series[name].values.tobytes(), (name.removeprefix("lr/"), run.series[name]))
    distinct = list(groups.values())
    chosen = spread(distinct[:-1], _MOST_RATES - 1) + distinct[-1:]  # the last is the head's
    return [Line(name, series, colour + bool(colour)) for colour, (name, series) in enumerate(chosen)]
