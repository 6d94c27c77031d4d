"""Texts that are read apart, and their embeddings' cosines."""

from collections.abc import Mapping, Sequence

import numpy as np

from evaluators import Evaluator
from evaluators.similarity import RetrievalEvaluator, SimilarityEvaluator, rank_positives
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.schema import Pairs, Record, Row, Scored, Shown
from finetune.tasks.codec import Arrays, Codec, texts_of
from finetune.tasks.shared.mistakes import largest_errors, worst
from finetune.tasks.similarity.reader import number


class SimilarityCodec(Codec):
    """A row has `texts`: two with a `label`, or else an anchor, its positive and any negatives."""

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        examples = super().encode([self._checked(row) for row in rows])
        if not self.is_scored:
            for example in examples:
                # Below 2**63, to fit a tensor. Texts that differ only in what the tokenizer drops get the same id.
                example["text_ids"] = [int(digest([each["input_ids"]]), 16) >> 1 for each in example["inputs"]]
        return examples

    def evaluator(self) -> Evaluator:
        return SimilarityEvaluator() if self.is_scored else RetrievalEvaluator()

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return list(map(self._record, outputs))

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        return super().pairs([float(a @ b) for a, b in outputs] if self.is_scored else outputs, targets, examples)

    def target_of(self, example: Row) -> object:
        return example["label" if self.is_scored else "text_ids"]

    def score_of(self, cosine: float) -> float:
        """A cosine in the units of the training scores."""
        return float(np.interp(cosine, (0, 1), self.head["score_range"]))

    def mistakes(self, scored: Scored) -> Shown:
        if self.is_scored:
            in_scale = [(self.score_of(cosine), score) for cosine, score in scored.finished]
            return largest_errors(self, scored._replace(finished=in_scale))
        ranks = {
            place: record["rank"] for place, (record, _) in enumerate(scored.finished) if (record["rank"] or 1) > 1
        }
        return worst("positives", ranks, self, scored, lambda _: {"predicted": None, "expected": None})

    def finish(self, pairs: Pairs) -> Pairs:
        if self.is_scored:
            return pairs
        return [(record, {"rank": 1}) for record in rank_positives(*zip(*pairs, strict=True))]

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        return super().encode([self.as_row(item) for item in inputs])

    def as_row(self, item: object) -> Row:
        if isinstance(item, list | tuple) and item:
            return {"texts": list(item)}
        return {"texts": _texts(item) if isinstance(item, Mapping) else texts_of(item, [1, 2, 3])}

    @property
    def is_scored(self) -> bool:
        return self.head["loss"] == "cosine"

    def _record(self, embeddings: np.ndarray) -> Row:
        if len(embeddings) == 1:
            return {"embedding": embeddings[0].tolist()}
        cosine, *others = (embeddings[1:] @ embeddings[0]).clip(-1, 1).tolist()
        record = {"similarity": cosine}
        if self.is_scored:
            record["score"] = self.score_of(cosine)
        return record | ({"negative_similarities": others} if others else {})

    def _checked(self, row: Row) -> Row:
        texts = _texts(row)
        where, score = row.get("origin") or f"Row {row!r:.120}", row.get("label", row.get("score"))
        if self.is_scored:
            if len(texts) != 2 or score is None:
                raise FinetuneError(
                    f"{where}: the cosine loss takes two texts and a 'label'. "
                    "For positive pairs or triplets, give the head loss='contrastive'."
                )
            return {"texts": texts, "label": number(score, where, "score")}
        if len(texts) < 2 or score is not None:
            raise FinetuneError(
                f"{where}: the contrastive loss takes an anchor, its positive and any negatives, without a score. "
                "For scored pairs, give the head loss='cosine'."
            )
        return {"texts": texts}


def _texts(row: object) -> list[str]:
    texts = None
    if isinstance(row, Mapping):
        texts = row.get("texts", [row[key] for key in ("text", "text_pair") if key in row])
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise FinetuneError(f"A row is a dictionary with a list of strings under 'texts'; got {row!r:.120}.")
    return list(texts)
