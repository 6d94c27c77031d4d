"""The geometry of a line chart. The template turns it into SVG."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from statistics import fmean, median
from typing import NamedTuple

from finetune.reports.records import Series
from finetune.reports.wording import number
from finetune.texts import spread

COLOURS = 8

_WIDTH, _HEIGHT = 520, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 506, 22, 214
_LETTER_WIDTH = 7.5
_MOST_POINTS, _MOST_DOTS, _FEWEST_TO_SMOOTH = 220, 40, 30
_SPIKE = 50  # times the median, beyond which a linear axis would hide the rest
_LARGEST = 1e300  # differences of larger values overflow

Point = tuple[float, float]


class Line(NamedTuple):
    name: str
    series: Series
    colour: int
    is_noisy: bool = False  # then it is drawn faintly, under its moving average
    has_dots: bool = False
    saved_step: int | None = None


class Marks(NamedTuple):
    last_step: int
    saved_step: int | None = None
    saved_as: str = ""
    resumes: Sequence[int] = ()


class Dot(NamedTuple):
    x: float
    y: float
    tip: str
    is_saved: bool


class Curve(NamedTuple):
    name: str
    colour: int
    path: str
    faint_path: str
    dots: list[Dot]


class Rule(NamedTuple):
    x: float
    kind: str
    label: str
    anchor: str


@dataclass
class Chart:
    title: str
    notes: list[str]
    curves: list[Curve]
    rules: list[Rule]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_name: str = "step"

    width, height, left, right, top, bottom = _WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM


def chart(title: str, lines: Sequence[Line], marks: Marks, shows_noise: bool = True) -> Chart | None:
    """None where there are no lines."""
    if not lines:
        return None
    solid = [_smoothed(line.series) if _is_smoothed(line) else _thinned(line.series) for line in lines]
    faint = [_thinned(line.series) if _is_smoothed(line) and shows_noise else [] for line in lines]
    values = [value for points in (*solid, *faint) for _, value in points if _is_drawable(value)]
    y_of, y_ticks, is_logarithmic = _value_axis(values)
    last = max(marks.last_step, 1)

    def x_of(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last, 1)

    def path(points: list[Point]) -> str:
        runs = (run for is_drawn, run in groupby(points, lambda point: _is_drawable(point[1])) if is_drawn)
        # The closing h0 makes a point between two gaps visible.
        return "".join("M" + " ".join(f"{x_of(step):g},{y_of(value):g}" for step, value in run) + "h0" for run in runs)

    def dots(line: Line) -> list[Dot]:
        steps, count = line.series.steps, len(line.series.steps)
        wanted = range(count) if count <= (_MOST_DOTS if line.has_dots else 1) else []
        if not wanted and line.saved_step is not None and line.saved_step in steps:
            wanted = [steps.index(line.saved_step)]
        return [
            Dot(x_of(step), y_of(value), f"{line.name}, step {step:,}: {number(value)}", step == line.saved_step)
            for step, value in ((steps[place], line.series.values[place]) for place in wanted)
            if _is_drawable(value)
        ]

    missing = sum(sum(map(math.isnan, line.series.values)) for line in lines)
    notes = ["log scale"] * is_logarithmic + [f"{missing:,} not finite"] * bool(missing)
    curves = [
        Curve(line.name, line.colour % COLOURS, path(points), path(noise), dots(line))
        for line, points, noise in zip(lines, solid, faint, strict=True)
    ]
    stride = max(int(_round_interval(last / 6)), 1)
    x_ticks = [(x_of(step), _short(step, stride)) for step in range(0, last + 1, stride)]
    return Chart(title, notes, curves, _rules(marks, x_of), x_ticks, y_ticks)


def chart_of_shares(title: str, x_name: str, lines: Mapping[str, Sequence[Point]]) -> Chart:
    """From 0 to 1 across. Only the first line has dots."""
    y_of, y_ticks, _ = _value_axis([1.0, min(0.9, *(y for points in lines.values() for _, y in points))])

    def x_of(share: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    curves = []
    for colour, (name, points) in enumerate(lines.items()):
        path = "M" + " ".join(f"{x_of(x):g},{y_of(y):g}" for x, y in points)
        dotted = () if colour else spread(points, _MOST_DOTS)
        dots = [Dot(x_of(x), y_of(y), f"{x_name} {x:.3f}: {y:.3f}", False) for x, y in dotted]
        curves.append(Curve(name, colour, path, "", dots))
    return Chart(title, [], curves, [], [(x_of(tick / 5), f"{tick / 5:g}") for tick in range(6)], y_ticks, x_name)


def _is_drawable(value: float) -> bool:
    return abs(value) < _LARGEST


def _is_smoothed(line: Line) -> bool:
    return line.is_noisy and len(line.series.steps) >= _FEWEST_TO_SMOOTH


def _buckets(series: Series, most: int) -> Iterable[tuple[int, list[Point]]]:
    """The first step of each stretch, and its points that can be drawn."""
    size = -(-len(series.steps) // most)
    for start in range(0, len(series.steps), size):
        points = zip(series.steps[start : start + size], series.values[start : start + size], strict=True)
        yield series.steps[start], [point for point in points if _is_drawable(point[1])]


def _thinned(series: Series) -> list[Point]:
    """The lowest and highest point of each stretch, so that no spike is lost."""
    kept: list[Point] = []
    for first, points in _buckets(series, _MOST_POINTS):
        by_value = sorted(points, key=lambda point: point[1])
        kept += sorted({by_value[0], by_value[-1]}) if points else [(first, math.nan)]
    return kept


def _smoothed(series: Series) -> list[Point]:
    """Centred, and narrower towards the ends, so that it neither lags nor stops short."""
    buckets = list(_buckets(series, _MOST_POINTS))
    means = [(fmean(x for x, _ in each), fmean(y for _, y in each)) if each else (x, math.nan) for x, each in buckets]
    smooth: list[Point] = []
    for place, (step, value) in enumerate(means):
        reach = min(max(len(means) // 40, 2), place)
        near = [y for _, y in means[place - reach : place + reach + 1] if _is_drawable(y)]
        smooth.append((step, fmean(near) if _is_drawable(value) else value))
    return smooth


def _value_axis(values: list[float]) -> tuple[Callable[[float], float], list[tuple[float, str]], bool]:
    low, high = min(values, default=0.0), max(values, default=1.0)
    is_logarithmic = low > 0 and high > _SPIKE * median(values)
    if is_logarithmic:
        low, high = math.log10(low), math.log10(high)
    elif high - low <= max(abs(high) * 1e-6, 1e-30):
        room = max(abs(high) / 10, 1e-30) if high else 1.0
        low, high = low - room * bool(low), high + room
    interval = _round_interval((high - low) / 5)
    interval = max(interval, 1) if is_logarithmic else interval
    first, last = math.floor(low / interval + 1e-9), math.ceil(high / interval - 1e-9)

    def place_of(position: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (position / interval - first) / (last - first), 1)

    positions = [tick * interval for tick in range(first, last + 1)]
    if is_logarithmic:
        powers = [(place_of(each), f"{10.0**each:g}" if abs(each) < 4 else f"1e{each:g}") for each in positions]
        return lambda value: place_of(math.log10(value)), powers, True
    return place_of, [(place_of(each), _short(each, interval)) for each in positions], False


def _round_interval(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _short(value: float, interval: float) -> str:
    """With the digits that tell it from the next tick."""
    if not value:
        return "0"
    for size, unit in ((1e9, ""), (1e6, "M"), (1e3, "k")):
        if interval >= size:
            return f"{value / size:g}{unit}" if unit else f"{value:.3g}".replace("e+", "e")
    if abs(value) < 0.01 and interval < 1e-3:
        mantissa, _, exponent = f"{value:.3e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.{next(digits for digits in count() if interval * 10**digits > 0.999)}f}"


def _rules(marks: Marks, x_of: Callable[[float], float]) -> list[Rule]:
    """A label that would run into an earlier one is left out."""
    wanted = [] if marks.saved_step is None else [(marks.saved_step, "saved", f"{marks.saved_as} {marks.saved_step:,}")]
    wanted += [(step, "resume", "resumed") for step in marks.resumes if step <= marks.last_step]
    rules: dict[tuple[str, int], Rule] = {}
    for step, kind, label in wanted:
        x = x_of(step)
        anchor = "end" if x > _RIGHT - 24 else "middle"
        is_crowded = any(_overlap(Rule(x, kind, label, anchor), rule) for rule in rules.values() if rule.label)
        rules.setdefault((kind, round(x / 3)), Rule(x, kind, "" if is_crowded else label, anchor))
    return list(rules.values())


def _overlap(first: Rule, second: Rule) -> bool:
    widths = [len(rule.label) * _LETTER_WIDTH for rule in (first, second)]
    middles = [rule.x - width / 2 * (rule.anchor == "end") for rule, width in zip((first, second), widths, strict=True)]
    return abs(middles[0] - middles[1]) < sum(widths) / 2
