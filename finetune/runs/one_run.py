"""A run on data that is already read: build the model, train it, and score the test files."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial

from finetune.data.sources import EncodedExamples
from finetune.model.sequential import Model, one_branch
from finetune.notices import logger
from finetune.prediction.predictor import Predictor
from finetune.reading.storage import StoredRows
from finetune.run_files import TEST_SCORES
from finetune.runs.building import build_model
from finetune.runs.encoding_cache import encoded
from finetune.runs.recipe import with_recipe
from finetune.runs.splits import HeadData, Splits
from finetune.runtime.processes import Runtime
from finetune.runtime.ranks import is_main_process
from finetune.schema import Result, Rules, Scores
from finetune.scores import format_scores, numbers_of
from finetune.scoring.named import resolved
from finetune.settings.heads import settings_by_head
from finetune.settings.options import RunSettings, TrainingSettings
from finetune.storage import sealed
from finetune.storage.run_folder import RunFolder
from finetune.tasks.similarity.earlier import has_earlier_parent
from finetune.tracking.report_file import write_report
from finetune.trainer.heads import rules_of
from finetune.trainer.trainer import Caller, trainer_for
from finetune.training.sharded import ending_shards, sharding

_LONE_HEAD_LR_FACTOR = 10


def run(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    """Trains a fresh model in `settings.output`. It reads no data file, so a recipe can call it again and again."""
    model, by_head = build_model(settings, splits), settings_by_head(settings)
    evaluators = {name: resolved(each.evaluator) for name, each in by_head.items()}

    def of_each(value: Callable[[str, HeadData], object]) -> object:
        found = {name: value(name, data) for name, data in splits.heads.items()}
        return found.get("", {name: each for name, each in found.items() if each is not None} or None)

    for name, value in (caller.folds or {}).get("tuned", {}).items():
        model.head.get_buffer(name).fill_(value)
    recipe, examples = with_recipe(model, settings, next(iter(splits.heads.values())))
    chosen = {"head_lr": _head_lr(settings, rules_of(model))} | ({"patience": 0} if examples and examples.late else {})
    if (only := splits.heads.get("")) and only.dev and only.spec.task.scores_the_start and not has_earlier_parent():
        chosen["eval_at_start"] = True
    trainer = trainer_for(
        dataclasses.replace(caller, recipe=recipe),
        model,
        of_each(lambda name, data: _training_data(one_branch(model, name or None), data, examples)),
        of_each(lambda _, data: data.dev),
        evaluator=of_each(lambda name, data: evaluators[name] if data.dev else None),
        output=settings.output,
        callbacks=caller.callbacks,
        **settings.part(TrainingSettings) | chosen,
    )
    with ending_shards(model):
        result = trainer.fit()
        scored = partial(with_test_scores, result, model, settings, splits, evaluators)
        if sharding():  # the others' shards are needed
            return Runtime(settings.device).on_main(scored)
    return scored() if is_main_process() else result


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


def with_test_scores(
    result: Result, model: Model, settings: RunSettings, splits: Splits, evaluators: Mapping[str, object] | None = None
) -> Result:
    """`evaluators` are those of the heads, if they have been built."""
    scores: Scores = {}
    tested = {name: each for name, each in settings_by_head(settings).items() if splits.heads[name].test}
    if not tested:
        return result
    for name, each in tested.items():
        predictor = Predictor(one_branch(model, name or None), batch_size=each.eval_batch_size)
        found = predictor.evaluate(splits.heads[name].test, evaluators[name] if evaluators else each.evaluator)
        logger.info("On %s: %s.", each.test, format_scores(numbers_of(found)))
        scores |= {f"{name}/{key}" if name else key: value for key, value in found.items()}
    files = ", ".join(str(each.test) for each in tested.values())
    sealed.replace_json(result.output / TEST_SCORES, {"file": files, "step": result.best_step, "scores": scores})
    RunFolder(result.output).claim(result.output / TEST_SCORES)
    write_report(result.output)
    return dataclasses.replace(result, test_scores=numbers_of(scores))
