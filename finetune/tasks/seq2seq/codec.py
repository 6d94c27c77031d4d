"""Sources with their targets, and generated ids to texts."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from evaluators import Evaluator
from evaluators.generation import GenerationEvaluator
from finetune.model.text.long_texts import in_batches, opening, tokenizer_lock, whole_ids
from finetune.model.text.markers import Markers
from finetune.schema import Example, Pairs, Record, Row, Scored, Shown
from finetune.settings.generation import SAMPLING_OPTIONS
from finetune.tasks.codec import Arrays, about
from finetune.tasks.shared.language.codec import Ids, LanguageCodec
from finetune.tasks.shared.mistakes import MOST_SAMPLES, shown
from finetune.texts import spread

_SCORED_CHARACTERS = 100_000  # of a reference; ROUGE-L needs memory for each pair of words


class _Reference(NamedTuple):
    source: str
    target: str


class TextsOrLoss(GenerationEvaluator):
    """The default for a model from parts. Tokenized rows have no texts to compare, and then the loss decides."""

    metric = None

    def evaluate(self, predictions: Sequence, references: Sequence) -> Example:
        return {} if None in predictions else super().evaluate(predictions, references)


class Seq2SeqCodec(LanguageCodec):
    options = ("max_new_tokens", *SAMPLING_OPTIONS)
    usual_new_tokens = 128
    row_keys = "a 'source' and a 'target'"

    def evaluator(self) -> Evaluator:
        return GenerationEvaluator() if "task" in self.saved else TextsOrLoss()

    def texts_to_learn(self, row: Example) -> list[str]:
        return [self.input_text(row), *(self._used(target) for target in self._targets(row))]

    def targets_among(self, texts: list[tuple[str, Ids]]) -> list[tuple[str, Ids]]:
        return texts[1:]

    def ids_to_learn(self, texts: list[list[str]]) -> list[list[Ids]]:
        sources = whole_ids(self.tokenizer, [group[0] for group in texts])
        targets = iter(self.target_ids([text for group in texts for text in group[1:]]))
        return [[source, *islice(targets, len(group) - 1)] for source, group in zip(sources, texts, strict=True)]

    def examples_of(self, row: Example, ids: list[Ids]) -> list[Row]:
        source, examples = self.input_of(row, ids[0]), []
        for target, labels in zip(self._targets(row), ids[1:], strict=True):
            example = {
                "labels": labels[: self.max_length],  # a cut takes the end token too
                "truncated": source["truncated"] or len(labels) > self.max_length,
                "for_decoding": source["for_decoding"] | {"target": target},
            }
            examples.append(source | example)
        return examples

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return [{"text": self.decoded(ids).strip()} for ids in outputs]

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        written = zip(self.decode(outputs), examples, strict=True)
        return [(record["text"], _Reference(**example["for_decoding"])) for record, example in written]

    def mistakes(self, scored: Scored) -> Shown | None:
        if not all(hasattr(reference, "source") for _, reference in scored.decoded):  # the rows came tokenized
            return None
        sources = list(dict.fromkeys(reference.source for _, reference in scored.decoded))
        items = [
            {"texts": [shown(source)], "predicted": shown(text), "expected": shown(targets[0])}
            for source, (text, targets) in spread(list(zip(sources, scored.finished, strict=True)), MOST_SAMPLES)
        ]
        return {"kind": "generations", "items": items}

    def finish(self, pairs: Pairs) -> Pairs:
        """One pair for each source, with all its targets as references."""
        if not all(isinstance(reference, _Reference) for _, reference in pairs):
            return pairs
        grouped: dict[str, tuple[str, list[str]]] = {}
        for text, (source, target) in pairs:
            grouped.setdefault(source, (text, []))[1].append(target[:_SCORED_CHARACTERS])
        return list(grouped.values())

    def details(self, scored: Scored) -> Iterable[Row]:
        """Of each source's first row."""
        firsts: dict[str, Row] = {}
        for row in scored.rows if all(isinstance(each, _Reference) for _, each in scored.decoded) else ():
            firsts.setdefault(self.text_in(row, "source", "text"), row)
        return map(about, firsts.values())

    def input_text(self, row: Example) -> str:
        return self._used(self.frame_markers.removed_from(self.text_in(row, "source", "text")))

    def input_of(self, row: Example, ids: Ids, **options: int) -> Row:
        before, after = self.frame
        room = self.max_length - len(before) - len(after)
        return {
            "input_ids": before + ids[:room] + after or self.ends[:1],
            "truncated": len(ids) > room,
            "for_decoding": {"source": self.text_in(row, "source", "text")},
        }

    def _used(self, text: str) -> str:
        return opening(self.tokenizer, text, self.max_length)

    def _targets(self, row: Example) -> list[str]:
        return [self._target_markers.removed_from(text) for text in self.texts_in(row, "target")]

    @cached_property
    def _target_markers(self) -> Markers:
        return self.markers(self.frame[0], self.frame[1] + self.ends)

    def target_ids(self, texts: list[str]) -> list[Ids]:
        found = []
        for batch in in_batches(texts, len):
            with tokenizer_lock():
                found += self.tokenizer(text_target=batch, verbose=False)["input_ids"]
        ends = set(self.ends)
        return [ids if ends & set(ids[-2:]) else [*ids, self.ends[0]] for ids in found]  # mBART's language code is last
