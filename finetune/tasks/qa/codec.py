"""Questions beside windows of their contexts, and the spans that answer them."""

from collections.abc import Mapping, Sequence

import numpy as np

from evaluators import Evaluator
from evaluators.qa import QAEvaluator, answer_f1
from finetune.errors import FinetuneError
from finetune.model.text.markers import markers_of
from finetune.model.text.unknown_tokens import Vocabulary
from finetune.notices import noticing
from finetune.schema import Example, Pairs, Record, Row, Scored, Shown
from finetune.tasks.codec import Arrays, Codec, texts_of, without
from finetune.tasks.qa.answers import Answer, locate, parse_answers
from finetune.tasks.qa.reader import QUESTION_NOTICE, answer_faults
from finetune.tasks.qa.spans import Span, best_spans, token_range, window_labels, windowed
from finetune.tasks.shared.mistakes import shown, worst
from finetune.tasks.shared.windows import check_size
from finetune.texts import clipped
from heads.labels import IGNORED_LABEL

_AROUND_AN_ANSWER = 150
_NOTICES = {
    "dropped": "an answer of which the tokenizer keeps nothing; it counts in scores, but is not learnt",
    "long": "an answer longer than --max-answer-length, which cannot be predicted whole",
    "split": "an answer that no window holds whole. Raise --window-overlap or --max-length",
    "unanswerable": "no answer, but this model always gives one. Train on such questions (from parts, abstains=True)",
}


class QACodec(Codec):
    options = ("top_k",)

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        if (upstream := self.tokenizing) is None:
            return list(rows)
        for row in rows:
            if not (isinstance(row, Mapping) and all(isinstance(row.get(key), str) for key in ("question", "context"))):
                raise FinetuneError(f"A row needs strings under 'question' and 'context'; got {row!r:.120}.")
            check_size(row, [row["context"]])
        texts = [row["question"] for row in rows], [row["context"] for row in rows]
        overlap = self.head["window_overlap"]
        examples = list(windowed(upstream.tokenizer, *texts, upstream.max_length, overlap, markers_of(upstream)))
        Vocabulary(upstream.tokenizer).check_examples(examples)
        with noticing(len(rows)) as notices:
            for row, example in zip(rows, examples, strict=True):
                if "id" in row:
                    example["for_decoding"]["id"] = row["id"]
                if "answers" in row:
                    origin = row.get("origin") or f"The question {row['question']!r:.80}"
                    try:
                        answers = parse_answers(row["answers"])
                    except ValueError as error:
                        raise FinetuneError(f"{origin}: {error}.") from None
                    for fault in self._add_labels(example, answers):
                        notices.add(fault, origin, QUESTION_NOTICE)
        return examples

    def _add_labels(self, example: Row, answers: list[Answer]) -> list[str]:
        """Teach the first answer that is in the context. Returns what the user should hear of."""
        decoding = example["for_decoding"]
        decoding["answers"] = [answer.text for answer in answers]
        places = [locate(answer, decoding["context"]) for answer in answers]
        ranges = [place and token_range(decoding, *place) for place in places]
        tokens = next(filter(None, ranges), None)
        labels = window_labels(decoding["windows"], tokens)
        example["labels"] = [[IGNORED_LABEL] * 2 for _ in labels] if answers and tokens is None else labels
        applies = {
            "dropped": any(place and not found for place, found in zip(places, ranges, strict=True)),
            "long": tokens is not None and tokens[1] - tokens[0] >= self.head["max_answer_length"],
            "split": any(IGNORED_LABEL in pair for pair in labels),
            "unanswerable": not answers and not self.head["abstains"],
        }
        return [*answer_faults(answers, places), *(notice for key, notice in _NOTICES.items() if applies[key])]

    def as_row(self, item: object) -> Row:
        if isinstance(item, Mapping):
            return without(item, "answers")
        return dict(zip(("question", "context"), texts_of(item, [2]), strict=True))

    def joined(self, outputs: list[np.ndarray], example: Row) -> object:
        return [each[: len(window["input_ids"])] for each, window in zip(outputs, example["inputs"], strict=True)]

    def confidence(self, decoded: Record, finished: Record) -> float:
        return finished["score"]

    def evaluator(self) -> Evaluator:
        return QAEvaluator(by_kind=self.head["abstains"])

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), top_k: int = 0, **options: int) -> list[Record]:
        found = self._spans(outputs, examples, top_k or 1)
        records = self._decided([_candidate(decoding, spans) for decoding, spans in found])
        if top_k:
            for record, (decoding, spans) in zip(records, found, strict=True):
                record["top_k"] = [_record(decoding, span) for span in spans]
        return records

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        found = self._spans(outputs, examples, 1)
        if any("answers" not in decoding for decoding, _ in found):
            raise FinetuneError("Some rows to score have no 'answers'. Add them; [] marks a question that has none.")
        return [(_candidate(decoding, spans), decoding["answers"]) for decoding, spans in found]

    def calibrate(self, pairs: Pairs) -> dict[str, float]:
        """The threshold of the best F1. Questions of one kind alone would push it to an extreme."""
        pairs = [(record, golds) for record, golds in pairs if record["answer"] and np.isfinite(record["margin"])]
        if not self.head["abstains"] or len({bool(golds) for _, golds in pairs}) < 2:
            return {}
        margins, places = np.unique([record["margin"] for record, _ in pairs], return_inverse=True)
        gains = [answer_f1("", golds) - answer_f1(record["answer"], golds) for record, golds in pairs]
        thresholds = np.concatenate([margins[:1] - 1, (margins[:-1] + margins[1:]) / 2, margins[-1:] + 1])
        totals = np.concatenate([[0], np.bincount(places, gains).cumsum()])
        best = thresholds[totals >= totals.max() - 1e-9]
        return {"no_answer_threshold": float(min(best, key=abs))}

    def finish(self, pairs: Pairs) -> Pairs:
        records = self._decided([record for record, _ in pairs])
        return [(record, golds) for record, (_, golds) in zip(records, pairs, strict=True)]

    def mistakes(self, scored: Scored) -> Shown:
        def in_context(place: int) -> Shown:
            (record, golds), row = scored.finished[place], scored.rows[place]
            context = row["context"]
            middle = record["start"] if record["answer"] else max(context.find(golds[0]), 0)
            start = max(middle - _AROUND_AN_ANSWER, 0)
            excerpt = ("…" if start else "") + clipped(context[start:], 2 * _AROUND_AN_ANSWER)
            answers = {"predicted": shown([record["answer"]] if record["answer"] else []), "expected": shown(golds[:1])}
            return {"texts": [shown(row["question"]), excerpt], **answers}

        records = enumerate(scored.finished)
        wrong = {place: record["score"] for place, (record, golds) in records if not answer_f1(record["answer"], golds)}
        return worst("answers", wrong, self, scored, in_context)

    def _spans(self, outputs: Arrays, examples: Sequence[Row], count: int) -> list[tuple[Row, list[Span]]]:
        if not examples or not all("for_decoding" in example for example in examples):
            raise FinetuneError(
                "Answers can be read only off rows of 'question' and 'context' that finetune tokenizes. "
                "With batches or a collate_fn of your own, pass evaluator=LossEvaluator() or a compute_metrics."
            )
        found = zip((example["for_decoding"] for example in examples), outputs, strict=True)
        return [(each, best_spans(each, logits, self.head["max_answer_length"], count)) for each, logits in found]

    def _decided(self, candidates: list[Row]) -> list[Row]:
        threshold = float(self.head["no_answer_threshold"]) if self.head["abstains"] else -np.inf
        records = []
        for candidate in candidates:
            record = dict(candidate)
            margin, no_answer_score = record.pop("margin"), record.pop("no_answer_score")
            if margin < threshold:
                record |= {"answer": "", "start": 0, "end": 0, "score": no_answer_score, "best_guess": record["answer"]}
            records.append(record)
        return records


def _record(decoding: Example, span: Span) -> Row:
    answer = decoding["context"][span.start : span.end]
    return {"answer": answer, "start": span.start, "end": span.end, "score": span.score}


def _candidate(decoding: Example, spans: list[Span]) -> Row:
    """The best span, with what decides whether it is given."""
    span = spans[0] if spans else Span(0, 0, 1.0, 0.0, 1.0)  # an empty context
    identity = {"id": decoding["id"]} if "id" in decoding else {}
    return identity | _record(decoding, span) | {"margin": span.margin, "no_answer_score": span.no_answer_score}
