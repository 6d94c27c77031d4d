"""A run's files as one HTML page that needs no network and no script. Imports no torch."""

import os
from collections.abc import Callable
from pathlib import Path

from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.reports.charts import COLOURS
from finetune.reports.pages import comparison_page, run_page
from finetune.reports.records import read_run
from finetune.reports.searches import trial_rows
from finetune.run_files import COMPARISON, REPORT, Search, is_own_report

__all__ = ["report"]

_OPTION = "`finetune report --output` (output=)"


def report(*folders: str | os.PathLike[str], output: str | os.PathLike[str] | None = None) -> Path:
    """Write the report of a run, finished or not, or one that compares several runs. Returns its path.

    That is `output`, or else `report.html` in the run's folder, or for several runs `comparison.html` here.
    """
    if not folders or not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise FinetuneError("report takes the folder of a run, or several as separate arguments.")
    try:
        runs = [read_run(Path(folder)) for folder in folders]
    except OSError as error:
        raise FinetuneError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
    path = Path(output if output is not None else COMPARISON if len(runs) > 1 else runs[0].folder / REPORT)
    destinations.guard(path, _OPTION)
    return _write(path, lambda: comparison_page(runs) if len(runs) > 1 else run_page(runs[0]))


def write_search_page(folder: Path, search: Search) -> None:
    """All its trials in a table, and the best few beside the defaults."""
    numbers = [int(number) for number, _, ending, _ in trial_rows(search) if ending.strip() != "failed"]
    shown = sorted({1, *numbers[: COLOURS - 1]})
    _write(folder / COMPARISON, lambda: comparison_page([read_run(folder / f"trials/{n}") for n in shown], search))


def _write(path: Path, page: Callable[[], str]) -> Path:
    with destinations.writing_file(path, _OPTION) as file:
        if os.path.lexists(path) and not is_own_report(path):
            raise FinetuneError(
                f"{path} is not a report that finetune wrote, so it is left alone. "
                "Give `finetune report` another file with --output (output=)."
            )
        file.write_text(page(), encoding="utf-8", errors="replace")  # JSON can hold half of an emoji
    return path
