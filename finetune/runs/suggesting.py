"""Optuna's part in a search. The study is built anew from the finished trials, so resuming changes nothing."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from finetune.errors import FinetuneError
from finetune.run_files import Trial
from finetune.runtime.randomness import derive_seed
from finetune.schema import Json
from finetune.settings.search_space import with_lora_options

_RANDOM_TRIALS, _TRIALS_BEFORE_PRUNING = 4, 2
_DRAWS = 10  # for options that no trial has had
_LOG_FROM = 8  # times the lower end
_PARTS_OF_A_RUN, _PARTS_BEFORE_PRUNING = 10, 3


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise FinetuneError('finetune search needs Optuna: pip install ".[search]", or pip install optuna') from None
    return optuna


def usual_space(chosen: Json, given: Sequence[str]) -> Json:
    """Around what the first trial has `chosen` for itself, without the options that are `given`."""
    rate, epochs, size = (chosen.get(name) for name in ("lr", "epochs", "batch_size"))
    rate = chosen.get("head_lr") if chosen.get("freeze_upstream") else rate
    space: Json = {"weight_decay": [0.0, 0.01, 0.1]}
    space |= {"lr": {"low": rate / 4, "high": rate * 4}} if rate else {}
    space |= {"batch_size": sorted({max(size // 2, 1), size, 2 * size})} if size else {}
    if epochs and "max_steps" not in given:
        space["epochs"] = sorted({max(math.ceil(epochs / 2), 2), epochs, math.ceil(epochs * 1.5), 2 * epochs})
    return {name: values for name, values in space.items() if name not in given}


def count_points(space: Json) -> float:
    return math.prod(len(_points(each)) if _points(each) else math.inf for each in space.values())


class Suggester:
    """`sign` makes a greater score better."""

    def __init__(self, space: Json, trials: Sequence[Trial], sign: int, seed: int) -> None:
        self._optuna, self._space, self._trials, self._sign, self._seed = import_optuna(), space, trials, sign, seed
        self._distributions = {name: self._distribution(values) for name, values in space.items()}

    def next_options(self, first: Json) -> Json | None:
        """None when all have been tried. `first` has the values that the first trial chose for itself."""
        used: Callable[[Json], Json] = with_lora_options if "lora" in self._space else dict
        tried = [used({name: first.get(name) for name in self._space})]
        tried += [each["options"] for each in self._trials]
        return next((each for each in map(used, self._candidates()) if each not in tried), None)

    def is_hopeless(self, curve: Sequence[Sequence[float]]) -> bool:
        """`curve` has the share of the run and the score at each evaluation so far."""
        with self._study(0) as study:
            trial = study.ask()
            for part, value in self._by_part(curve).items():
                trial.report(value, part)
            return bool(trial.should_prune())

    def _candidates(self) -> Iterator[Json]:
        for draw in range(_DRAWS):
            with self._study(draw) as study:
                found = study.ask(self._distributions).params
            yield {name: self._value(name, each) for name, each in found.items()}
        if count_points(self._space) < math.inf:
            for values in itertools.product(*map(_points, self._space.values())):
                yield dict(zip(self._space, values, strict=True))

    @contextmanager
    def _study(self, draw: int) -> Iterator[Any]:
        optuna, seed = self._optuna, derive_seed(self._seed, "search", len(self._trials), draw) % 2**32
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            study = optuna.create_study(
                direction="maximize",
                sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed),
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING, _PARTS_BEFORE_PRUNING),
            )
            study.add_trials(map(self._frozen, self._trials))
            yield study
        finally:
            optuna.logging.set_verbosity(verbosity)

    def _frozen(self, trial: Trial) -> Any:
        states, options = self._optuna.trial.TrialState, trial["options"]
        state = {"pruned": states.PRUNED, "failed": states.PRUNED}.get(trial["ending"], states.COMPLETE)
        return self._optuna.trial.create_trial(
            state=state,
            value=self._sign * trial["score"] if state == states.COMPLETE else None,
            params={name: self._parameter(name, value) for name, value in options.items()},
            distributions={name: self._distributions[name] for name in options},
            intermediate_values=self._by_part(trial["curve"]),
        )

    def _by_part(self, curve: Sequence[Sequence[float]]) -> dict[int, float]:
        """Trials differ in length, so they are compared at the same share of it, each by its latest score."""
        found = {round(share * _PARTS_OF_A_RUN): self._sign * score for share, score in curve}
        parts = range(min(found, default=0), max(found, default=-1) + 1)
        return {part: found[max(each for each in found if each <= part)] for part in parts}

    def _distribution(self, values: list | Json) -> Any:
        """A list is searched by its places, since Optuna takes no lists as choices."""
        kinds = self._optuna.distributions
        if isinstance(values, list):
            return kinds.CategoricalDistribution(range(len(values)))
        low, high = values["low"], values["high"]
        kind = kinds.IntDistribution if isinstance(low, int) else kinds.FloatDistribution
        return kind(low, high, log=low > 0 and high >= _LOG_FROM * low)

    def _value(self, name: str, parameter: Any) -> object:
        if isinstance(values := self._space[name], list):
            return values[parameter]
        return (
            parameter
            if isinstance(parameter, int)
            else min(max(float(f"{parameter:.3g}"), values["low"]), values["high"])
        )

    def _parameter(self, name: str, value: object) -> object:
        return values.index(value) if isinstance(values := self._space[name], list) else value


def _points(values: list | Json) -> Sequence[object]:
    """Empty for a range of fractions."""
    if isinstance(values, list):
        return values
    return range(values["low"], values["high"] + 1) if isinstance(values["low"], int) else ()
