"""A search keeps the model of its best trial at its top, and of each trial only the records."""

import shutil
from pathlib import Path

from finetune import run_files
from finetune.files import ownership
from finetune.run_files import BEST_POINTER, MANIFEST, read_object
from finetune.storage import sealed
from finetune.storage.best_model import BestModels
from finetune.storage.run_folder import RunFolder

_COPIED = (run_files.METRICS, run_files.SPEED, run_files.REPORT_DATA, *run_files.OF_FOLDS)


def promote(trial: Path, search: Path) -> None:
    """The search's folder then predicts, exports and reports as the trial's did."""
    best, folder = BestModels(search), RunFolder(search)
    source = _pointed_at(trial)
    with sealed.write_errors(search):
        for base in ownership.sealed_folders(trial, run_files.KEPT_BASES):
            if not sealed.read_manifest(target := search / base.relative_to(trial)):
                with sealed.sealing(target) as copy:
                    _link(base, copy)
        sealed.remove_files(
            filter(ownership.record_files(search).__contains__, [search / run_files.TEST_SCORES]), search
        )
        step = read_object(source / run_files.SCORES)["step"]
        best.keep_only({best.write(step, lambda copy: _link(source, copy))})
        for name in (name for name in _COPIED if (trial / name).exists()):
            folder.claim(search / name)
            shutil.copyfile(trial / name, search / name)


def show_best(search: Path) -> None:
    """At the top of the folder, where a fetch from the mirror does not put it."""
    BestModels(search).point_at(_pointed_at(search).name)


def keep_records_only(trial: Path, search: RunFolder) -> bool:
    """They become the search's own files, and so reach its mirror. False if that was done before."""
    description = trial / run_files.RUN_DESCRIPTION
    if not description.exists() or description in ownership.record_files(search.path):
        return False
    folder, scores = RunFolder(trial), trial / run_files.SCORES
    if (trial / BEST_POINTER).exists():
        folder.describe(scores=read_object(_pointed_at(trial) / run_files.SCORES))
    folder.remove_weights()
    if saved := folder.description().get("scores"):
        sealed.replace_json(scores, saved)
    search.claim(*filter(Path.exists, [scores, description, *ownership.record_files(trial)]))
    return True


def _pointed_at(run: Path) -> Path:
    return (run / BEST_POINTER).with_name(read_object(run / BEST_POINTER)["folder"])


def _link(source: Path, target: Path) -> None:
    for folder in filter(Path.is_dir, source.glob("[0-9]*_*")):  # a module may have no files
        (target / folder.name).mkdir()
    for name in ownership.listed_in(source / MANIFEST):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        sealed.link_or_copy(source / name, target / name)
