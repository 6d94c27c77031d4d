"""Put a task head on a pretrained transformer and train the pair. Names load on first use, so importing is quick."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from finetune.version import __version__ as __version__

if TYPE_CHECKING:
    from finetune.classic.model_trainer import ModelTrainer as ModelTrainer
    from finetune.classic.utilities import count_params as count_params, is_wandb_available as is_wandb_available
    from finetune.data.classic_batches import CollateFunction as CollateFunction, batch_to_device as batch_to_device
    from finetune.errors import FinetuneError as FinetuneError, Paused as Paused
    from finetune.exporting import export as export
    from finetune.model.folders import register as register
    from finetune.model.sequential import Model as Model, MultiHeadModel as MultiHeadModel
    from finetune.model.upstream import Upstream as Upstream
    from finetune.plugins import (
        register_evaluator as register_evaluator,
        register_head as register_head,
        register_task as register_task,
    )
    from finetune.prediction.comparing import compare as compare
    from finetune.prediction.loading import load as load
    from finetune.prediction.predictor import Predictor as Predictor
    from finetune.reports import report as report
    from finetune.runs.entry import resume as resume, search as search, train as train
    from finetune.runs.inspection import inspect as inspect
    from finetune.runtime.randomness import set_seed as set_seed
    from finetune.schema import Result as Result
    from finetune.tasks.own.task import Task as Task
    from finetune.tasks.ranking.model import ranking_model as ranking_model
    from finetune.trainer.trainer import Trainer as Trainer
    from finetune.training.callbacks import Callback as Callback, Run as Run
    from finetune.training.optim.adamw import AdamW as AdamW
    from finetune.training.optim.optimization import Optimization as Optimization
    from finetune.training.optim.schedules import make_scheduler as make_scheduler
    from finetune.training.ready_callbacks import Freeze as Freeze, Sample as Sample
    from finetune.training.steps import ManualStep as ManualStep, Step as Step, TruncatedStep as TruncatedStep

_NAMES = {
    "classic.model_trainer": "ModelTrainer",
    "classic.utilities": "count_params is_wandb_available",
    "data.classic_batches": "CollateFunction batch_to_device",
    "errors": "FinetuneError Paused",
    "exporting": "export",
    "model.folders": "register",
    "model.sequential": "Model MultiHeadModel",
    "model.upstream": "Upstream",
    "plugins": "register_evaluator register_head register_task",
    "prediction.comparing": "compare",
    "prediction.loading": "load",
    "prediction.predictor": "Predictor",
    "reports": "report",
    "runs.entry": "resume search train",
    "runs.inspection": "inspect",
    "runtime.randomness": "set_seed",
    "schema": "Result",
    "tasks.own.task": "Task",
    "tasks.ranking.model": "ranking_model",
    "trainer.trainer": "Trainer",
    "training.callbacks": "Callback Run",
    "training.optim.adamw": "AdamW",
    "training.optim.optimization": "Optimization",
    "training.optim.schedules": "make_scheduler",
    "training.ready_callbacks": "Freeze Sample",
    "training.steps": "ManualStep Step TruncatedStep",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "compat":
        return _import_module("finetune.compat")
    if name not in _HOMES:
        raise AttributeError(f"module 'finetune' has no attribute {name!r}")
    if _HOMES[name] not in ("errors", "runs.inspection", "plugins"):
        _import_module("finetune.shadowing").refuse_hidden_packages()
    return getattr(_import_module(f"finetune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
