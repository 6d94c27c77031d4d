"""One process's part of a run from files: read them, and start a run, its folds or a search."""

import dataclasses
from pathlib import Path

from finetune.model.adapters.lora import import_peft
from finetune.model.sequential import check_head
from finetune.run_files import resume_command
from finetune.runs.continuing import check_base_model, command_to_save, refuse_other_kind_of_run, with_reachable_model
from finetune.runs.folds import trained
from finetune.runs.searching import search_for_best
from finetune.runs.splits import read
from finetune.runtime.processes import launched_processes
from finetune.schema import Result
from finetune.settings.heads import settings_by_head, weights_of
from finetune.settings.options import RunSettings
from finetune.storage.run_folder import RunFolder
from finetune.tasks.similarity.earlier import as_parent_began
from finetune.trainer.trainer import Caller

_REMEDIES = "Pass --resume to continue a run there, --overwrite to replace it, or choose another --output."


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
    refuse_other_kind_of_run(settings)
    splits = read(reachable)
    by_head = {
        name: dataclasses.replace(each, task=each.task or splits.heads[name].spec.name)
        for name, each in settings_by_head(reachable).items()
    }
    how_to_continue = f"To continue: {resume_command(settings.output)}"
    caller = Caller(_REMEDIES, how_to_continue, command := command_to_save(settings, by_head), launched_at)
    before = RunFolder(Path(settings.output)).description() if settings.continues else {}
    with as_parent_began(before.get("command") or {}, command):
        if settings.search is not None:
            return search_for_best(
                dataclasses.replace(settings, task=by_head[""].task, search=command["search"]), splits, caller
            )
        return trained(reachable, splits, caller)
