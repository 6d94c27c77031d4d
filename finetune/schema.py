"""The plain types that the packages share. Imports no torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

Json = dict[str, Any]
"""A JSON object whose keys are not ours to fix, such as a transformers configuration."""

State = dict[str, Any]
"""What a checkpoint keeps of a part: numbers, strings, tensors and arrays, in lists and dictionaries."""

Row = dict[str, Any]
"""What a reader gives, or a script passes. Its keys are the task's."""

Example = Mapping[str, Any]
"""What a codec makes of a row, and `Upstream.collate` takes. Its key `for_decoding` is not collated."""

Tokenizer = Any
"""One of transformers' tokenizers, whose annotations do not match how they are called."""

Record = Any
"""A prediction: for a built-in task a dictionary of JSON values, for a head of the user's its output."""

HeadConfig = Mapping[str, Any]
"""A head's settings, and what it has learnt for decoding, such as a threshold."""

Scores = dict[str, Any]
"""Numbers are scores, and other JSON values details."""

Pairs = list[tuple[Any, Any]]
"""A prediction and a reference for each example."""

Shown = dict[str, Any]
"""The dev examples that a report shows, as JSON of bounded size."""


class Calibration(TypedDict):
    """What held-out rows have shown about a model's scores. An *answer* is a label or an entity that it gives."""

    temperature: float  # by which the logits are divided
    rows: int
    thresholds: list[list[float]]  # a score, the precision and coverage from it on, and the precision to promise
    reliability: list[list[float]]  # for answers of like scores: their mean score, and the share that is right
    pivot: NotRequired[float]  # the logit that stays as it is, if not 0
    start: NotRequired[list[float]]  # where these are the starting model's: its temperature and mean dev margin
    most_novelty: NotRequired[float]  # beyond which a text is unlike those of training
    centres: NotRequired[str]  # of the classes' vectors, as fp16 in base64


class Metadata(TypedDict):
    """What we save with a model. A script may add keys of its own."""

    task: NotRequired[str]
    task_is_plugin: NotRequired[bool]
    columns: NotRequired[dict[str, Any]]  # what the reader decided about the training file
    rows: NotRequired[dict[str, int]]
    windows: NotRequired[dict[str, int | None]]
    window_overlap: NotRequired[int]
    max_new_tokens: NotRequired[int | None]
    beams: NotRequired[int]
    mask_rate: NotRequired[float]
    chat_template: NotRequired[bool]
    preference_beta: NotRequired[float]
    reference: NotRequired[dict[str, Any]]  # how to find the model that preference tuning started from
    kept_head: NotRequired[bool]  # it was trained at the body's rate, and goes on at that
    recipe: NotRequired[dict[str, Any]]  # what was chosen for a run from files; absent for the plain one
    contrast_version: NotRequired[int]  # 2 has gradient caching, and selects by nDCG
    is_published: NotRequired[bool]  # of an embedding model that was opened as it is
    metric: NotRequired[str]  # the deciding score, where the user chose one
    calibration: NotRequired[Calibration]
    needs_instance: NotRequired[dict[str, str]]  # modules that their classes would build otherwise, and how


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


class Scored(NamedTuple):
    """The dev set that decides, in input order. A row may give no example or several, and several may give one pair."""

    rows: Sequence[Any]  # as they were given; none where the data came in batches
    examples: Sequence[Any]  # the same, encoded
    decoded: Pairs
    finished: Pairs  # as evaluators get them


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a task asks of the defaults."""

    lr_factor: float = 1.0  # on the rate that the model's width gives
    head_lr: float | None = 2e-3  # a fresh head needs a far higher rate than the body; None is the body's
    batch_size: int = 32
    wanted_steps: int = 1400
    fewest_epochs: int = 3
    most_epochs: int = 10
    little_data: int = 2000  # fewer examples get batches of half the size
    most_evaluations: int | None = None  # for a model that is costly to score; None is one for each epoch


def has_several_inputs(example: Example) -> bool:
    """Data sets also use the name `inputs` for a column of their own."""
    return "input_ids" not in example and isinstance(example.get("inputs"), list | tuple)


def sequences_of(example: Example) -> Sequence[Example]:
    """An example is one token sequence, or holds several under `inputs`."""
    return example["inputs"] if has_several_inputs(example) else [example]


def count_tokens(example: Example) -> int:
    return sum(len(sequence["input_ids"]) for sequence in sequences_of(example))


def count_truncated(examples: Sequence[Any]) -> int:
    rows = (example for example in examples if isinstance(example, Mapping))
    return sum(row.get("truncated") is True for row in rows)
