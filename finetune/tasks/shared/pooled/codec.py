"""Texts or pairs with a label each, for a head that pools."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence

from finetune.errors import FinetuneError
from finetune.schema import Example, Row, sequences_of
from finetune.tasks.codec import Codec, texts_of
from finetune.tasks.shared.windows import in_windows
from heads.labels import Label

UNKNOWN_LABEL_REMEDY = (
    "Correct or remove the row, or train with that label. evaluate --count-unknown-labels scores it as a mistake"
)


class PooledCodec(Codec):
    """`saved["windows"] = {"overlap": N or None}` reads long texts in windows."""

    checks_inputs = True

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        if self.tokenizing is None:
            return list(rows)  # a user's upstream reads its own rows, labels too
        windows = self.saved.get("windows") if all(isinstance(row, Mapping) for row in rows) else None
        examples = super().encode(
            rows if windows is None else in_windows(self.tokenizing, rows, windows.get("overlap"))
        )
        wanted = self.head.get("inputs", 1)
        for number, example in enumerate(examples):
            origin = example.pop("origin", None)
            example.pop("group", None)
            try:
                if self.checks_inputs and (given := len(sequences_of(example)) if windows is None else 1) != wanted:
                    raise ValueError(
                        f"the head takes {wanted} input(s), not {given}. Match its inputs= and the 'texts'"
                    )
                if (key := "labels" if "labels" in example else "label") in example:
                    self.encode_label(example, key)
            except ValueError as error:
                where = origin or f"Row {str(rows[number])[:120]}"
                raise FinetuneError(f"{where}: {error}.") from None
        return examples

    @abstractmethod
    def encode_label(self, example: Row, key: str) -> None:
        """Replace the label under `key` with what the head takes, or raise a ValueError."""

    def classes_of(self, example: Example) -> Collection[int]:
        """Those that a training example helps to place."""
        return ()

    def as_row(self, item: object) -> Row:
        inputs = self.head.get("inputs", 1)
        return super().as_row(item) if inputs == 1 or isinstance(item, Mapping) else {"texts": texts_of(item, [inputs])}


def unknown_labels(examples: Sequence[Row], count: int) -> list[list[Label]]:
    """For each example, its labels that the head lacks."""
    rows = (each if isinstance(each, dict) else {} for each in examples or [{}] * count)
    return [row.get("for_decoding", {}).get("unknown", []) for row in rows]


def ranked_details(
    labels: Sequence[Label], scores: Sequence[float], top_k: int | None = None, probabilities: int = False
) -> tuple[list[tuple[Label, float]], Row]:
    """The labels with their scores, the likeliest first, and what the options of `predict` add to a record."""
    ranked = sorted(zip(labels, scores, strict=True), key=lambda entry: -entry[1])
    details: Row = {}
    if top_k:
        details["top_k"] = [{"label": label, "score": score} for label, score in ranked[:top_k]]
    if probabilities:
        details["probabilities"] = dict(zip(labels, scores, strict=True))
    return ranked, details
