"""`finetune search`: trials with other options on the same rows. The best one's model is the run's."""

import dataclasses
import math
import time
from functools import partial

from finetune.digest import digest
from finetune.errors import FinetuneError, Paused, brief
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.reports import write_search_page
from finetune.reports.searches import options_text, space_text, trial_rows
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
    has_finished,
    read_object,
    read_record,
)
from finetune.runs.children import Parent, parent_run
from finetune.runs.folds import trained
from finetune.runs.one_run import with_test_scores
from finetune.runs.search_data import check_search, read_with
from finetune.runs.splits import Splits
from finetune.runs.suggesting import Suggester, count_points, usual_space
from finetune.runs.trial_watch import TrialWatch
from finetune.runtime.processes import choose_device
from finetune.schema import Json, Result, State
from finetune.scores import format_scores, numbers_of
from finetune.scoring.intervals import Resampled, verdict
from finetune.settings.options import RunSettings
from finetune.settings.times import format_duration, parse_duration
from finetune.storage import winners
from finetune.tasks.codec import without
from finetune.tracking.report_file import write_report
from finetune.trainer.trainer import Caller
from finetune.training.loop import Loop

_USUAL_TRIALS = 10


def search_for_best(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    assert settings.search is not None
    check_search(settings, splits, settings.search["space"])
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


class _Search:
    def __init__(self, parent: Parent, splits: Splits) -> None:
        self._parent, self._splits, self._given = parent, splits, parent.settings.search or {}
        saved = parent.runtime.on_main(partial(read_record, parent.path / SEARCH, Search))
        self._told = Search(trials=[], seconds=0.0, space=self._given["space"], sign=1, first={}) | saved
        self._trials = self._told["trials"]
        self._spent_before, self._began = self._told["seconds"], parent.caller.launched_at or time.time()
        parent.runtime.on_main(self._tidy)
        if self._told["space"]:
            logger.info("Searching: %s.", space_text(self._told["space"]))

    def next_options(self) -> Json | None:
        if not self._trials:
            return {}
        parent, options = self._parent, self._suggester().next_options(self._told["first"])
        if parent.runtime.on_main(partial(has_finished, parent.path / f"trials/{len(self._trials) + 1}")):
            return options  # a kill came before it was recorded, and its model may be the run's already
        if options is None:
            logger.info("Every combination of the given values has been tried.")
        elif len(self._trials) >= self._most_trials():
            logger.info("That was the last trial. For more, resume with a larger --trials.")
        elif parent.runtime.on_main(self._seconds_left) <= 0:
            logger.info("The time is used up. For more trials, resume with a larger --time-limit.")
        else:
            return options
        return None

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
            logger.info("The time is up, so trial %d is dropped.", number)
            parent.runtime.on_main(partial(parent.remove, child))
            self._spent_before += max(self._seconds_left(), 0)  # so that a resume does not begin it again
            return False
        except Exception as error:
            if not self._trials or isinstance(error.__cause__ or error, OSError):  # such as a full disk
                raise
            cause = str(error) if isinstance(error, FinetuneError) else brief(error)
            if parent.runtime.processes > 1:  # the others may be waiting in a step
                raise FinetuneError(
                    f"Trial {number} failed: {cause} With several processes that ends the search. Resume it with "
                    f"--processes 1, or with --trials {number - 1} to take the best so far."
                ) from error
            logger.warning("Trial %d failed, and the search goes on: %s", number, cause)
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
        if parent.settings.test is None:
            return result
        splits = self._splits_for(best["options"])
        rows = digest(without(row, "origin") for data in splits.heads.values() for row in data.test or ())
        if self._told.get("tested") == rows and (tested := read_record(parent.path / TEST_SCORES, SavedScores)):
            return dataclasses.replace(result, test_scores=numbers_of(tested["scores"]))
        model = Model.load(parent.path).to(choose_device(parent.settings.device))
        result = with_test_scores(result, model, parent.settings, splits)
        self._save(tested=rows)
        return result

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
        return read_with(self._parent.settings, self._splits, options)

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
            if not (space := told["space"]):
                logger.info("Searching: %s.", space_text(space := usual_space(first, self._given["given"])))
            told.update({"metric": metric, "sign": sign, "space": space, "first": {k: first.get(k) for k in space}})
        if found["ending"] == "finished" and (not self._trials or sign * (score - self._best["score"]) > 0):
            winners.promote(parent.path / child, parent.path)
            told.update({"best": trial["number"], "result": {k: v for k, v in vars(result).items() if k != "output"}})
            told.pop("tested", None)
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
        is_unclear = False
        for other in {each["number"]: each for each in (*others[:1], self._trials[0]) if each is not best}.values():
            ours, theirs = (each["resampled"] and Resampled(**each["resampled"]) for each in (best, other))
            name = f"trial {other['number']}" + " (the defaults)" * (other["number"] == 1)
            if ours and theirs and (ours.groups, len(ours.without)) == (theirs.groups, len(theirs.without)):
                is_unclear |= not (lead := ours.lead_over(theirs, len(rivals))).is_clear
                sentences.append(verdict(f"Trial {best['number']}", name, metric, lead))
            else:
                sentences.append(f"Whether its lead over {name} is within noise cannot be told from this score.")
        if not self._told["result"]["best_step"]:
            sentences.insert(1, "Its model is the start, before any step: training did not improve on that.")
        if is_unclear and not self._parent.settings.folds:
            sentences.append("More dev rows, or --folds 5, can show a smaller difference.")
        return " ".join(sentences)
