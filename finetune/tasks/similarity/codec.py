"""Texts that are read apart, and their embeddings' cosines."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from evaluators import Evaluator
from evaluators.similarity import RetrievalEvaluator, SearchEvaluator, SimilarityEvaluator, rank_positives
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.notices import noticing, report_truncation
from finetune.schema import Example, Pairs, Record, Row, Scored, Shown, count_truncated
from finetune.tasks.codec import Arrays, Codec, texts_of
from finetune.tasks.shared.mistakes import largest_errors, worst
from finetune.tasks.similarity.earlier import has_earlier_parent
from finetune.tasks.similarity.reader import number
from finetune.tasks.similarity.searching import Judgement, searched, searched_with_corpus

_ROLES = ("query", "document")
_NO_PROMPT = (
    "This model has prompts, and a text alone gets none. Give --embed-as (embed_as=) query or document, unless the "
    "texts begin with theirs."
)


class SimilarityCodec(Codec):
    """A row has `texts`: two with a `label`, or else an anchor, its positive and any negatives."""

    options = ("embed_as",)
    prefixes: Mapping[str, str] = {}  # by role, in place of the head's prompts
    selects_by_mrr = False  # as a run of an earlier release did
    _has_scores: bool | None = None  # where the rows are of another kind than the head's
    _told_of_cuts = False

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        examples = self._tokenized([self._checked(row) for row in rows])
        if not self.is_scored:
            for example in examples:
                example["text_ids"] = list(map(text_id, example["inputs"]))
        return examples

    def evaluator(self) -> Evaluator:
        if self.is_scored:
            return SimilarityEvaluator()
        return RetrievalEvaluator() if self.selects_by_mrr or has_earlier_parent() else SearchEvaluator()

    def suit(self, data: object) -> None:
        """Any model can search a corpus, and one that was not trained here takes either kind of rows."""
        row = data[0] if isinstance(data, Sequence) and len(data) else None
        if isinstance(row, Mapping) and ("corpus" in row or self.saved.get("is_published")):
            self._has_scores = row.get("label", row.get("score")) is not None

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return list(map(self._record, outputs))

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        units = list(map(self.of_length_one, outputs))
        if self.is_scored:
            return super().pairs([float(a @ b) for a, b in units], targets, examples)
        texts = [each["texts"][0] if isinstance(each, Mapping) and "texts" in each else None for each in examples]
        return list(zip(units, zip(targets, texts or [None] * len(units), strict=True), strict=True))

    def completed(self, pairs: Pairs, rows: Sequence[Row], run: Callable[[list[Row]], Pairs]) -> Pairs:
        if self.is_scored or not (isinstance(rows[0], Mapping) and "corpus" in rows[0]):
            return pairs
        counts = np.zeros(2, int)

        def embed(texts: list[str]) -> np.ndarray:
            examples = self.embeddable(texts, "document")
            counts[:] += count_truncated(examples), len(examples)
            return np.concatenate([vectors for vectors, _ in run(examples)])

        found = searched_with_corpus(rows, [vectors for vectors, _ in pairs], embed)
        if not self._told_of_cuts:
            report_truncation(int(counts[0]), int(counts[1]), "other corpus")
            self._told_of_cuts = True
        return found

    def target_of(self, example: Row) -> object:
        return example.get("label" if self.is_scored else "text_ids")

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
        if self.is_scored or isinstance(pairs[0][0], Mapping):  # the corpus has been searched
            return pairs
        judgements = [Judgement(text or ids[0], vectors, ids) for vectors, (ids, text) in pairs]
        ranks = rank_positives([each.vectors for each in judgements], [each.names for each in judgements])
        return [
            (record | rank, reference) for (record, reference), rank in zip(searched(judgements), ranks, strict=True)
        ]

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        rows, role = list(map(self.as_row, inputs)), cast(str | None, options.get("embed_as"))
        if role not in (None, *_ROLES):
            raise FinetuneError(f"--embed-as (embed_as=) must be query or document, not {role!r}.")
        alone = [len(row["texts"]) == 1 for row in rows]
        if role and not all(alone):
            raise FinetuneError(
                "--embed-as (embed_as=) is for single texts: of several, the first is the query. "
                "Name one column with --text-column, or leave it out."
            )
        if not role and any(alone) and any(map(self.prompt, _ROLES)) and not self.prompt(None):
            with noticing(len(rows)) as notices:
                notices.add(_NO_PROMPT, "", "{fault}")
        return self._tokenized(rows, role)

    def embeddable(self, texts: Iterable[str], role: str) -> list[Row]:
        return self._tokenized([{"texts": [text]} for text in texts], role)

    def apart(self, example: Row) -> list[Row]:
        """An example for each of its texts."""
        names = [name for name in ("inputs", "prompt_lengths") if name in example]
        return [{name: [example[name][place]] for name in names} for place in range(len(example["inputs"]))]

    def sequences_to_run(self, example: Row) -> Sequence[Example]:
        lengths = example.get("prompt_lengths") or [0] * len(example["inputs"])
        return [each | {"prompt_length": length} for each, length in zip(example["inputs"], lengths, strict=True)]

    def prompt(self, role: str | None) -> str:
        prompts = {**self.head.get("prompts", {}), **self.prefixes}
        return prompts.get(role or self.head.get("default_prompt"), "")

    def of_length_one(self, embeddings: np.ndarray) -> np.ndarray:
        if self.head.get("normalize", True):
            return embeddings
        return embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True).clip(min=1e-12)

    def as_row(self, item: object) -> Row:
        if isinstance(item, list | tuple) and item:
            return {"texts": list(item)}
        return {"texts": _texts(item) if isinstance(item, Mapping) else texts_of(item, [1, 2, 3])}

    @property
    def is_scored(self) -> bool:
        return self.head["loss"] == "cosine" if self._has_scores is None else self._has_scores

    def _tokenized(self, rows: list[Row], role: str | None = None) -> list[Row]:
        """`role` is that of a text alone. An example's `texts` stay as they were given."""

        def prompts_of(texts: list[str]) -> list[str]:
            return [alone] if len(texts) == 1 else [query] + [document] * (len(texts) - 1)

        def spelt(text: str) -> str:
            # A tokenizer lowers letter by letter, and so knows no final sigma.
            return text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\u03c3").lower() if lower_case else text

        alone, query, document = every = list(map(self.prompt, (role, *_ROLES)))
        lower_case, texts = self.head.get("lower_case"), [row["texts"] for row in rows]
        if not (any(every) or lower_case):
            return super().encode(rows)
        prompted = ([spelt(a + b) for a, b in zip(prompts_of(each), each, strict=True)] for each in texts)
        examples = super().encode([row | {"texts": each} for row, each in zip(rows, prompted, strict=True)])
        is_skipped = not self.head.get("pools_prompt", True)
        lengths = {prompt: self._length_of(spelt(prompt)) for prompt in every} if is_skipped else {}
        for example, given in zip(examples, texts, strict=True):
            example["texts"] = given
            if is_skipped:
                example["prompt_lengths"] = [lengths[prompt] for prompt in prompts_of(given)]
        return examples

    def _length_of(self, prompt: str) -> int:
        """As sentence-transformers counts it: with a start token, and without an end token."""
        ids = self.text.encode([{"text": prompt}])[0]["input_ids"]
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids) if prompt else 0

    def _record(self, embeddings: np.ndarray) -> Row:
        if len(embeddings) == 1:
            return {"embedding": embeddings[0].tolist()}
        embeddings = self.of_length_one(embeddings)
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
        if "corpus" in row:  # so that a run notices if these change
            return {"texts": texts, "for_decoding": {"corpus": row["corpus"]["digest"], "gain": row.get("relevance")}}
        return {"texts": texts}


def text_id(sequence: Example) -> int:
    """Below 2**63, to fit a tensor. Texts that differ only in what the tokenizer drops get the same id."""
    return int(digest([sequence["input_ids"]]), 16) >> 1


def _texts(row: object) -> list[str]:
    texts = None
    if isinstance(row, Mapping):
        texts = row.get("texts", [row[key] for key in ("text", "text_pair") if key in row])
    if not (isinstance(texts, list | tuple) and texts and all(isinstance(text, str) for text in texts)):
        raise FinetuneError(f"A row is a dictionary with a list of strings under 'texts'; got {row!r:.120}.")
    return list(texts)
