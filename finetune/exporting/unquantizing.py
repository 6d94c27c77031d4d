"""What it does to a model that was trained on a 4-bit base to get the original weights back."""

from finetune.errors import FinetuneError
from finetune.exporting.int8_check import Int8Check
from finetune.model.adapters.lora import Adapter
from finetune.notices import logger, recording
from finetune.prediction.predictor import Predictor
from finetune.schema import Json
from finetune.tasks.model import TaskModel
from finetune.tasks.spec import BUILT_IN

_CAUSE = "It was trained on a 4-bit base model, and the export has the original weights in its place."


def unquantize(task: TaskModel, adapter: Adapter, command: Json, data: object) -> str:
    """Scores it before and after, on `data` or on the dev rows of the run with this `command`. Returns what to tell."""
    if (check := _check(task, command, data)) is None:
        adapter.unquantize()
        return f"{_CAUSE} That changes its scores, but there were no dev rows on which to measure how much."
    logger.info("Scoring %d rows, in 4 bits and with the original weights. --data gives other rows.", len(check.rows))
    with recording():  # training has told of their faults
        before = check.score(Predictor(task.model))
        adapter.unquantize()
        after = check.score(Predictor(task.model))
    return (
        f"{_CAUSE} On {len(check.rows)} {check.what}, that takes the {before.metric} from {before.score:.4f} to "
        f"{after.score:.4f} ({after.score - before.score:+.4f})."
    )


def _check(task: TaskModel, command: Json, data: object) -> Int8Check | None:
    try:
        if task.model.metadata.get("task", task.name) not in BUILT_IN:
            raise FinetuneError("The export cannot score a plugin's task. Leave --data out.")
        return Int8Check.of(BUILT_IN[task.name].reader, task.model.metadata, command, data, None)
    except FinetuneError:
        if data is not None:
            raise
    logger.warning("The run's dev rows cannot be read. To see how the export changes the score, give rows as --data.")
    return None
