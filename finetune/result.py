"""What a finished run returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Result:
    output: Path
    scores: dict[str, float]
    """The dev scores of the model that was kept; empty without dev data."""
    best_step: int
    """The step of that model."""
    steps: int
    skipped_steps: int
    stopped_early: bool
    test_scores: dict[str, float] = field(default_factory=dict)
    """Its scores on the test file, if one was given."""
