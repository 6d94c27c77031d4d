"""A pair as one example with the sequences of both answers, and the scores of its margins."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from evaluators.base import Evaluator, mean
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model.text.chats import CONTEXT_ONLY, learnt_places
from finetune.schema import Example, Row, Scored, Scores
from finetune.tasks.causal_lm.codec import CausalLMCodec, answer_tokens
from finetune.tasks.codec import about
from finetune.tasks.shared.language.codec import Ids, is_tokenized
from finetune.tasks.shared.language.messages import messages_of
from heads.labels import IGNORED_LABEL

_SIDES = ("chosen", "rejected")


class RewardEvaluator(Evaluator):
    """A prediction is a pair's margin: the reward of its chosen answer less that of its rejected one."""

    metric = "reward_accuracy"
    resamples = 50

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        margins = np.asarray(predictions, float)
        return {
            "reward_accuracy": mean((np.sign(margins) + 1) / 2),  # a tie counts half, as every pair does at the start
            "reward_margin": mean(margins),
            "loss": mean(np.logaddexp(0, -margins)),
        }


class PreferenceCodec(CausalLMCodec):
    """An example's `for_decoding` has the count of each answer's `targets`, and a `key` that its tokens decide."""

    row_keys = "a 'prompt', a 'chosen' and a 'rejected', as three texts or three lists of messages"
    why_skipped = "has two answers with the same tokens, as far as --max-length keeps them, and is skipped"

    def evaluator(self) -> Evaluator:
        return RewardEvaluator()

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        if any(map(is_tokenized, rows)):
            raise FinetuneError(f"The task preference takes no token ids. Give each row {self.row_keys}.")
        return super().encode(rows)

    def texts_to_learn(self, row: Example) -> list[str]:
        chosen, rejected = self._sides(row)
        return super().texts_to_learn(chosen) + super().texts_to_learn(rejected)

    def examples_of(self, row: Example, ids: list[Ids]) -> list[Row]:
        rows = self._sides(row)
        middle = 3 * (len(learnt_places(rows[0]["messages"])) if "messages" in rows[0] else 1)
        parts = ids[:middle], ids[middle:]
        longest = max(len(answer_tokens(*part[:3])) for part in parts) + 1
        chosen, rejected = sides = [self.answers(side, part, longest) for side, part in zip(rows, parts, strict=True)]
        inputs = [{key: each[key] for key in ("input_ids", "labels")} for each in chosen + rejected]
        if inputs[: len(chosen)] == inputs[len(chosen) :]:
            return []
        targets = [sum(label != IGNORED_LABEL for each in side for label in each["labels"][1:]) for side in sides]
        known = {"targets": targets, "key": int(digest([*inputs, targets]), 16) >> 1}
        return [
            {"inputs": inputs, "truncated": any(each["truncated"] for each in chosen + rejected), "for_decoding": known}
        ]

    def as_row(self, item: object) -> Row:
        if isinstance(item, Mapping) and isinstance(item.get("prompt"), list):
            return {"messages": item["prompt"], "tools": item.get("tools")}
        return super().as_row(item)

    def details(self, scored: Scored) -> Iterable[Row]:
        rows = scored.rows if len(scored.rows) == len(scored.finished) else ()
        return (about(row) | {key: row[key] for key in ("prompt", *_SIDES)} for row in rows)

    def _sides(self, row: Example) -> list[Row]:
        """As two rows for causal-lm."""
        given = [row.get(key) for key in ("prompt", *_SIDES)]
        common = {key: row[key] for key in ("origin", "tools") if key in row}
        if all(isinstance(each, str) for each in given):
            return [common | {"prompt": given[0], "completion": answer} for answer in given[1:]]
        if not all(isinstance(each, list) for each in given):
            raise ValueError(f"a row needs {self.row_keys}")
        asked = [each | {CONTEXT_ONLY: True} if each["role"] == "assistant" else each for each in messages_of(given[0])]
        return [common | {"messages": asked + messages_of(answer)} for answer in given[1:]]
