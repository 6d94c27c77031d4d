"""What a trainer needs of a model's task, whether it has one head or several."""

from collections.abc import Mapping
from pathlib import Path

from finetune.data.batching import Batcher, Collator
from finetune.data.mixing import MixedBatcher
from finetune.errors import FinetuneError
from finetune.model.sequential import Model, MultiHeadModel
from finetune.objective import Objective
from finetune.schema import Rules
from finetune.scores import by_prefix
from finetune.scoring.joint import JointScorer
from finetune.scoring.judging import Scorer
from finetune.scoring.scorers import Conditions, DevScorer
from finetune.tasks.choosing import task_of
from finetune.tracking.generations import SampleGenerations
from finetune.trainer.calibrating import HeadCalibrator
from finetune.training.callbacks import Callback


class OneHead:
    def __init__(self, model: Model, evaluator: object, collate_fn: Collator | None = None) -> None:
        self._model, self.task = model, task_of(model)
        self.batcher = self.task.batcher(collate_fn)
        self._evaluators, self.objective = self.task.evaluators(evaluator), self.task.objective()
        self.calibrators = {"": HeadCalibrator(self.task, has_own_collator=collate_fn is not None)}
        self._has_usual_evaluator = evaluator is None

    def begin(self, checkpoint: Path | None, head_name: str = "") -> None:
        self.task.begin(checkpoint, head_name)
        if self._has_usual_evaluator:
            self._evaluators = self.task.evaluators(None)

    def note_metric(self, metric: str | None) -> None:
        """With the model, so that the same score has an interval wherever it is evaluated."""
        self._model.metadata.pop("metric", None)
        if metric is not None:
            self._model.metadata["metric"] = metric

    def rules(self) -> Rules:
        return self.task.rules()

    def training_data(self, data: object) -> object:
        self.task.expect(data)
        return data

    def callbacks(self, dev_data: object) -> list[Callback]:
        sample = self.task.sampler(next(iter(by_prefix(dev_data).values())))
        return [] if sample is None else [SampleGenerations(sample)]

    def scorer(self, dev_data: object, conditions: Conditions, takes_samples: bool) -> Scorer:
        for rows in by_prefix(dev_data).values():
            self.task.expect(rows)
        scorer = DevScorer(self._model, by_prefix(dev_data), self._evaluators, self.batcher, self.task, conditions)
        scorer.takes_samples, scorer.pick_examples = takes_samples, self.task.codec.mistakes
        if conditions.calibrates:
            self.calibrators[""].scorer, self.task.codec.gives_details = scorer, True
        return scorer


class SeveralHeads:
    """Training data, dev data and evaluators are dictionaries by the heads' names."""

    def __init__(self, model: MultiHeadModel, evaluator: object) -> None:
        self._model, self.objective = model, Objective()
        evaluators = self._by_head({} if evaluator is None else evaluator, "evaluator")
        self._heads = {name: OneHead(model.branch(name), evaluators.get(name)) for name in model.head_names}
        self.batcher: Batcher = MixedBatcher(model, {name: head.batcher for name, head in self._heads.items()})
        self.calibrators = {name: head.calibrators[""] for name, head in self._heads.items()}

    def begin(self, checkpoint: Path | None) -> None:
        for name, head in self._heads.items():
            head.begin(checkpoint, name)

    def note_metric(self, metric: str | None) -> None:
        for name, head in self._heads.items():
            head.note_metric(metric if metric and metric.startswith(f"{name}/") else None)

    def rules(self) -> Rules:
        """The most careful rates, and the longest run, that any head asks for."""
        asked = [head.rules() for head in self._heads.values()]
        return Rules(
            lr_factor=min(each.lr_factor for each in asked),
            head_lr=min((each.head_lr for each in asked if each.head_lr is not None), default=None),
            batch_size=min(each.batch_size for each in asked),
            wanted_steps=max(each.wanted_steps for each in asked),
            fewest_epochs=max(each.fewest_epochs for each in asked),
            most_epochs=max(each.most_epochs for each in asked),
        )

    def training_data(self, data: object) -> object:
        sets = self._by_head(data, "train_data")
        if lacking := [name for name in self._heads if name not in sets]:
            raise FinetuneError(
                f"train_data= has nothing for the head {lacking[0]}, which would be spoilt as the upstream changes. "
                "Give it data, or train model.branch(name) with a frozen upstream."
            )
        assert isinstance(self.batcher, MixedBatcher)
        return self.batcher.mix(sets)

    def callbacks(self, dev_data: object) -> list[Callback]:
        return []

    def scorer(self, dev_data: object, conditions: Conditions, takes_samples: bool) -> Scorer:
        if not (sets := self._by_head(dev_data, "dev_data")):
            raise FinetuneError("dev_data= is empty. Leave it out, or give at least one head some.")
        scorers = {
            name: head.scorer(sets[name], conditions, takes_samples)
            for name, head in self._heads.items()
            if name in sets
        }
        return JointScorer(scorers, self._model.weights)

    def _by_head(self, given: object, option: str) -> Mapping[str, object]:
        if not isinstance(given, Mapping) or not given.keys() <= set(self._model.head_names):
            names = ", ".join(self._model.head_names)
            raise FinetuneError(f"With several heads, {option}= is a dictionary whose keys are among: {names}.")
        return given


def rules_of(model: Model) -> Rules:
    return SeveralHeads(model, None).rules() if isinstance(model, MultiHeadModel) else task_of(model).rules()
