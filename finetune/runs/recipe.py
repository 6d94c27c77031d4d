"""How a run from files trains, chosen from its data, its model and the options that were left open."""

import dataclasses
import statistics
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal, cast

from torch import nn

from finetune.data.sources import EncodedExamples
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.stock.trained_heads import published_pooling
from finetune.model.upstream import has_new_tokens
from finetune.notices import logger, recording
from finetune.objective import Objective, Recipe
from finetune.reading.storage import Rows, StoredRows, collect
from finetune.run_files import MODEL_DESCRIPTION, read_object
from finetune.runs.continuing import latest_checkpoint
from finetune.runs.encoding_cache import encoded
from finetune.runs.splits import HeadData
from finetune.runs.teacher import Teacher, check_teaching
from finetune.schema import Json, Row, Rules, count_truncated
from finetune.settings.options import RunSettings, flag
from finetune.tasks.classification.few_labels import Contrast, name_rows
from finetune.tasks.classification.model import ClassificationTask
from finetune.tasks.model import FileTask
from finetune.tasks.shared.pooled.fitting import MOST_ROWS, FittedStart, Material
from finetune.tasks.shared.pooled.model import PooledTask
from finetune.tasks.shared.pooled.teaching import Teaching
from finetune.tracking.logs import FILE_ONLY
from finetune.trainer.heads import rules_of

_FEW_ROWS, _FEW_ROWS_A_CLASS = 500, 40
_ENOUGH_TO_CHOOSE_BY = 1000  # held-out rows; with fewer, luck outweighs what one more epoch gains
_STEPS_FROM_A_FITTED_HEAD = 630
_LABEL_SMOOTHING = 0.1
_CHOOSES_A_MODEL = ("metric", "greater_is_better", "keep", "patience", "min_improvement", "min_epochs")
_USES_THE_HOLD_OUT = (
    *("dev_fraction", "max_steps", "evaluator", "eval_steps", "eval_epochs", "eval_at_start"),
    *_CHOOSES_A_MODEL,
)
_TRAINS_THE_HEAD = ("freeze_upstream", "head_lr", "module_lr", "label_smoothing")
_METHODS = {
    "usual": "ordinary training",
    "fitted": "a head fitted on the pretrained model, then ordinary training",
    "contrastive": "contrastive training{names}, then a fitted head",
    "taught": "training on a teacher's probabilities",
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """Saved as `metadata["recipe"]`, so that a run goes on as it began."""

    method: Literal["usual", "fitted", "contrastive", "taught"] = "usual"
    uses_names: bool = False
    is_short: bool = False
    freezes_tables: bool = False  # of embeddings
    label_smoothing: float = 0.0
    joins: bool = False  # whether the held-out rows are trained on once they have given a score


def choose_recipe(
    model: Model, settings: RunSettings, data: HeadData, keeps_head: bool, checkpoint: Path | None
) -> None:
    """Notes it in the model's metadata, and says in one line what it is. `data` is that of the first head."""
    if settings.teacher:
        check_teaching(settings, data)
    if settings.recipe == "plain":
        choice, reason = None, "--recipe plain is given"
    elif checkpoint is not None:
        saved = read_object(checkpoint / MODEL_DESCRIPTION).get("metadata", {}).get("recipe")
        choice, reason = saved and Choice(**saved), "the run began with that"
        if choice:
            _warn_of_idle_options(choice, settings, data)
    elif settings.heads is not None:
        choice, reason = Choice(), "there are several heads"
    else:
        choice, reason = _chosen(data.spec.task(model), settings, data, keeps_head)
    if bool(settings.teacher) != bool(choice and choice.method == "taught"):
        raise FinetuneError(f"The run began {'without' if settings.teacher else 'with'} --teacher. Start a new one.")
    if settings.unlabelled and not (choice and choice.method in ("contrastive", "taught")):
        raise FinetuneError(
            f"--unlabelled needs contrastive training of a classifier on single texts, or --teacher, but "
            f"{reason}. Leave it out."
        )
    if choice is None:
        logger.info("Recipe: plain, since %s.", reason)
        return
    model.metadata["recipe"] = dataclasses.asdict(choice)
    if choice.method == "contrastive":
        model.head.classifier.requires_grad_(False)
    for module in model.upstream.modules() if choice.freezes_tables else ():
        if isinstance(module, nn.Embedding):
            module.requires_grad_(False)
    guesses = f" that also learns from {len(data.unlabelled)} unlabelled texts" * bool(data.unlabelled)
    method = _METHODS[choice.method].format(names=" with the classes' names" * choice.uses_names) + guesses
    logger.info("Recipe: %s, since %s.%s", method, reason, _of_the_hold_out(choice, settings, data))


def with_recipe(model: Model, settings: RunSettings, data: HeadData) -> tuple[Recipe | None, EncodedExamples | None]:
    """What was chosen, and the training examples where they are not the usual ones."""
    if (saved := model.metadata.get("recipe")) is None:
        return None, None
    choice, rules = Choice(**saved), rules_of(model)
    if settings.heads is not None:
        return Recipe(Objective(), rules, saved), None
    task, held = data.spec.task(model), cast(Rows, data.dev) if choice.joins and data.is_held_out else None
    objective = task.usual_objective(settings, data.train)
    saved = saved | ({"mine_negatives": settings.mine_negatives} if "mine_negatives" in task.options else {})
    if choice == Choice():
        return Recipe(objective, rules, saved), None
    saved = saved | {"joins": bool(held)}  # a resumed run may have been given a dev file, which is never learnt
    if choice.method == "taught":
        return _taught(model, settings, data, held or [], saved)
    examples = _examples(task, data.train, held or [])
    rules = dataclasses.replace(rules, fewest_epochs=max(rules.fewest_epochs, 2))
    if held:
        logger.info("Held out: %s.", "; ".join(row.get("origin", "") for row in held), extra=FILE_ONLY)
    if choice.method == "usual":
        return Recipe(objective, rules, saved), examples
    assert isinstance(task, PooledTask)
    size = settings.eval_batch_size or settings.batch_size or rules.batch_size
    material = Material(examples, task.batcher(), size, settings.seed)
    if choice.label_smoothing:
        model.head.smoothing_in_training = choice.label_smoothing
    if choice.method == "fitted":
        objective = FittedStart(material, None if task.starts_fitted else task.fit)
        return Recipe(objective, _shortened(rules) if choice.is_short else rules, saved), examples
    for place, example in enumerate(examples.examples):
        cast(Row, example)["for_decoding"] = {"row": place}
    with recording():  # no fault of the user's
        names = task.codec.encode(name_rows(model.head.labels) if choice.uses_names else [])
    unlabelled = task.codec.encode(data.unlabelled)
    description = saved | {"unlabelled": f"{len(unlabelled)} texts, digest {digest(unlabelled)}"}
    rules = _contrastive(rules, 1 if held else None if _given(settings, ["patience"]) else 5)
    folds = partial(data.spec.reader.folds, data.train, seed=settings.seed)
    objective = Contrast(material, cast(ClassificationTask, task), names, unlabelled, folds)
    return Recipe(objective, rules, description), examples


def _taught(
    model: Model, settings: RunSettings, data: HeadData, held: Rows, description: Json
) -> tuple[Recipe, EncodedExamples]:
    task, rules, known = data.spec.task(model), rules_of(model), len(data.train)
    is_multilabel = data.spec.name == "multilabel"
    stand_in: Row = {"labels": []} if is_multilabel else {"label": model.head.labels[0]}  # never learnt
    rows = [*data.train, *(row | stand_in for row in data.unlabelled), *held]
    made = task.codec.encode(rows)
    examples = EncodedExamples(made, digest(made), count_truncated(made), len(held))
    for place, example in enumerate(made):
        example["for_decoding"] = {"row": place, "labelled": not known <= place < known + len(data.unlabelled)}
    teacher = Teacher(settings, model, data, rows)
    if latest_checkpoint(settings) is None:
        teacher.open()  # what is wrong with it shows before the folder is touched
    size = settings.eval_batch_size or settings.batch_size or rules.batch_size
    fits_head = not model.metadata.get("kept_head") and model.head.get_config()["body"] in ("linear", "pooler")
    objective = Teaching(Material(examples, task.batcher(), size, settings.seed), teacher, is_multilabel, fits_head)
    description = description | {"teacher": Path(str(settings.teacher)).name}
    return Recipe(
        objective, dataclasses.replace(rules, fewest_epochs=max(rules.fewest_epochs, 2)), description
    ), examples


def _chosen(task: FileTask, settings: RunSettings, data: HeadData, keeps_head: bool) -> tuple[Choice, str]:
    is_too_small = 0 < data.sizes()["held_out"] < _ENOUGH_TO_CHOOSE_BY
    choice = Choice(joins=is_too_small and task.trains_on_hold_out and not _keeping_hold_out(settings))
    if not isinstance(task, PooledTask):
        return choice, f"the task is {data.spec.name}"
    head, rows = task.model.head, data.training.rows
    is_own = type(head) is task.head_class
    if settings.teacher:
        return dataclasses.replace(choice, method="taught"), "--teacher is given"
    if keeps_head:
        return choice, "the model brings a trained head"
    if not is_own or head.get_config()["body"] not in ("linear", "pooler"):
        return choice, "the head has fresh layers of its own"
    choice = dataclasses.replace(choice, method="fitted")
    if "text_pair" in rows[0]:  # what sets pairs apart is seldom in the pretrained vectors
        return choice, "the rows are pairs"
    usual = statistics.median(data.training.labels.values() or [0])
    size = f"there are {len(rows)} rows, about {usual:.0f} in a class"
    may_freeze = not (settings.module_lr or settings.layer_decay or has_new_tokens(task.model.upstream))
    if not isinstance(task, ClassificationTask):
        reason = f"the task is {data.spec.name}"
    elif given := _given(settings, _TRAINS_THE_HEAD) or _given(settings, ["body"] * (head.pooler is not None)):
        reason = f"{flag(given)} is given"
    elif isinstance(rows, StoredRows) or len(rows) > MOST_ROWS:  # a head that is only ever fitted must see every row
        reason = "the training file is large"
    elif len(rows) <= _FEW_ROWS or usual <= _FEW_ROWS_A_CLASS or settings.unlabelled:
        uses_names = bool(name_rows(head.labels))
        return dataclasses.replace(choice, method="contrastive", uses_names=uses_names, freezes_tables=may_freeze), size
    else:
        reason = size
    if isinstance(task, ClassificationTask) and settings.label_smoothing is None:
        choice = dataclasses.replace(choice, label_smoothing=_LABEL_SMOOTHING)
    is_short = published_pooling(str(settings.model)) is not None  # any but an embedding model has more to learn
    return dataclasses.replace(choice, is_short=is_short, freezes_tables=is_short and may_freeze), reason


def _warn_of_idle_options(choice: Choice, settings: RunSettings, data: HeadData) -> None:
    """Of a resumed run. Given at its start, they would have changed the recipe."""
    idle = _CHOOSES_A_MODEL * (choice.joins and data.is_held_out) + _TRAINS_THE_HEAD * (choice.method == "contrastive")
    for name in idle:
        if _given(settings, [name]):
            logger.warning("The run's recipe has no use for all that %s sets. For that, start a new run.", flag(name))


def _given(settings: RunSettings, names: Iterable[str]) -> str | None:
    return next((name for name in names if getattr(settings, name) != getattr(RunSettings, name)), None)


def _keeping_hold_out(settings: RunSettings) -> str | None:
    """The option, if any, that leaves no room for the held-out rows or is about their scores."""
    return "epochs" if settings.epochs == 1 else _given(settings, _USES_THE_HOLD_OUT)


def _of_the_hold_out(choice: Choice, settings: RunSettings, data: HeadData) -> str:
    if not (count := data.sizes()["held_out"]) or settings.heads is not None:
        return ""
    if choice.joins:
        return f" The {count} held-out rows are too few to choose a model by: they give a score, and are then learnt."
    option = _keeping_hold_out(settings)
    return f" The {count} held-out rows choose the model, and are not learnt{f' ({flag(option)})' if option else ''}."


def _examples(task: FileTask, train: Rows, held: Rows) -> EncodedExamples:
    with recording():  # they are encoded again below
        late = len(task.codec.encode(list(held))) if held else 0
    if isinstance(train, StoredRows):
        rows = collect(chain(train, held)) if held else train
        return dataclasses.replace(encoded(task, cast(StoredRows, rows)), late=late)
    examples = task.codec.encode([*train, *held])
    return EncodedExamples(examples, digest(examples), count_truncated(examples), late)


def _shortened(rules: Rules) -> Rules:
    return dataclasses.replace(rules, wanted_steps=min(rules.wanted_steps, _STEPS_FROM_A_FITTED_HEAD), fewest_epochs=2)


def _contrastive(rules: Rules, most_evaluations: int | None) -> Rules:
    return dataclasses.replace(
        rules,
        lr_factor=0.6,
        wanted_steps=150,
        fewest_epochs=6,
        most_epochs=60,
        little_data=0,
        most_evaluations=most_evaluations,
    )
