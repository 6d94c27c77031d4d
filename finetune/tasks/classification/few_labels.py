"""With few rows a class, the body learns to put each text near others of its class, and the head is fitted to that."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.batching import MicroBatch
from finetune.data.inference import call_model
from finetune.model.sequential import Model
from finetune.objective import Loss
from finetune.schema import Calibration, Example, Pairs, Row, State
from finetune.scoring.calibration import calibrated
from finetune.tasks.classification.model import ClassificationTask
from finetune.tasks.classification.self_training import nearest, self_trained
from finetune.tasks.shared.choices import likeliest, logits_of
from finetune.tasks.shared.pooled.fitting import FittedStart, Material, inputs_of
from finetune.tasks.shared.pooled.linear import Fitter, Layer

_SHARPNESS = 10  # on the cosines
_WEIGHT_OF_A_NAME = 2
_AGREEMENT_TO_STAY, _PULL_TO_THE_START = 0.6, 2
_FOLDS, _ENOUGH_TO_CALIBRATE_BY = 5, 300
_EARNED_GROWTH = 1.09  # up to which wider margins come with more right answers
_WORD = re.compile(r"[^\W\d_]{3}|[^\x00-\u024f]")
_ABBREVIATION = re.compile(r"[A-Z]{1,4}")


class Contrast(FittedStart):
    """Each text must pick one of its own class among all other training texts and the classes' `names`.

    Those are remembered as they were last computed, and not taken from the batch. So the loss is a mean over single
    examples, and any split of a batch gives the same update. `for_decoding["row"]` is an example's place in the memory.

    Where the pretrained vectors already suit the classes, each text is also held near its own, so less is forgotten.
    """

    capturable = False

    def __init__(
        self,
        material: Material,
        task: ClassificationTask,
        names: Sequence[Example],
        unlabelled: Sequence[Example],
        folds: Callable[[int], np.ndarray],
    ) -> None:
        """`folds` deals the training rows into so many."""
        super().__init__(material)
        self._folds = folds
        self._task, self._names, self._unlabelled = task, list(names), list(unlabelled)
        self._labels = torch.tensor([each["label"] for each in (*material.examples.examples, *names)])
        # A name is trained on once an epoch, beside its class's first row, and so takes no step of its own.
        firsts = {each["label"]: place for place, each in reversed(list(enumerate(material.examples.examples)))}
        count = len(material.examples.examples)
        self._name_beside = {
            firsts[each["label"]]: count + i for i, each in enumerate(names) if each["label"] in firsts
        }
        self._memory = torch.zeros(0)  # unit vectors; zero for a row that is yet to be seen
        self._anchors = torch.zeros(0)  # the memory at the start, or zero
        self._fresh: dict[int, Tensor] = {}

    def loss(self, model: Model, batch: MicroBatch) -> Loss:
        rows = [each["for_decoding"]["row"] for each in batch.examples or ()]
        named = [self._name_beside[row] for row in rows if row in self._name_beside]
        names = [self._names[place - len(self._labels)] for place in named]
        rows += named
        with inputs_of(model.head.norm) as inputs:
            call_model(model, self.material.batcher.collate([*(batch.examples or ()), *names]).on(self.device))
        with torch.autocast(self.device.type, enabled=False):
            vectors = functional.normalize(inputs[0].float())
            self._fresh.update(zip(rows, vectors.detach().cpu(), strict=True))
            self._memory, self._anchors, self._labels = (
                each.to(self.device) for each in (self._memory, self._anchors, self._labels)
            )
            own = torch.tensor(rows, device=self.device)
            others = (own[:, None] != torch.arange(len(self._memory), device=self.device)) & self._memory.any(1)
            alike = others & (self._labels[own, None] == self._labels)
            scores = _SHARPNESS * vectors @ self._memory.T
            chances = scores.where(others, -1e4).log_softmax(1)
            # Finding any of its class lets a class have several clusters. Finding each of them pulls it together.
            of_any, of_each = chances.where(alike, -1e4).logsumexp(1), (chances * alike).sum(1) / alike.sum(1).clamp(1)
            losses = -(of_any + of_each) / 2 * alike.any(1)  # a class's only row has none to find
            anchors = self._anchors[own]
            losses = losses + _PULL_TO_THE_START * (anchors * (anchors - vectors)).sum(1)
            return Loss(losses @ self._task.weights_of(self._labels[own].cpu()).to(losses) / batch.targets)

    def finish_step(self, is_bad: Tensor) -> None:
        fresh = {row: vector for part in self.runtime.gather(self._fresh) for row, vector in part.items()}
        self._fresh = {}
        if fresh and not is_bad:
            self._memory[list(fresh)] = torch.stack(list(fresh.values())).to(self._memory.device)

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        labelled = [*(rows := self.trained_on(is_whole)), *self._names]
        is_passing = is_start and not is_whole and self.material.examples.late  # never the model that is handed over
        if (vectors := self.vectors_of([*labelled, *([] if is_passing else self._unlabelled)], should_stop)) is None:
            return False
        if is_start:
            places = [*(each["for_decoding"]["row"] for each in rows), *range(-len(self._names), 0)]
            self._memory = vectors.new_zeros(len(self._labels), vectors.shape[1])
            self._memory[places] = functional.normalize(vectors[: len(labelled)]).nan_to_num()
            self._anchors = self._memory * (_agreement(self._memory[places], labelled) >= _AGREEMENT_TO_STAY)
        return self.fit_head(partial(self._fit, len(rows)), vectors, labelled, should_stop)

    def calibration(self, pairs: Pairs, earlier: Calibration | None, is_start: bool) -> Calibration | None:
        """A few dev rows tell little about accuracy, but they do show how far the logits have grown since the start.

        So a model that stays near its start takes that one's findings, from heads that are fitted out of fold.
        """
        top_two = np.sort(logits_of(pairs))[:, -2:]
        if not 0 < (margin := float(np.diff(top_two).mean())) < np.inf:
            return None
        if not is_start:
            if earlier is None or "start" not in earlier:
                return None
            temperature, growth = earlier["start"][0], margin / earlier["start"][1]
            return earlier | {"temperature": temperature * growth / min(max(growth, 1), _EARNED_GROWTH)}
        is_self_trained = self._unlabelled and not self.material.examples.late
        if len(pairs) >= _ENOUGH_TO_CALIBRATE_BY or is_self_trained or not self._anchors.any():
            return None
        logits, labels = self._out_of_fold()
        found = calibrated(likeliest(logits, labels), likeliest(logits, labels), len(labels))
        return found | {"start": [found["temperature"], margin]} if found and len(labels) > len(pairs) else None

    def _out_of_fold(self) -> tuple[np.ndarray, np.ndarray]:
        """The starting model's logits for the training rows, and their labels."""
        folds, count = torch.from_numpy(self._folds(_FOLDS)), len(self.model.head.labels)
        places = [*range(len(folds)), *range(-len(self._names), 0)]
        vectors, labels = self._anchors.cpu()[places], self._labels.cpu()[places]
        weights, logits = self._task.weights_of(labels).float(), torch.zeros(len(folds), count)
        weights[: len(folds)] *= _FOLDS / (_FOLDS - 1)  # so that the penalty counts as much as with all rows
        weights[len(folds) :] *= _WEIGHT_OF_A_NAME
        with torch.autocast("cpu", enabled=False):
            for fold in folds.unique() if len(folds.unique()) > 1 else ():
                kept = torch.cat([folds != fold, torch.ones(len(self._names), dtype=torch.bool)])
                layer = Fitter(lambda: None).classes(vectors[kept], labels[kept], count, weights[kept])
                logits[folds == fold] = vectors[~kept] @ layer.weight.T
        return logits.double().numpy(), labels[: len(folds)].numpy()

    def state_dict(self) -> State:
        return {"memory": self._memory, "anchors": self._anchors, "of": self.material.examples.digest}

    def load_state_dict(self, state: State) -> None:
        self._memory, self._anchors = state["memory"], state["anchors"]
        if state["of"] != self.material.examples.digest:  # other rows, which are remembered as they come
            self._memory, self._anchors = torch.zeros(2, len(self._labels), self._memory.shape[-1]).unbind()

    def _fit(self, rows: int, fitter: Fitter, vectors: Tensor, labels: Tensor) -> Layer:
        weights = self._task.weights_of(labels)
        weights[rows:] *= _WEIGHT_OF_A_NAME
        return self_trained(fitter, vectors, labels, len(self.model.head.labels), weights)


def _agreement(vectors: Tensor, examples: Sequence[Example]) -> float:
    """How often a text's nearest has its label, from 0 for chance to 1 for always."""
    labels = torch.tensor([each["label"] for each in examples])
    by_chance = float((labels.bincount() / len(labels)).square().sum())
    found = float((labels[nearest(vectors, 1)] == labels[:, None]).float().mean())
    return (found - by_chance) / max(1 - by_chance, 1e-9)


def name_rows(labels: Sequence[object]) -> list[Row]:
    """A row for each class with its name as the text, unless the names are numbers, codes or abbreviations."""
    texts = [re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(label))).strip() for label in labels]
    words = {re.sub(r"[\d\s]", "", each) for each in texts if _WORD.search(each) and not _ABBREVIATION.fullmatch(each)}
    if 2 * len(words) <= len(labels):
        return []
    return [{"text": text.lower(), "label": label} for text, label in zip(texts, labels, strict=True) if text]
