"""Names for labels that a file gives as ids."""

import re
from collections import Counter
from collections.abc import Sequence

from finetune.data.columns import label_text
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError

_ID = re.compile(r"(\d+)(?:\.0*)?")


def read_label_names(path: str, encoding: str | None = None) -> list[str]:
    """A name on each line, the first for the id 0."""
    names = [label_text(line) for line in read_text(path, encoding).rstrip().split("\n")]
    remedy = "--label-names takes a file with a different name on each line, for two or more labels."
    if "" in names:
        raise FinetuneError(f"{path}, line {names.index('') + 1} is empty. {remedy}")
    if len(names) < 2:
        raise FinetuneError(f"{path} has only one line. {remedy}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FinetuneError(f"{path}, line {names.index(name, names.index(name) + 1) + 1} repeats {name!r}. {remedy}")
    return names


def name_of(label: str, names: Sequence[str] | None) -> str:
    """The name of an id. A label that is a name already stays."""
    if not names:
        return label
    if (match := _ID.fullmatch(label)) and int(match[1]) < len(names):
        return names[int(match[1])]
    # Where names are numbers too, ids that count from 1 must not pass for them.
    if match or label not in names:
        raise ValueError(
            f"the label {label!r} is not an id from 0 to {len(names) - 1}, nor a name that --label-names gave. "
            "Correct the row or the file of names"
        )
    return label
