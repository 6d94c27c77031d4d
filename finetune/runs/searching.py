"""`finetune search`: trials with other options on the same rows. The best one's model is the run's."""

import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial

from finetune.errors import FinetuneError, Paused
from finetune.model.pretrained import read_config
from finetune.model.sequential import Model
from finetune.model.upstream import pretrained_location
from finetune.notices import logger, recording
from finetune.reports import write_search_page
from finetune.reports.searches import options_text, trial_rows
from finetune.run_files import (
    COMPARISON,
    FOLDS,
    OF_FOLDS,
    REPORT_DATA,
    SEARCH,
    TEST_SCORES,
    Folds,
    SavedScores,
    Search,
    Trial,
    read_object,
    read_record,
)
from finetune.runs.children import Parent, parent_run
from finetune.runs.folds import trained
from finetune.runs.one_run import with_test_scores
from finetune.runs.splits import Splits, read
from finetune.runs.suggesting import Suggester, count_points, import_optuna, usual_space
from finetune.runtime.processes import choose_device
from finetune.schema import Json, Result, Scores, State
from finetune.scores import format_scores, numbers_of
from finetune.scoring.intervals import Resampled, verdict
from finetune.settings.options import RunSettings, flag
from finetune.settings.search_space import OF_THE_DATA
from finetune.settings.times import format_duration, parse_duration
from finetune.storage import winners
from finetune.tracking.report_file import write_report
from finetune.trainer.trainer import Caller
from finetune.training.callbacks import Callback, Run
from finetune.training.loop import Loop

_USUAL_TRIALS, _RESAMPLES = 10, 50


def search_for_best(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    assert settings.search is not None
    _check(settings, splits, settings.search["space"])
    with parent_run(settings, splits, caller, (SEARCH, COMPARISON, *OF_FOLDS)) as parent:
        search = _Search(parent, splits)
        try:
            while (options := search.next_options()) is not None and search.try_out(options):
                pass
        except Paused:
            parent.runtime.on_main(partial(search.publish, is_over=False))
            parent.store.push()
            raise
        result = parent.runtime.on_main(search.conclude)
        parent.store.push()
        return result


class TrialWatch(Callback):
    """Ends a trial that cannot win, and keeps what the search needs to know of it."""

    def __init__(self, is_hopeless: Callable[[list[list[float]]], bool], to_beat: float | None) -> None:
        self._is_hopeless, self._to_beat = is_hopeless, to_beat
        self.found: State = {"curve": [], "ending": "finished", "resampled": None}

    def follow(self, loop: Loop) -> None:
        self._loop = loop
        assert loop.judge.scorer is not None
        loop.judge.scorer.resample_at_least(_RESAMPLES)

    def on_evaluation_end(self, run: Run, scores: Scores) -> None:
        selection, scorer = self._loop.judge.selection, self._loop.judge.scorer
        if selection.saved_step == run.step and scorer is not None:
            self.found["resampled"] = scorer.resampled and scorer.resampled._asdict()
        if not math.isfinite(score := selection.deciding_score(scores)):
            return
        self.found["curve"].append([run.progress, score])
        if self._loop.progress.is_about_to_join:  # this is its final score, and only a winner needs the rest
            if self._to_beat is not None and (score if selection.prefers_greater else -score) <= self._to_beat:
                self._end(run, "stopped at its score")
        elif run.step and not self._loop.is_finished() and self._is_hopeless(self.found["curve"]):
            self._end(run, "pruned")

    def state_dict(self) -> State:
        return self.found

    def load_state_dict(self, state: State) -> None:
        self.found = state

    def _end(self, run: Run, ending: str) -> None:
        self.found["ending"] = ending
        run.end_run()


class _Search:
    def __init__(self, parent: Parent, splits: Splits) -> None:
        self._parent, self._splits, self._given = parent, splits, parent.settings.search or {}
        saved = parent.runtime.on_main(partial(read_record, parent.path / SEARCH, Search))
        self._told = Search(trials=[], seconds=0.0, space=self._given["space"], sign=1, first={}) | saved
        self._trials = self._told["trials"]
        self._spent_before, self._began = self._told["seconds"], parent.caller.launched_at or time.time()
        parent.runtime.on_main(self._tidy)

    def next_options(self) -> Json | None:
        if not self._trials:
            return {}
        if len(self._trials) >= self._most_trials() or self._parent.runtime.on_main(self._seconds_left) <= 0:
            return None
        if (options := self._suggester().next_options(self._told["first"])) is None:
            logger.info("Every combination of the given values has been tried.")
        return options

    def try_out(self, options: Json) -> bool:
        """False if the time ran out on it."""
        parent, number, most = self._parent, len(self._trials) + 1, self._most_trials()
        child, left = f"trials/{number}", parent.runtime.on_main(self._seconds_left)
        of_all = f"{number}/{most:.0f}" if most < math.inf else str(number)
        time_left = f" {format_duration(left)} of the time is left." if left < math.inf else ""
        watch = TrialWatch(
            self._suggester().is_hopeless, self._told["sign"] * self._best["score"] if self._trials else None
        )
        trial = Trial(number=number, options=options, score=math.nan, curve=[], ending="failed", resampled=None)
        try:
            parent.pause_if_asked()
            logger.info("Trial %s: %s.%s", of_all, options_text(options), time_left)
            limit = parent.runtime.on_main(
                lambda: None if left == math.inf else f"{time.time() - self._began + left:.3f}s"
            )
            settings = parent.settings_of(child, **options, time_limit=limit, keep_checkpoints=1)
            result = parent.train(child, settings, partial(self._train, options, watch, f"trial {of_all}  "))
            trial = parent.runtime.on_main(partial(self._outcome, trial, child, result, watch))
        except Paused:
            if not self._trials or not self._is_out_of_time():
                raise
            logger.info("The time is up, so trial %d is left unfinished.", number)
            parent.runtime.on_main(partial(parent.remove, child))
            self._spent_before += left
            return False
        except FinetuneError as error:
            if not self._trials or isinstance(error.__cause__, OSError):  # a full disk is no fault of its options
                raise
            logger.warning("Trial %d failed, and the search goes on: %s", number, error)
        self._told = parent.runtime.on_main(partial(self._record, trial, child))
        self._trials = self._told["trials"]
        parent.store.push()
        return True

    def publish(self, is_over: bool) -> None:
        """On the main process, like all that follows."""
        parent = self._parent
        if not self._trials:
            return
        self._save(verdict=self._verdict())
        parent.write(
            REPORT_DATA, read_object(parent.path / REPORT_DATA) | {"ending": "finished" if is_over else "paused"}
        )
        parent.store.folder.claim(parent.path / COMPARISON)
        write_search_page(parent.path, self._told)
        write_report(parent.path)

    def conclude(self) -> Result:
        parent, best = self._parent, self._best
        parent.remove(f"trials/{len(self._trials) + 1}")  # begun under a larger budget
        winners.show_best(parent.path)
        self.publish(is_over=True)
        lines = ("  ".join(row) for row in trial_rows(self._told))
        logger.info("The trials, by %s:\n%s\n%s", self._told["metric"], "\n".join(lines), self._told["verdict"])
        logger.info("%s holds the model of trial %d, and the page %s.", parent.path, best["number"], COMPARISON)
        result = Result(output=parent.path, **self._told["result"])
        tested = read_record(parent.path / TEST_SCORES, SavedScores)
        if parent.settings.test is None or tested.get("file") == parent.settings.test:
            return dataclasses.replace(result, test_scores=numbers_of(tested.get("scores", {})))
        model = Model.load(parent.path).to(choose_device(parent.settings.device))
        return with_test_scores(result, model, parent.settings, self._splits_for(best["options"]))

    @property
    def _best(self) -> Trial:
        return self._trials[self._told["best"] - 1]

    def _most_trials(self) -> float:
        usual = _USUAL_TRIALS if self._given["time_limit"] is None else math.inf
        return min(
            self._given["trials"] or usual, count_points(self._told["space"]) + 1 if self._told["space"] else math.inf
        )

    def _seconds_left(self) -> float:
        limit = self._given["time_limit"]
        return math.inf if limit is None else parse_duration(limit) - self._spent_before - (time.time() - self._began)

    def _is_out_of_time(self) -> bool:
        """And not paused for another reason. A trial pauses a little early, to leave time for its checkpoint."""
        loop, parent = self._parent.loop, self._parent
        is_signalled = loop is None or any(parent.runtime.gather(loop.interruption.was_signalled()))
        is_ours = loop is not None and time.time() + self._seconds_left() <= loop.interruption.deadline + 1
        return not is_signalled and parent.runtime.on_main(lambda: is_ours)

    def _suggester(self) -> Suggester:
        return Suggester(self._told["space"], self._trials, self._told["sign"], self._parent.settings.seed)

    def _splits_for(self, options: Json) -> Splits:
        return _read_with(self._parent.settings, self._splits, options)

    def _train(self, options: Json, watch: TrialWatch, stage: str, settings: RunSettings, caller: Caller) -> Result:
        on_start = caller.on_start

        def follow(loop: Loop) -> None:
            assert on_start is not None
            on_start(loop)
            if not settings.folds:
                watch.follow(loop)

        caller = dataclasses.replace(caller, stage=stage, on_start=follow, callbacks=[] if settings.folds else [watch])
        return trained(settings, self._splits_for(options).without_test(), caller)

    def _outcome(self, trial: Trial, child: str, result: Result, watch: TrialWatch) -> Trial:
        parent, told = self._parent, self._told
        assert parent.loop is not None
        folds = read_record(parent.path / child / FOLDS, Folds)
        if folds:
            metric, sign = folds["metric"], 1 if folds["prefers_greater"] else -1
            found: State = {"ending": "finished", "resampled": folds.get("resampled")}
        else:
            selection, found = parent.loop.judge.selection, watch.found
            metric, sign = str(selection.metric), 1 if selection.prefers_greater else -1
        scores = folds["scores"] if folds else result.scores
        if not math.isfinite(score := scores.get(metric, math.nan)):
            raise FinetuneError(f"It gave no finite {metric}. Check the data, or choose another --metric.")
        if not self._trials:
            first = read_object(parent.path / child / REPORT_DATA).get("settings", {})
            space = told["space"] or usual_space(first, self._given["given"])
            told.update({"metric": metric, "sign": sign, "space": space, "first": {k: first.get(k) for k in space}})
        if found["ending"] == "finished" and (not self._trials or sign * (score - self._best["score"]) > 0):
            winners.promote(parent.path / child, parent.path)
            told.update({"best": trial["number"], "result": {k: v for k, v in vars(result).items() if k != "output"}})
        shown = format_scores({name: value for name, value in numbers_of(scores).items() if name.startswith(metric)})
        best = "It is the best so far" if told["best"] == trial["number"] else f"Trial {told['best']} is still the best"
        logger.info("Trial %d, %s: %s. %s.", trial["number"], found["ending"], shown, best)
        return Trial(**{**trial, **found, "score": score})  # type: ignore[typeddict-item]

    def _record(self, trial: Trial, child: str) -> Search:
        self._trials.append(trial)
        self._save()
        self._tidy()
        self.publish(is_over=False)
        return self._told

    def _save(self, **more: str) -> None:
        self._told["seconds"] = self._spent_before + time.time() - self._began
        self._told.update(more)  # type: ignore[typeddict-item]
        self._parent.write(SEARCH, dict(self._told))

    def _tidy(self) -> None:
        """Of a finished trial, only the records stay."""
        for child in (f"trials/{each['number']}" for each in self._trials):
            if winners.keep_records_only(self._parent.path / child, self._parent.store.folder):
                self._parent.forget_mirror(child)

    def _verdict(self) -> str:
        best, sign, metric = self._best, self._told["sign"], self._told["metric"]
        rivals = [each for each in self._trials if each["ending"] != "failed"]
        others = sorted(
            (each for each in rivals if each is not best and each["ending"] != "pruned"),
            key=lambda each: -sign * each["score"],
        )
        sentences = [f"The best is trial {best['number']}: {options_text(best['options'])}."]
        for other in {each["number"]: each for each in (*others[:1], self._trials[0]) if each is not best}.values():
            ours, theirs = (each["resampled"] and Resampled(**each["resampled"]) for each in (best, other))
            name = f"trial {other['number']}" + " (the defaults)" * (other["number"] == 1)
            if ours and theirs and (ours.groups, len(ours.without)) == (theirs.groups, len(theirs.without)):
                sentences.append(verdict(f"Trial {best['number']}", name, metric, ours.lead_over(theirs, len(rivals))))
            else:
                sentences.append(f"Whether its lead over {name} is within noise cannot be told from this score.")
        return " ".join(sentences)


def _check(settings: RunSettings, splits: Splits, space: Json) -> None:
    """What would fail in a late trial fails now."""
    import_optuna()
    (data,) = splits.heads.values()
    if not (data.dev or settings.folds):
        raise FinetuneError("A search needs rows to score its trials on. Give --dev or --folds, or hold some out.")
    for model in space.get("model", ()):
        read_config(pretrained_location(model, verify=False))
    for name in space.keys() & OF_THE_DATA:
        others = (_read_with(settings, splits, {name: value}) for value in space[name])
        if len({_scored_places(settings, each) for each in others}) > 1:
            raise FinetuneError(
                f"Each value of {flag(name)} would be scored on other rows. Give --dev, and no --folds."
            )


def _scored_places(settings: RunSettings, splits: Splits) -> tuple[str, ...]:
    """In the training file."""
    (data,) = splits.heads.values()
    held = data.dev if data.is_held_out and isinstance(data.dev, list) else []
    return tuple(row["origin"] for row in (data.training.rows if settings.folds else held))


def _read_with(settings: RunSettings, splits: Splits, options: Json) -> Splits:
    """The seed of the hold-out stays, whichever a trial has."""
    if not (changes := {name: options[name] for name in OF_THE_DATA if name in options}):
        return splits
    with recording() as notices:
        found = read(RunSettings.of(settings.part(RunSettings) | changes))
    for notice in notices:
        if notice.levelname == "WARNING":
            logger.handle(notice)
    return found
