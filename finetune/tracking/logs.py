"""Sends the toolkit's notices to stderr and to a run's `log.out`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.notices import logger
from finetune.runtime.ranks import is_main_process
from finetune.texts import printable

FILE_ONLY = {"file_only": True}
"""As `extra`, keeps a record off the terminal."""

PROGRESS = {"is_progress": True}
"""As `extra`, keeps a record on the terminal while a fold or a trial runs."""


class RunLog(logging.Handler):
    """Holds records back until it is given a file, since a folder is not written to before every check has passed."""

    def __init__(self) -> None:
        super().__init__()
        self._backlog: list[str] = []
        self._path: Path | None = None
        self._is_main = is_main_process()
        # A program that has set up its own console handler gets our records through that.
        self._prints = not any(type(handler) is logging.StreamHandler for handler in logging.getLogger().handlers)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))

    def write_to(self, path: Path | None) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        if not self._is_main:
            return
        if self._prints and not hasattr(record, "file_only"):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)
        self._backlog.append(self.format(record) + "\n")
        if self._path is not None:
            try:
                with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                    file.writelines(self._backlog)
            except OSError:  # the lines wait; a full disk is reported by the next save
                return
            self._backlog.clear()


@contextmanager
def run_log() -> Iterator[RunLog]:
    """Uses the log that is open already, if there is one."""
    for handler in logger.handlers:
        if isinstance(handler, RunLog) and handler._path is None:
            yield handler
            return
    handler, level = RunLog(), logger.level
    handler._prints &= not any(isinstance(other, RunLog) for other in logger.handlers)
    logger.addHandler(handler)
    logger.addFilter(_escape)  # it stays, and on the logger, since a program's own handlers get the records too
    if level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _escape(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (shown := printable(message)) != message:
        record.msg, record.args = shown, None
    return True
