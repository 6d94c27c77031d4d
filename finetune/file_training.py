"""One process's part of a run from files: read them, build the task's model, train, and score the test file."""

from __future__ import annotations

import dataclasses
import logging
import shlex
from pathlib import Path
from typing import Any

from finetune.data.randomness import keeping_random_state, set_seed
from finetune.errors import FinetuneError
from finetune.predictor import Predictor
from finetune.ranks import is_main_process
from finetune.reading.checks import read_training_data, warn_of_doubts
from finetune.reading.inputs import Input, absolute
from finetune.reading.storage import Rows, StoredRows
from finetune.reading.tasks import READERS
from finetune.reading.tasks.base import Reader, Reading
from finetune.result import Result
from finetune.settings import RunSettings, TrainingSettings
from finetune.tasks import choose_task
from finetune.tasks.encoding_cache import encoded
from finetune.tracking.console import format_scores
from finetune.tracking.logs import holding_back_notices
from finetune.trainer import Caller, Trainer
from finetune.training import sealed
from finetune.training.checkpoints import Checkpoints
from finetune.training.run_folder import TEST_SCORES, RunFolder
from finetune.training.runtime import choose_device, launched_processes
from finetune.training.scoring import numbers_of

logger = logging.getLogger("finetune")

_REMEDIES = "Pass --resume to continue a run there, --overwrite to replace it, or choose another --output."
_FOR_ONE_LAUNCH = ("output", "overwrite", "resume", "checkpoint", "allow_changes", "until")
_NONE_TO_SPARE = "each class must keep a row, and rows with the same text or group must stay together"
_AMPLE_HOLD_OUT = 500
_MOST_HELD_OUT = 10_000


def train_from_files(settings: RunSettings, launched_at: float) -> Result:
    assert settings.train is not None and settings.output is not None
    if launched_processes() == 1:  # before the slow loading; with several processes the main one checks later
        folder = RunFolder(Path(settings.output))
        folder.check_usable(continues=settings.continues, overwrite=settings.overwrite, remedies=_REMEDIES)
    _check_base_model(settings)
    reachable = _with_reachable_model(settings)
    data = Input(settings.train, settings)
    task = choose_task(reachable, data)
    reader = READERS[task.name]
    training = read_training_data(reader, data)
    reader.check(training)
    dev_sets = [reader.read(Input(name, settings, "dev"), training.decided) for name in settings.dev or ()]
    test_sets = [reader.read(Input(settings.test, settings, "test"), training.decided)] if settings.test else []
    warn_of_doubts(reader, training, dev_sets + test_sets)
    rows, held = (training.rows, []) if dev_sets else _hold_out(reader, training.rows, settings)
    dev_data = _by_name(dev_sets) if dev_sets else list(held)
    test_rows = list(test_sets[0].rows) if test_sets else None
    with keeping_random_state(choose_device(settings.device)):
        set_seed(settings.seed)
        model = task.build(reachable, training.rows)
    model.metadata |= {"task": task.name, "columns": training.decided}
    if test_rows is not None:
        with holding_back_notices():
            task(model).encode(test_rows)  # a fault in the test file must not wait for the end

    options = settings.part(TrainingSettings)
    if settings.head_lr is None and settings.lr is not None:  # a fresh head keeps its rate, whatever suits the body
        options["head_lr"] = task(model).rules().head_lr
    train_data = encoded(task(model), rows) if isinstance(rows, StoredRows) else rows
    trainer = Trainer(model, train_data, dev_data or None, output=settings.output, **options)
    how_to_continue = f"To continue: finetune resume {shlex.quote(settings.output)}"
    command = _command_to_save(dataclasses.replace(settings, task=task.name))  # type: ignore[arg-type]
    trainer._caller = Caller(_REMEDIES, how_to_continue, command, launched_at)
    result = trainer.fit()
    if test_rows is None or not is_main_process():
        return result
    scores = Predictor(model, batch_size=settings.eval_batch_size).evaluate(test_rows)
    sealed.replace_json(
        result.output / TEST_SCORES, {"file": settings.test, "step": result.best_step, "scores": scores}
    )
    logger.info("On %s: %s.", settings.test, format_scores(numbers_of(scores)))
    return dataclasses.replace(result, test_scores=numbers_of(scores))


def _by_name(sets: list[Reading]) -> Rows | dict[str, Rows]:
    """Several dev files prefix their scores with their names."""
    if len(sets) == 1:
        return list(sets[0].rows)
    stems = [Path(each.name).stem for each in sets]
    names = [stem if stems.count(stem) == 1 else f"{stem}{number}" for number, stem in enumerate(stems, 1)]
    return {name: list(each.rows) for name, each in zip(names, sets, strict=True)}


def _check_base_model(settings: RunSettings) -> None:
    base, output = Path(str(settings.model)).resolve(), Path(str(settings.output)).resolve()
    if settings.overwrite and base.exists() and base.is_relative_to(output):
        raise FinetuneError(
            f"--overwrite would delete --model, which lies in {settings.output}. Choose another --output."
        )
    if settings.continues and not settings.allow_changes:
        before = (RunFolder(output).description().get("command") or {}).get("model", str(base))
        has_moved = Path(before).is_absolute() and not Path(before).exists()
        if not has_moved and before != settings.model and Path(before).resolve() != base:
            raise FinetuneError(
                f"This is not the run in {settings.output}: --model was {before} and is now {settings.model}. "
                "Put that back, or choose another --output."
            )


def _with_reachable_model(settings: RunSettings) -> RunSettings:
    """A checkpoint holds the whole model, so a run goes on where the folder of its base model is gone."""
    base = Path(str(settings.model))
    if settings.continues and base.is_absolute() and not base.exists():
        checkpoint = Checkpoints(Path(str(settings.output))).choose(None)
        return dataclasses.replace(settings, model=str(checkpoint or base))
    return settings


def _hold_out(reader: type[Reader], rows: Rows, settings: RunSettings) -> tuple[Rows, Rows]:
    fraction = settings.dev_fraction
    if fraction is None:
        fraction = min(0.1, max(_AMPLE_HOLD_OUT / len(rows), 0.02), _MOST_HELD_OUT / len(rows))
    kept, held = reader.hold_out(rows, fraction, settings.seed) if fraction else (rows, [])
    if held:
        logger.info("No --dev file: holding out %d of %d rows, with seed %d.", len(held), len(rows), settings.seed)
    else:
        cause = "--dev-fraction is 0" if not fraction else _NONE_TO_SPARE
        logger.warning(
            "No rows are held out, since %s. Nothing is scored and the last model is kept; to score it, give --dev.",
            cause,
        )
    return kept, held


def _command_to_save(settings: RunSettings) -> dict[str, Any]:
    """With absolute paths, so that the run resumes from any working directory."""
    command = {name: value for name, value in settings.part(RunSettings).items() if name not in _FOR_ONE_LAUNCH}
    for name in ("model", "label_names", "mirror"):
        value = command[name]
        if value is not None and (Path(value).exists() or (name == "mirror" and "://" not in value)):
            command[name] = str(Path(value).absolute())
    for name in ("train", "dev"):
        command[name] = command[name] and list(map(absolute, command[name]))
    command["test"] = settings.test and absolute(settings.test)
    return command
