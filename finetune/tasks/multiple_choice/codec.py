"""A question beside each of its choices, and their scores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from statistics import fmean

from evaluators import ClassificationEvaluator, Evaluator, FunctionEvaluator
from finetune.errors import FinetuneError
from finetune.model.text.long_texts import ending, opening, tokenizer_lock, whole_ids
from finetune.model.text.markers import markers_of
from finetune.schema import Pairs, Record, Row, Scored, Shown
from finetune.tasks.codec import Arrays
from finetune.tasks.multiple_choice.questions import Question
from finetune.tasks.shared.choices import ChoosingCodec
from finetune.tasks.shared.mistakes import shown, worst


class MultipleChoiceCodec(ChoosingCodec):
    """A row has a `question`, perhaps a `context`, `choices` and a `label`. An int is always an index from 0."""

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        return self._examples(rows, labelled=True)

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        return self._examples(list(map(self.as_row, inputs)), labelled=False)

    def as_row(self, item: object) -> Row:
        if isinstance(item, tuple | list) and len(item) in (2, 3):
            return dict(zip(("question", "choices", "context"), item, strict=False))
        return super().as_row(_checked(item))

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return [
            self._record(self.probabilities(scores).tolist(), Question(*example["for_decoding"]), **options)
            for scores, example in zip(outputs, examples, strict=True)
        ]

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        pairs = zip(outputs, map(int, targets), strict=True)
        return [(self.guess(scores, range(len(scores)), target), target) for scores, target in pairs]

    def sure_part(self, record: Record, least: float) -> tuple[object, Row]:
        return record["label"], {} if record["score"] >= least else dict.fromkeys(("label", "index", "choice"))

    def evaluator(self) -> Evaluator:
        evaluator = FunctionEvaluator(_accuracy, "accuracy")
        evaluator.resamples = ClassificationEvaluator.resamples
        return evaluator

    def mistakes(self, scored: Scored) -> Shown:
        def texts(place: int) -> Shown:
            asked, (guess, label) = Question.of(scored.rows[place]), scored.finished[place]
            given = [text for text in (asked.context, asked.question) if text]
            found = {"texts": given, "expected": asked.choices[label], "predicted": asked.choices[guess]}
            return {name: shown(value) for name, value in found.items()}

        return worst("mistakes", self.confident_mistakes(scored), self, scored, texts)

    def _examples(self, rows: Sequence[Row], labelled: bool) -> list[Row]:
        limit, examples = self.text.max_length, list[Row]()
        for row in map(_checked, rows):
            with _naming(row):
                asked = Question.of(row)
                more = {"label": _index(row.get("label"), asked)} if labelled else {"for_decoding": asked}
            examples.append({"texts": [(asked.asked, choice) for choice in asked.choices], **more})
        examples = super().encode(examples)
        for row, example in zip(rows, examples, strict=True):
            for pair, sequence in zip(example.pop("texts"), example["inputs"], strict=True):
                del sequence["text"], sequence["text_pair"]
                if sequence.get("truncated"):
                    with _naming(row):
                        sequence |= self._cut(limit, *pair)
        return examples

    def _cut(self, limit: int, first: str, choice: str) -> dict[str, list[int]]:
        """The pair without the start of its first text, so that the context goes first and the choice never."""
        tokenizer, markers = self.tokenizer, markers_of(self.text)
        first = ending(tokenizer, markers.removed_from(first), limit)
        choice = opening(tokenizer, markers.removed_from(choice), limit)
        if len(whole_ids(tokenizer, [choice])[0]) + tokenizer.num_special_tokens_to_add(pair=True) >= limit:
            raise ValueError(
                f"the choice {choice!r:.60} leaves no room for its question in {limit} tokens. "
                "Shorten it, or train with a larger --max-length"
            )
        with tokenizer_lock():
            pair = tokenizer(first, choice, return_attention_mask=False, return_special_tokens_mask=True, verbose=False)
        start, excess = pair.pop("special_tokens_mask").index(0), len(pair["input_ids"]) - limit
        return {name: values[:start] + values[start + excess :] for name, values in pair.items()}

    def _record(self, chances: list[float], asked: Question, top_k: int = 0, probabilities: int = False) -> Row:
        """Its `label` is in the form of the training file's, where this question has that form."""
        labels = asked.names(self.saved.get("columns", {}).get("label_form") or "index")
        labels = labels if len(labels) == len(chances) else asked.names("index")
        ranked = [
            {"label": labels[i], "index": i, "choice": asked.choices[i], "score": chances[i]}
            for i in sorted(range(len(chances)), key=lambda i: -chances[i])
        ]
        details = {"top_k": ranked[:top_k]} if top_k else {}
        return ranked[0] | details | ({"probabilities": chances} if probabilities else {})


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise FinetuneError(f"{row.get('origin') or f'Row {row!r:.120}'}: {error}.") from None


def _checked(row: object) -> Row:
    if not (isinstance(row, Mapping) and "choices" in row):
        raise FinetuneError(f"A row is a dictionary with a 'question' and its 'choices'; got {row!r:.120}.")
    return dict(row)


def _index(label: object, asked: Question) -> int:
    if not isinstance(label, Integral):
        return asked.place(label)
    if not 0 <= int(label) < len(asked.choices):
        raise ValueError(f"the label {label} is no index of its {len(asked.choices)} choices. Count from 0")
    return int(label)


def _accuracy(predictions: Sequence[int], answers: Sequence[int]) -> float:
    return fmean(guess == answer for guess, answer in zip(predictions, answers, strict=True))
