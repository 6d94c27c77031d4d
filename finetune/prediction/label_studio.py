"""Predictions as tasks with pre-annotations, which Label Studio imports."""

import json
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice
from pathlib import Path

from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.schema import Json, Record, Row

FORMAT = "label-studio"

_CHOICES = {"from_name": "sentiment", "to_name": "text", "type": "choices"}
_STOCK = {
    "classification": _CHOICES,
    "multilabel": _CHOICES,
    "tagging": _CHOICES | {"from_name": "label", "type": "labels"},
}
_NEEDS = {"multilabel": {"probabilities": True}, "tagging": {"word_scores": True}}


def check_request(format: str, path: Path, options: Json) -> None:
    if format != FORMAT:
        raise FinetuneError(f"--format (format=) can only be {FORMAT}, not {format!r}. Other formats go by --output.")
    if path.suffix != ".json":
        raise FinetuneError("Label Studio imports pre-annotations only as JSON. End the name of --output with .json.")
    if options.get("top_k") or options.get("probabilities") or options.get("min_precision"):
        unfit = "--top-k or --probabilities, nor for --min-precision"
        raise FinetuneError(f"--format {FORMAT} has no place for {unfit}. Leave them out.")


class PreAnnotations:
    """`trained` is what was decided for the training file."""

    def __init__(self, task: str, trained: Json, model_version: str) -> None:
        if task not in _STOCK:
            raise FinetuneError(
                f"--format {FORMAT} is for classification, multilabel and tagging, and this model is for "
                f"{task or 'a head of its own'}. Leave it out."
            )
        self._task, self._trained, self._model_version = task, trained, model_version
        self.needs: Json = _NEEDS.get(task, {})
        """Options for decoding."""

    def write(self, predictions: Iterable[tuple[Row, Record]], tool: Json, path: Path) -> int:
        """One JSON list, a task on each line. `tool` is about the file that is predicted."""
        rest = iter(predictions)
        first = list(islice(rest, 1))
        (control, origin), data_key = self._control(tool), self._data_key(tool, first[0][0] if first else {})
        logger.info(
            "The pre-annotations are for a control named %r on a text named %r with the value $%s, as in %s.",
            *(control["from_name"], control["to_name"], data_key, origin),
        )
        count = 0
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write("[")
            for count, (row, record) in enumerate(chain(first, rest), 1):
                text = row["text"] if "text" in row else " ".join(row["words"])
                prediction = {"model_version": self._model_version} | self._prediction(row, text, record, control)
                task = {"data": _data(row, text, data_key, tool), "predictions": [prediction]}
                file.write("," * (count > 1) + "\n" + json.dumps(task, ensure_ascii=False))
            file.write("\n]\n")
        return count

    def _control(self, tool: Json) -> tuple[Json, str]:
        """With where its names are from."""
        stock, trained = _STOCK[self._task], self._trained.get("tool")
        column = self._trained.get("tags" if self._task == "tagging" else "label")
        # In a CSV export, a single choice is a column with its control's name.
        learnt = trained["controls"].get(column, {"from_name": column}) if trained and column else {}
        kinds = ("labels", "taxonomy") if self._task == "tagging" else ("choices", "taxonomy")
        controls = tool.get("controls", {})
        # Of several controls, the model answers the one that it was trained on.
        named = (each for each in controls.values() if each["from_name"] == learnt.get("from_name"))
        if own := next(named, None):
            return stock | learnt | own, "the file that is predicted"
        if (own := controls.get("spans" if self._task == "tagging" else "label")) and (stock | own)["type"] in kinds:
            return stock | own, "the file that is predicted"
        return stock | learnt, "the training file" if learnt else "Label Studio's stock template"

    def _data_key(self, tool: Json, row: Row) -> str:
        read = self._trained.get("text") or [self._trained.get("words")]
        key = read[0] if "tool" in self._trained else "text"
        holders = [name for name, value in row.get("cells", {}).items() if value == row.get("text", ())] if tool else []
        return (key if key in holders or not holders else holders[0]).removeprefix("data.")

    def _prediction(self, row: Row, text: str, record: Record, control: Json) -> Json:
        """The `score` is that of the least sure decision, so that doubtful tasks can be sorted first."""
        if self._task == "tagging":
            results = [
                {"id": f"span{number}", **control, "value": place | _value(control, [label]), "score": score}
                for number, (place, label, score) in enumerate(_regions(row, text, record), 1)
            ]
            return {"score": min(record["word_scores"], default=1.0), "result": results}
        if self._task == "classification":
            labels, score = [record["label"]], record["score"]
        else:
            labels = record["labels"]
            score = min(chance if label in labels else 1 - chance for label, chance in record["probabilities"].items())
        return {"score": score, "result": [control | {"value": _value(control, labels)}] if labels else []}


def _value(control: Json, labels: Iterable[object]) -> Json:
    kind = control["type"]
    return {kind: [name.split(" / ") if kind == "taxonomy" else name for name in map(str, labels)]}


def _regions(row: Row, text: str, record: Record) -> Iterator[tuple[Json, str, float]]:
    """Label Studio counts code points, as Python does."""
    words, is_text = record["words"], "text" in row
    starts = list(accumulate((len(word) + 1 for word in words), initial=0))
    if "entities" in record:
        found = [(each["start"], each["end"], each["label"], each["score"]) for each in record["entities"]]
    else:
        places = record["offsets"] if is_text else [(word, word + 1) for word in range(len(words))]
        found = [(*at, tag, p) for at, tag, p in zip(places, record["tags"], record["word_scores"], strict=True)]
    for first, after, label, score in found:
        start, end = (first, after) if is_text else (starts[first], starts[after] - 1)
        if start < end:
            yield {"start": start, "end": end, "text": text[start:end]}, label, score


def _data(row: Row, text: str, key: str, tool: Json) -> Json:
    """The row's own columns, with its text under `key`."""
    cells = {name: value for name, value in row["cells"].items() if name not in tool.get("controls", {})}
    data = {name.removeprefix("data.") if tool else name: value for name, value in cells.items()}
    if (other := data.get(key, text)) != text and str(other).strip() not in ("", "None"):
        spare = key
        while spare in data:
            spare = f"original_{spare}"
        data[spare] = other
    # JSON has no NaN, and Label Studio refuses a file with one.
    return json.loads(json.dumps(data | {key: text}), parse_constant=lambda _: None)
