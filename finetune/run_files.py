"""The files in which a run tells of itself, known without importing torch."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

RUN_DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
SPEED = "speed.jsonl"
LOG = "log.out"
SCORES = "scores.json"
TEST_SCORES = "test_scores.json"
HYPERPARAMETERS = "hyperparams.json"
BEST_POINTER = "best/pointer.json"
REPORT = "report.html"
REPORT_DATA = "finetune_report.json"
KEPT_BASES = "base"
EXPORT_LISTING = "finetune_export.json"

PARTIAL = ".partial-"
"""Starts the name of an unfinished write, which the next launch removes."""

REPORT_OPENING = "<!doctype html><!-- written by finetune report -->"


def is_own_report(path: Path) -> bool:
    """`report.html` is a name that users give to files of their own too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(REPORT_OPENING)) == REPORT_OPENING.encode()


def read_object(path: Path) -> dict[str, Any]:
    """Empty where the file is absent or damaged: a report shows what there is."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def aside(path: Path) -> Path:
    return path.with_name(PARTIAL + uuid.uuid4().hex[:12])


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old text or the new. It does not wait for the disk, since training needs neither."""
    partial = aside(path)
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")  # JSON can hold half of an emoji
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
