"""Which task a model or a run is for."""

from functools import cache

from finetune import plugins
from finetune.errors import FinetuneError
from finetune.model.plain import PlainModel
from finetune.model.pretrained import architecture_of
from finetune.model.sequential import Model
from finetune.model.stock.embedders import is_embedder
from finetune.model.stock.heads import check_stock_options
from finetune.model.stock.trained_heads import head_folder
from finetune.model.upstream import pretrained_location
from finetune.reading.inputs import Input
from finetune.reading.reader import Sample
from finetune.settings.options import RunSettings, TaskSettings, flag
from finetune.tasks.model import PlainTask, TaskModel
from finetune.tasks.own.model import own_spec
from finetune.tasks.spec import BUILT_IN, TaskSpec, recognised_task
from heads import SimilarityHead


def task_of(model: Model) -> TaskModel:
    """The task that the model stands for; for a user's own head, one that passes its outputs on."""
    name = model.metadata.get("task", "")
    if not model.metadata.get("task_is_plugin"):
        has_other_head = name in BUILT_IN and not BUILT_IN[name].task.fits(model)  # which a script has put in
        return TaskModel(model) if has_other_head else built_in_task_of(model)
    if name not in plugins.available("task"):
        raise FinetuneError(
            f"This model is for the task {name}, a plugin that is not here. Install it, register it, "
            "or give --plugin FILE.py."
        )
    return own_spec(name).task(model)


def built_in_task_of(model: Model) -> TaskModel:
    """By the task that was saved with it, or else by its head's nearest class."""
    if isinstance(model, PlainModel):
        return PlainTask(model)
    if (named := BUILT_IN.get(model.metadata.get("task", ""))) and named.task.fits(model):
        return named.task(model)
    fitting = (spec.task for spec in BUILT_IN.values() if spec.task.fits(model))
    return max(fitting, key=lambda task: len(task.head_class.__mro__), default=TaskModel)(model)


def spec_named(name: str, is_plugin: bool = False) -> TaskSpec:
    return own_spec(name) if is_plugin or name not in BUILT_IN else BUILT_IN[name]


def _embeds(name: str) -> bool:
    return head_folder(name, SimilarityHead) is not None or is_embedder(name)


def choose_task(settings: RunSettings, data: Input) -> TaskSpec:
    """The task that was asked for, or else the one that the training file points to."""
    architecture = cache(lambda: architecture_of(pretrained_location(str(settings.model), verify=False)))
    is_plugin = settings.task is not None and not plugins.means_built_in(settings.task)
    sample = Sample(data, architecture, lambda: settings.model is not None and _embeds(settings.model))
    spec = spec_named(settings.task or recognised_task(sample), is_plugin)
    for name, default in TaskSettings().part(TaskSettings).items():
        is_given = getattr(settings, name) != default and (name, getattr(settings, name)) != ("label_smoothing", 0)
        # --stock-head is a promise about the export, which is checked for all tasks alike.
        if is_given and name not in (*spec.task.options, "stock_head"):
            raise FinetuneError(f"{flag(name)} does not apply to the task {spec.name}. Leave it out, or check --task.")
    if settings.mine_negatives and settings.recipe == "plain":
        raise FinetuneError("--mine-negatives is no part of --recipe plain. Give one of them.")
    if settings.stock_head:
        if is_plugin:
            raise FinetuneError(
                f"--stock-head does not apply to the task {spec.name}, which has its own. Leave it out."
            )
        check_stock_options(settings)
    return spec
