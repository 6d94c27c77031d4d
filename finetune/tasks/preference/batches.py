"""Batches of whole pairs, and the log-probabilities of their answers."""

import dataclasses
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from finetune.data.batching import Batcher, MicroBatch
from finetune.model.collation import to_device
from finetune.model.fast.token_scores import TOKEN_SCORES
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.schema import has_several_inputs
from heads.labels import IGNORED_LABEL

_known_to_run_whole: WeakSet[Model] = WeakSet()


class PairBatcher(Batcher):
    """A pair is one target. Prompts to write for are batched as ever."""

    def collate(self, examples: list[Any]) -> MicroBatch:
        if not has_several_inputs(examples[0]):
            return super().collate(examples)
        sequences = super().collate([sequence for example in examples for sequence in example["inputs"]])
        return MicroBatch(sequences.features, len(examples), len(examples), examples)

    def prepared(self, batch: MicroBatch, loss_only: bool) -> MicroBatch:
        """The model's output is then what `answer_scores` takes."""
        if (split := super().prepared(batch, loss_only=True)) is not batch:
            return dataclasses.replace(split, features=split.features | {TOKEN_SCORES: True})
        if self.model not in _known_to_run_whole:
            _known_to_run_whole.add(self.model)
            logger.info(
                "The model runs whole, so the answers are scored from its full logits, which takes more memory."
            )
        return dataclasses.replace(batch, features={k: v for k, v in batch.features.items() if k != "labels"})


def answer_scores(output: Tensor, batch: MicroBatch) -> Tensor:
    """For each pair, the log-probabilities of its chosen and its rejected answer."""
    examples = batch.examples or []
    if output.dim() == 3:
        labels = torch.tensor([label for each in examples for side in each["inputs"] for label in side["labels"]])
        is_target = labels != IGNORED_LABEL
        places = batch.features["attention_mask"].nonzero()[is_target]  # whichever side the padding is on
        places, targets = to_device((places, labels[is_target]), output.device)
        output = output[places[:, 0], places[:, 1] - 1].float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    counts = [count for each in examples for count in each["for_decoding"]["targets"]]
    return torch.stack([part.sum() for part in output.split(counts)]).view(-1, 2)
