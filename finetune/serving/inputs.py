"""What a served model takes."""

from finetune.schema import Json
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
    fields = _FIELDS.get(task, ["text", "text_pair"] if is_pair and task in BUILT_IN else [])
    return {
        "task": task or None,
        "labels": codec.head.get("labels", codec.head.get("tags")),
        "input": {name: ["...", "..."] if name == "choices" else "..." for name in fields} or "...",
        "options": codec.options,
        "max_length": codec.tokenizing and codec.tokenizing.max_length,
        "calibrated": "calibration" in codec.saved,
    }


def plain_inputs(task: str, inputs: list) -> list:
    """Rows without what a built-in task does not read. Token ids and the like could spoil a shared batch."""
    if task not in BUILT_IN:
        return inputs
    return [{key: row[key] for key in _READ & row.keys()} if isinstance(row, dict) else row for row in inputs]
