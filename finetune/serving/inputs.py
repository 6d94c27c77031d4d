"""What a served model takes."""

import json

from finetune.prediction.base import BasePredictor, codec_of, task_name_of
from finetune.schema import Json
from finetune.serving.batching import Refused
from finetune.tasks.codec import Codec
from finetune.tasks.spec import BUILT_IN

_FIELDS = {"qa": ["question", "context"], "ranking": ["query", "candidate"], "multiple-choice": ["question", "choices"]}
_READ = frozenset(
    {"text", "text_pair", "texts", "words", "source", "prompt", "messages", "system", "tools", "id"}.union(
        *_FIELDS.values()
    )
)


def description_of(task: str, codec: Codec) -> Json:
    """`input` is an example of one."""
    is_pair = len(codec.saved.get("columns", {}).get("text", ())) == 2 or task == "similarity"
    fields = _FIELDS.get(task, ["text", "text_pair"] if is_pair and _is_built_in(task, codec) else [])
    return {
        "task": task or None,
        "labels": codec.head.get("labels", codec.head.get("tags")),
        "input": {name: ["...", "..."] if name == "choices" else "..." for name in fields} or "...",
        "options": [name for name in codec.options if name != "min_precision" or "calibration" in codec.saved],
        "max_length": codec.tokenizing and codec.tokenizing.max_length,
        "calibrated": "calibration" in codec.saved,
    }


def plain_inputs(predictor: BasePredictor, form: object, inputs: list) -> list:
    """Rows without what a built-in task does not read. Token ids and the like could spoil a shared batch."""
    if not _is_built_in(task_name_of(predictor), codec_of(predictor)):
        return inputs
    reads_one_text = len(codec_of(predictor).saved.get("columns", {}).get("text", ())) == 1 and form == "..."
    rows = [{key: row[key] for key in _READ & row.keys()} if isinstance(row, dict) else row for row in inputs]
    for place, row in enumerate(rows):
        is_unread = isinstance(row, dict) and (row.keys() <= {"id"} or (reads_one_text and "text_pair" in row))
        if is_unread or not isinstance(row, str | list | dict):
            raise Refused(422, f"Input {place} is not of this model's form, which is {json.dumps(form)}.")
    return rows


def _is_built_in(task: str, codec: Codec) -> bool:
    return task in BUILT_IN and not codec.saved.get("task_is_plugin")
