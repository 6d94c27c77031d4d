"""One process's part of a run from files: read them, build the model, train it, and score the test files."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from finetune.data.sources import EncodedExamples
from finetune.model.adapters.lora import import_peft
from finetune.model.sequential import Model, check_head, one_branch
from finetune.notices import logger
from finetune.prediction.predictor import Predictor
from finetune.reading.storage import Rows, StoredRows
from finetune.run_files import TEST_SCORES, resume_command
from finetune.runs.building import build_model
from finetune.runs.continuing import check_base_model, command_to_save, with_reachable_model
from finetune.runs.encoding_cache import encoded
from finetune.runs.recipe import with_recipe
from finetune.runs.splits import HeadData, Splits, read
from finetune.runtime.processes import launched_processes
from finetune.runtime.ranks import is_main_process
from finetune.schema import Result, Rules, Scores
from finetune.scores import format_scores, numbers_of
from finetune.scoring.named import resolved
from finetune.settings.heads import settings_by_head, weights_of
from finetune.settings.options import RunSettings, TrainingSettings
from finetune.storage import sealed
from finetune.storage.run_folder import RunFolder
from finetune.tracking.report_file import write_report
from finetune.trainer.heads import rules_of
from finetune.trainer.trainer import Caller, trainer_for

_REMEDIES = "Pass --resume to continue a run there, --overwrite to replace it, or choose another --output."
_LONE_HEAD_LR_FACTOR = 10


def train_from_files(settings: RunSettings, launched_at: float) -> Result:
    assert settings.output is not None
    if launched_processes() == 1:  # before the slow loading; with several processes the main one checks later
        folder = RunFolder(Path(settings.output))
        folder.check_usable(continues=settings.continues, overwrite=settings.overwrite, remedies=_REMEDIES)
    check_base_model(settings)
    for name, weight in weights_of(settings).items():
        check_head(name, weight)
    if settings.lora:
        import_peft()
    reachable = with_reachable_model(settings)
    splits = read(reachable)
    by_head = {
        name: dataclasses.replace(each, task=each.task or splits.heads[name].spec.name)
        for name, each in settings_by_head(reachable).items()
    }
    how_to_continue = f"To continue: {resume_command(settings.output)}"
    return run(reachable, splits, Caller(_REMEDIES, how_to_continue, command_to_save(settings, by_head), launched_at))


def run(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    """Trains a fresh model in `settings.output`. It reads no data file, so a recipe can call it again and again."""
    model, by_head = build_model(settings, splits), settings_by_head(settings)
    evaluators = {name: resolved(each.evaluator) for name, each in by_head.items()}

    def of_each(value: Callable[[str, HeadData], object]) -> object:
        found = {name: value(name, data) for name, data in splits.heads.items()}
        return found.get("", {name: each for name, each in found.items() if each is not None} or None)

    recipe, examples = with_recipe(model, settings, next(iter(splits.heads.values())))
    chosen = {"head_lr": _head_lr(settings, rules_of(model))} | ({"patience": 0} if examples and examples.late else {})
    result = trainer_for(
        dataclasses.replace(caller, recipe=recipe),
        model,
        of_each(lambda name, data: _training_data(one_branch(model, name or None), data, examples)),
        of_each(lambda _, data: data.dev),
        evaluator=of_each(lambda name, data: evaluators[name] if data.dev else None),
        output=settings.output,
        **settings.part(TrainingSettings) | chosen,
    ).fit()
    tested = {
        name: _Test(by_head[name], data.test, evaluators[name]) for name, data in splits.heads.items() if data.test
    }
    return _with_test_scores(result, model, tested) if tested and is_main_process() else result


class _Test(NamedTuple):
    settings: RunSettings
    rows: Rows
    evaluator: object


def _training_data(model: Model, data: HeadData, examples: EncodedExamples | None) -> object:
    rows = examples or data.train
    rows = encoded(data.spec.task(model), rows) if isinstance(rows, StoredRows) else rows
    # For the model card. Only now, since the metadata is part of the key under which encoded rows are cached.
    model.metadata["rows"] = data.sizes()
    return rows


def _head_lr(settings: RunSettings, rules: Rules) -> float | None:
    """A fresh head keeps its rate, whatever suits the body. Alone it needs a higher one, and --lr is its own."""
    if settings.head_lr is not None or rules.head_lr is None:
        return settings.head_lr
    if settings.freeze_upstream:
        return _LONE_HEAD_LR_FACTOR * rules.head_lr if settings.lr is None else None
    return None if settings.lr is None else rules.head_lr


def _with_test_scores(result: Result, model: Model, tests: Mapping[str, _Test]) -> Result:
    scores: Scores = {}
    for name, test in tests.items():
        predictor = Predictor(one_branch(model, name or None), batch_size=test.settings.eval_batch_size)
        found = predictor.evaluate(test.rows, test.evaluator)
        logger.info("On %s: %s.", test.settings.test, format_scores(numbers_of(found)))
        scores |= {f"{name}/{key}" if name else key: value for key, value in found.items()}
    files = ", ".join(str(test.settings.test) for test in tests.values())
    sealed.replace_json(result.output / TEST_SCORES, {"file": files, "step": result.best_step, "scores": scores})
    RunFolder(result.output).claim(result.output / TEST_SCORES)
    write_report(result.output)
    return dataclasses.replace(result, test_scores=numbers_of(scores))
