"""The names of labels: for ids, and for labels that are spelt in several ways."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.reading.column_names import folded
from finetune.reading.columns import label_text
from finetune.reading.formats.text_files import read_text
from finetune.schema import Json
from finetune.settings.options import ReadingSettings

_ID = re.compile(r"(\d+)(?:\.0*)?")


def label_names(settings: ReadingSettings, known: Json) -> list[str] | None:
    """Those on the lines of `--label-names`, the first for the id 0, or else those that training was given."""
    if settings.label_names is None:
        return known.get("label_names")
    path = settings.label_names
    names = [label_text(line) for line in read_text(path, settings.encoding).rstrip().split("\n")]
    remedy = "--label-names takes a file with a different name on each line, for two or more labels."
    if "" in names:
        raise FinetuneError(f"{path}, line {names.index('') + 1} is empty. {remedy}")
    if len(names) < 2:
        raise FinetuneError(f"{path} has only one line. {remedy}")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FinetuneError(f"{path}, line {names.index(name, names.index(name) + 1) + 1} repeats {name!r}. {remedy}")
    return names


def respellings(counts: Mapping[str, int], settled: Sequence[str], path: str) -> dict[str, str]:
    """For labels that differ only in case: the spelling in `settled`, or else the most frequent one."""
    usual: dict[str, str] = {}
    for label in (*settled, *sorted(counts, key=lambda label: (-counts[label], label))):
        usual.setdefault(folded(label), label)
    exact = set(settled)
    changes = {label: usual[folded(label)] for label in counts if label not in exact and usual[folded(label)] != label}
    if changes:
        shown = ", ".join(f"{old!r} as {new!r}" for old, new in list(changes.items())[:5])
        logger.warning(
            "%s: labels that differ only in case are merged, reading %s (%d in all). "
            "Training with --keep-label-case keeps them apart.",
            *(path, shown + ", ..." * (len(changes) > 5), sum(counts[label] for label in changes)),
        )
    return changes


def are_nameless(labels: Sequence[str]) -> bool:
    """Whether they are those that transformers makes up."""
    return bool(labels) and list(labels) == [f"LABEL_{row}" for row in range(len(labels))]


def as_published(counts: Mapping[str, int], known: Json, path: str) -> dict[str, str]:
    """For a transformers model, which remembers no file: its own labels for a file's ids, or for other spellings."""
    if not (labels := known.get("published_labels")):
        return {}
    by_id = {f"{row}{ending}": label for ending in ("", ".0") for row, label in enumerate(labels)}
    if not counts.keys() <= by_id.keys() - set(labels):
        return respellings(counts, labels, path)
    if not are_nameless(labels):
        logger.warning(
            "%s: taking its numbers for the model's ids (%s). If its order is another, give that as --label-names.",
            *(
                path,
                ", ".join(f"{row}: {label}" for row, label in enumerate(labels[:10])) + ", ..." * (len(labels) > 10),
            ),
        )
    return by_id


def name_of(label: str, names: Sequence[str] | None) -> str:
    """The name of an id. A label that is a name already stays."""
    if not names:
        return label
    if (match := _ID.fullmatch(label)) and int(match[1]) < len(names):
        return names[int(match[1])]
    # Where names are numbers too, ids that count from 1 must not pass for them.
    if match or (label not in names and folded(label) not in map(folded, names)):
        raise ValueError(
            f"the label {label!r} is not an id from 0 to {len(names) - 1}, nor a name that --label-names gave. "
            "Correct the row or the file of names"
        )
    return label
