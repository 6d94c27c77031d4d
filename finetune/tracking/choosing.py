"""The trackers that a run's settings ask for."""

from collections.abc import Sequence

from finetune.errors import FinetuneError
from finetune.schema import Json
from finetune.scores import plain_scores
from finetune.settings.options import TrainingSettings
from finetune.tracking.console import Console
from finetune.tracking.metrics_file import MetricsFile, SpeedFile
from finetune.tracking.report_file import ReportFile
from finetune.tracking.tensorboard import TensorBoard
from finetune.tracking.tracker import Tracker
from finetune.tracking.wandb import Wandb, WandbHistograms, attributes_of
from finetune.training.callbacks import Callback
from finetune.training.loop import Loop
from finetune.training.ready_callbacks import GradientNorms


def trackers(settings: TrainingSettings, wandb_config: object, chooses: bool, stage: str) -> list[Callback]:
    """`chooses` is whether the dev scores choose the model, and `stage` opens each line of progress."""
    found = [
        Console(settings.patience, settings.progress_bar, chooses, stage),
        MetricsFile(),
        SpeedFile(),
        ReportFile(),
    ]
    if settings.log_grad_norms is not None or settings.grad_norm_order != TrainingSettings.grad_norm_order:
        found.append(GradientNorms(float(settings.grad_norm_order), settings.log_grad_norms or 0))
    if settings.tensorboard:
        found.append(TensorBoard())
    if wandb_config is not None or settings.wandb_project or settings.wandb_run_name:
        config = plain_scores(attributes_of(wandb_config or {}))
        project = settings.wandb_project or config.get("wandb_project_name")
        found.append(tracker := Wandb(project, settings.wandb_run_name or config.get("wandb_run_name"), config))
        found += [WandbHistograms(tracker, settings.wandb_histograms)] if settings.wandb_histograms else []
    elif settings.wandb_histograms:
        raise FinetuneError("--wandb-histograms has no effect without --wandb-project. Give both, or neither.")
    return found


def want_samples(callbacks: Sequence[Callback]) -> bool:
    """The report has examples of its own."""
    return any(type(each).on_table not in (Callback.on_table, ReportFile.on_table) for each in callbacks)


def tell_trackers(callbacks: Sequence[Callback], loop: Loop, command: Json | None) -> None:
    """The options as the run has chosen them. A mirror's URL may hold a key."""
    options = {**(command or {}), **loop.settings.part(TrainingSettings), "mirror": None}
    for callback in callbacks:
        if isinstance(callback, Tracker):
            callback.follow(loop, {name: value for name, value in options.items() if value is not None})
