"""The model card, README.md."""

import html
import json
import re
from collections.abc import Iterable, Sequence

import transformers

from finetune.exporting.facts import Facts
from finetune.model.upstream import adapter_of, paths_of
from finetune.scores import interval_text, without_intervals
from finetune.tasks.choosing import built_in_task_of
from finetune.tasks.export import Export

_SHOWN_LABELS = 200
_MARKUP = re.compile(r"[\\`*\[\]|~$#{}@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")
_ONNX_USE = """\
```python
import finetune

finetune.load("path/to/this/folder").predict([...])
```

That needs no torch: install `requirements.txt`, and finetune's wheel with `pip install --no-deps`. \
`finetune serve path/to/this/folder` then answers over HTTP.

In another language, tokenize with `tokenizer.json`, pad on the right with id {pad_id}, and run `model.onnx`. Labels, \
thresholds and the rest of the decoding are under `head` in `finetune_onnx.json`. A softmax turns `logits` into \
probabilities, or a sigmoid where a text may have several labels. Finetune's manual has the steps for each task."""


def model_card(kind: Export, facts: Facts, notes: Sequence[str], as_adapter: bool, difference: float) -> str:
    library = "peft" if as_adapter and kind.library == "transformers" else kind.library
    code = f'folder = "path/to/this/folder"\n\n{kind.loading(as_adapter)}\n\n{kind.usage()}'
    use = [
        f"It needs transformers 5, and was written and checked with {transformers.__version__}. "
        "transformers 4 may refuse it, or load it with other settings and give other results without a warning.",
        f"```python\n{code}\n```",
        "\n".join(f"- {note}" for note in notes),
        f"On export it was loaded again, and on probe texts it differed from the toolkit by {difference:.2g} at most.",
    ]
    return _card(kind, facts, library, as_adapter, use)


def onnx_card(kind: Export, facts: Facts, checks: Sequence[str], graph: Iterable[Sequence[object]]) -> str:
    """`graph` has the role, name, type and shape of each input and output."""
    table = _table(("", "Name", "Type", "Shape"), graph)
    use = [_ONNX_USE.format(pad_id=paths_of(kind.upstream).pad_id), table, " ".join(map(_text, checks))]
    return _card(kind, facts, "onnx", False, use)


def _card(kind: Export, facts: Facts, library: str, as_adapter: bool, use: Sequence[str]) -> str:
    task, family = built_in_task_of(kind.model).name, kind.upstream.transformer.config.model_type
    front = {
        "library_name": library,
        "pipeline_tag": kind.pipeline_tag,
        "base_model": facts.hub_base,
        "tags": ["finetune", *([task] if task else [])],
    }
    if facts.hub_base:
        base = f"[{_text(facts.hub_base)}](https://huggingface.co/{facts.hub_base})"
    else:
        base = f"a local {_text(family)} model" + (f", {_text(facts.local_base)}" if facts.local_base else "")
    form = "" if adapter_of(kind.upstream) is None else "Its LoRA adapter is merged into the weights."
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items() if value), "---"]),
        f"# A {_text(family)} model" + (f" for {task}" if task else ""),
        f"Fine-tuned from {base}. {'This is its LoRA adapter alone, in the format of peft.' if as_adapter else form}",
        _text(facts.of_4_bits),
        "## Use",
        *use,
        *_section("Labels", _labels(kind.labels())),
        *_section("Data", _table(("Role", "Files", "Rows"), facts.data)),
        *_section("Scores", _scores(facts)),
        *_section("Settings", _table(("Setting", "Value"), facts.settings.items())),
    ]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def _section(title: str, content: str) -> list[str]:
    return [f"## {title}", content] if content else []


def _labels(labels: Sequence[str]) -> str:
    more = f"\n\nThe config lists {len(labels) - _SHOWN_LABELS} more." if len(labels) > _SHOWN_LABELS else ""
    return _table(("Id", "Label"), enumerate(labels[:_SHOWN_LABELS])) + more


def _scores(facts: Facts) -> str:
    sides, rows = facts.scores.values(), list[Sequence[object]]()
    for name in dict.fromkeys(name for scores in sides for name in without_intervals(scores)):
        intervals = [interval_text(scores, name, _cell).partition(": ")[2] for scores in sides]
        rows += [(name, *(scores.get(name) for scores in sides)), *[("95% interval", *intervals)] * any(intervals)]
    table = _table(("Score", *facts.scores), rows)
    caution = " Where dev scores chose the model, they flatter it." if "dev" in facts.scores else ""
    if facts.scored_step is not None:
        caution = f" The dev scores are those of step {facts.scored_step}, after which the model learnt the dev rows."
    caution += " They were measured on the 4-bit base model." * bool(facts.of_4_bits)
    return f"At step {facts.step}.{caution}\n\n{table}" if table and facts.step is not None else table


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [" | ".join(map(_cell, row)) for row in rows]
    return "\n".join(f"| {line} |" for line in (" | ".join(header), " | ".join(["---"] * len(header)), *lines) if lines)


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else _text(str(value))


def _text(value: str) -> str:
    """So that it shows as it is, on one line."""
    printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in value)
    return html.escape(_MARKUP.sub(r"\\\g<0>", printable), quote=False)
