"""Training a model that was built from parts."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from finetune.data.batching import Batcher, Collator
from finetune.data.streams import rewinding
from finetune.errors import FinetuneError, Paused
from finetune.model.adapters.brought_adapter import unwrapped
from finetune.model.plain import PlainModel
from finetune.model.recomputing import checkpointing_gradients
from finetune.model.saving import encode_as_in
from finetune.model.sequential import Model, MultiHeadModel
from finetune.model.upstream import Upstream, fast_layers, keep_bases_out_of
from finetune.notices import logger
from finetune.objective import Recipe
from finetune.prediction.predictor import Predictor
from finetune.run_files import KEPT_BASES, LOG, RUN_DESCRIPTION, Folds
from finetune.runtime.memory import keeping_freed_memory
from finetune.runtime.precision import Precision
from finetune.runtime.processes import Runtime, choose_device
from finetune.runtime.randomness import keeping_random_state
from finetune.schema import Json, Record, Result, Rules, Scores, Tokenizer
from finetune.scores import by_prefix, format_scores, numbers_of
from finetune.scoring.judging import Scorer
from finetune.scoring.scorers import Conditions
from finetune.settings.options import TrainingSettings
from finetune.storage.store import Saved, Store
from finetune.tracking.choosing import tell_trackers, trackers, want_samples
from finetune.tracking.logs import FILE_ONLY, run_log
from finetune.trainer.heads import OneHead, SeveralHeads
from finetune.training.assembly import Parts, assemble
from finetune.training.callbacks import Callback, Run, hooks_of
from finetune.training.interruption import Interruption
from finetune.training.loop import Loop
from finetune.training.optim.optimization import Optimizers
from finetune.training.sharded import ending_shards, sharding
from finetune.training.step_scoring import StepScorer
from finetune.training.steps import Step, overrides


@dataclass
class Caller:
    """What differs between the ways in: a script, the command line, `ModelTrainer`."""

    used_folder_remedies: str = (
        "Pass resume=True to continue a run there, overwrite=True to replace it, or choose another."
    )
    how_to_continue: str = "To continue, call fit() again, or run the script again with resume=True."
    command: Json | None = None  # what `finetune resume` needs
    launched_at: float | None = None
    must_continue: bool = False  # whether `resume` is an error where no run was ever begun
    make_scorer: Callable[[Run, Runtime, int], Scorer | None] | None = None  # in the evaluator's place
    adjust_batcher: Callable[[Batcher], None] | None = None
    recipe: Recipe | None = None
    folds: Folds | None = None  # what they found, or empty in one of them
    stage: str = ""  # of a run that is made of several
    callbacks: Sequence[Callback] = ()
    on_start: Callable[[Loop], None] | None = None  # once the folder is the run's


class Trainer:
    """Trains `model`: a `Model`, a transformers model with its own head, or any module with a `loss` or a `step`.

    The data is a list, a torch data set, a `DataLoader` or a `datasets` one. `evaluator` is an `Evaluator`, a function
    of `(predictions, references)` or a `compute_metrics` function. Several dev sets or evaluators come as a dictionary,
    whose names prefix their scores; the first decides. `optimizer` is one, makes one from parameter groups, is an
    `Optimization`, or is a list of several. For a `MultiHeadModel`, data and evaluators are dictionaries by its
    heads' names. `settings` are the training options.
    """

    def __init__(
        self,
        model: nn.Module,
        train_data: object = None,
        dev_data: object = None,
        *,
        output: str | os.PathLike[str] | None = None,
        evaluator: object = None,
        collate_fn: Collator | None = None,
        tokenizer: Tokenizer = None,
        optimizer: Optimizers = None,
        callbacks: Iterable[Callback] = (),
        loss: Callable[..., Tensor] | None = None,
        step: Step | None = None,
        auxiliary_data: object = None,
        wandb_config: object = None,
        **settings: Any,
    ) -> None:
        self._settings = TrainingSettings.of(settings)
        if output is None and train_data is not None:
            raise FinetuneError("Training needs a folder for the model and its logs. Pass output=.")
        if step is not None and not isinstance(step, Step):
            raise FinetuneError(f"step= takes an instance of a subclass of finetune.Step; got {step!r:.60}.")
        self.model = _as_model(model, tokenizer, collate_fn, loss, step)
        self._output = Path(output or "")
        self._train_data, self._dev_data, self._auxiliary_data = train_data, dev_data, auxiliary_data
        self._collate_fn, self._optimizer, self._callbacks = collate_fn, optimizer, list(callbacks)
        self._step = Step() if step is None and auxiliary_data is not None else step
        self._wandb_config = wandb_config
        self._heads: OneHead | SeveralHeads
        if not isinstance(self.model, MultiHeadModel):
            self._heads = OneHead(self.model, evaluator, collate_fn)
        elif collate_fn is None and self._step is None:
            self._heads = SeveralHeads(self.model, evaluator)
        else:
            raise FinetuneError("collate_fn=, step= and auxiliary_data= are for a model with one head. Leave them out.")
        self._heads.batcher.may_cut_by_length &= self._step is None and self._heads.objective.splittable
        self._heads.batcher.serves_step = step is not None
        self._caller = Caller()
        self._has_trained = False
        self._eval_batch_size = self._settings.eval_batch_size or self._settings.batch_size
        self._scores_by_step = overrides(step, "evaluation_step")
        if evaluator is not None and dev_data is None and train_data is not None:
            raise FinetuneError("An evaluator needs data to score. Pass dev_data=.")
        if evaluator is not None and self._scores_by_step:
            raise FinetuneError("The step's evaluation_step replaces the evaluator. Give one of them.")
        is_lossless = isinstance(self.model, PlainModel) and loss is None
        if is_lossless and dev_data is not None and evaluator is None and not self._scores_by_step:
            raise FinetuneError("Nothing scores the dev data. Pass loss= or evaluator=, or write an evaluation_step.")
        self._evaluator = evaluator
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise FinetuneError(f"A callback is an instance of a subclass of finetune.Callback; got {callback!r}.")

    def fit(self, **settings: Any) -> Result:
        """Train, and return with the best model loaded. A signal or a time limit raises `Paused`.

        Another call continues from the last state. `settings` replace earlier ones: `fit(epochs=5)` extends a run.
        """
        if self._train_data is None:
            raise FinetuneError("There is nothing to train on. Pass train_data= and output=.")
        if settings.keys() & {"epochs", "max_steps"}:
            settings = {"epochs": None, "max_steps": None} | settings
        if settings.get("overwrite"):
            settings = {"resume": False} | settings
        chosen = TrainingSettings.of(self._settings.part(TrainingSettings) | settings)
        keep_bases_out_of(self._output, self.model, None if chosen.overwrite else self._output / KEPT_BASES)
        interruption = Interruption(chosen, self._caller.launched_at or time.time())
        # A run that was killed before its first checkpoint starts again.
        must_continue = self._caller.must_continue and chosen.resume and not (self._output / RUN_DESCRIPTION).exists()
        runtime = Runtime(chosen.device)
        store = Store(self._output, chosen, runtime, self._caller.used_folder_remedies)
        with (
            run_log() as log,
            keeping_random_state(runtime.device),
            rewinding(self._train_data),
            rewinding(self._auxiliary_data),
            checkpointing_gradients(self.model, chosen.gradient_checkpointing),
            store.opened(self.model) as saved,
            ending_shards(self.model, keeps_own=self._caller.command is not None),
        ):
            if saved is None and must_continue:
                raise FinetuneError(f"There is nothing to restore in {self._output}. Start the run without restoring.")
            if saved is not None:
                encode_as_in(saved.folder, self.model)
            self._heads.begin(saved.folder if saved and saved.state else None)
            parts = self._parts(chosen, runtime)
            loop = assemble(parts, chosen, saved, store, runtime, interruption)
            tell_trackers(parts.callbacks, loop, self._caller.command)
            self._eval_batch_size = loop.settings.eval_batch_size or self._for_scoring(loop.windows.batch_size)
            with interruption.listening():
                store.begin(saved, loop.judge.selection.saved_folder, command=self._caller.command)
                store.keep_bases(self.model)
                self._settings = dataclasses.replace(
                    chosen, resume=True, overwrite=False, checkpoint=None, allow_changes=False, until=None
                )
                log.write_to(self._output / LOG)
                with fast_layers(self.model):
                    self._train(loop, saved)
        return self._result(loop)

    def evaluate(self, data: object = None) -> Scores:
        """The evaluator's scores for the model as it is now, on the dev data or on `data`."""
        data = self._dev_data if data is None else data
        if data is None:
            raise FinetuneError("There is nothing to score. Pass the data, here or as dev_data=.")
        if not self._has_trained:
            self.model.to(choose_device(self._settings.device))
        if not self._scores_by_step and isinstance(self._heads, OneHead):
            return self._predictor().evaluate(data, self._evaluator)
        runtime = Runtime(str(next(self.model.parameters()).device), alone=True)
        run = Run(self.model, self._output, is_main=True)
        conditions = Conditions(runtime, self._eval_batch_size or Rules.batch_size)
        with keeping_random_state(runtime.device):
            return self._scorer_of(data, run, conditions).score() or {}

    def predict(self, inputs: Iterable[object], *, head_name: str | None = None, **options: Any) -> list[Record]:
        """As `Predictor.predict`, with the model as it is now."""
        return self._predictor(head_name).predict(inputs, **options)

    def _train(self, loop: Loop, saved: Saved | None) -> None:
        if self._caller.on_start is not None:
            self._caller.on_start(loop)
        if saved is not None and saved.state is None:
            logger.warning(
                "%s holds weights but no checkpoint. Only they are restored; training starts at step 0.", saved.folder
            )
            loop.checkpoint()
        elif saved is None and self._has_trained:
            logger.warning(
                "The last fit() ended before its first checkpoint. Training starts at step 0 from the weights that it "
                "left; build the model again to repeat the run exactly."
            )
        self._has_trained = True
        if loop.judge.selection.is_exhausted and loop.judge.stops_early:
            logger.info(
                "The run in %s stopped early. To go on, raise --patience (patience=) and allow the change.",
                self._output,
            )
        elif loop.is_finished():
            remedy = "" if loop.judge.stops_early else " To go on, raise --epochs (epochs=)."
            logger.info("The run in %s has no steps left.%s", self._output, remedy)
        else:
            if saved is not None and saved.state is not None:
                logger.info("Continuing from %s.", saved.folder)
            logger.info("%s", _describe_plan(loop))
            selection, is_own = loop.judge.selection, self._evaluator is not None or self._scores_by_step
            if is_own and selection.metric and selection.greater_is_better is None:
                best = "highest" if selection.prefers_greater else "lowest"
                logger.info(
                    "Going by its name, the %s %s is the best; --greater-is-better (greater_is_better=) settles it.",
                    *(best, selection.metric),
                )
        try:
            with keeping_freed_memory() if loop.runtime.device.type == "cpu" and not sharding() else nullcontext():
                loop.train()
        except (Paused, FinetuneError) as ending:
            logger.info("%s", ending, extra=FILE_ONLY)
            raise
        selection = loop.judge.selection
        scores = f" ({format_scores(numbers_of(selection.saved_scores))})" if selection.saved_scores else ""
        if selection.scored_step is not None:
            scores = (
                f", which has learnt from every row. At step {selection.scored_step} it scored "
                f"{format_scores(numbers_of(selection.saved_scores))} on the held-out ones, which it had not yet seen"
            )
        skipped = (
            f" {loop.reporter.guard.skipped_steps} steps were skipped." if loop.reporter.guard.skipped_steps else ""
        )
        for name, calibrator in self._heads.calibrators.items():
            calibrator.tell(name, is_from_script=self._caller.command is None)
        logger.info("Done. %s holds the model of step %d%s.%s", self._output, selection.saved_step, scores, skipped)

    def _parts(self, settings: TrainingSettings, runtime: Runtime) -> Parts:
        task_callbacks = [] if self._dev_data is None else self._heads.callbacks(self._dev_data)
        recipe = self._caller.recipe
        self._heads.note_metric(settings.metric)
        for calibrator in self._heads.calibrators.values():
            calibrator.given = (self._caller.folds or {}).get("calibration")
        chooses = not (recipe and recipe.description["joins"])
        objective, batcher = recipe.objective if recipe else self._heads.objective, self._heads.batcher
        batcher.is_joined = objective.can_join and self._step is None and not batcher.has_own_collator
        return Parts(
            self.model,
            self._heads.training_data(self._train_data),
            batcher,
            recipe.rules if recipe else self._heads.rules(),
            objective,
            partial(self._scorer, runtime, settings),
            self._optimizer,
            [*trackers(settings, self._wandb_config, chooses, self._caller.stage), *task_callbacks, *self._callbacks],
            self._caller.how_to_continue,
            self._step,
            self._auxiliary_data,
            is_from_script=self._caller.command is None,
            recipe=recipe.description if recipe else None,
            is_scored_by_folds=self._caller.folds is not None,
            calibrators=self._heads.calibrators,
        )

    def _for_scoring(self, batch_size: int) -> int:
        """A batch that is trained in parts may be far too large to run whole."""
        return min(batch_size, self._heads.rules().batch_size) if self._heads.batcher.is_joined else batch_size

    def _scorer(
        self, runtime: Runtime, settings: TrainingSettings, run: Run, batch_size: int, precision: Precision
    ) -> Scorer | None:
        batch_size = settings.eval_batch_size or self._for_scoring(batch_size)
        if self._caller.make_scorer is not None:
            return self._caller.make_scorer(run, runtime, batch_size)
        if self._dev_data is None:
            return None
        conditions = Conditions(runtime, batch_size, precision.autocast, calibrates=not self._caller.folds)
        return self._scorer_of(self._dev_data, run, conditions)

    def _scorer_of(self, data: object, run: Run, conditions: Conditions) -> Scorer:
        if self._step is not None and self._scores_by_step and isinstance(self._heads, OneHead):
            return StepScorer(self._step, run, by_prefix(data), self._heads.batcher, self._heads.task, conditions)
        return self._heads.scorer(data, conditions, want_samples(hooks_of(run).callbacks))

    def _predictor(self, head_name: str | None = None) -> Predictor:
        return Predictor(self.model, batch_size=self._eval_batch_size, collate_fn=self._collate_fn, head_name=head_name)

    def _result(self, loop: Loop) -> Result:
        selection = loop.judge.selection
        assert selection.saved_step is not None
        return Result(
            output=self._output,
            scores=numbers_of(selection.saved_scores),
            best_step=selection.saved_step,
            steps=loop.progress.step,
            skipped_steps=loop.reporter.guard.skipped_steps,
            stopped_early=loop.has_stopped_early,
        )


def trainer_for(caller: Caller, model: Model, train_data: object, dev_data: object = None, **options: Any) -> Trainer:
    """How our own ways in make one. `options` are those of `Trainer`."""
    trainer = Trainer(model, train_data, dev_data, **options)
    trainer._caller = caller
    if caller.adjust_batcher is not None:
        caller.adjust_batcher(trainer._heads.batcher)
    return trainer


def _as_model(
    model: nn.Module,
    tokenizer: Tokenizer,
    collate_fn: Collator | None,
    loss: Callable[..., Tensor] | None,
    step: Step | None,
) -> Model:
    if loss is None and step is None:  # with either, a PeftModel is a plain module
        model = unwrapped(model)
    is_ours = isinstance(model, Model) or (isinstance(model, transformers.PreTrainedModel) and loss is None)
    if isinstance(model, nn.Module) and not is_ours and (loss is not None or step is not None):
        return PlainModel(model, loss)
    if loss is not None:
        raise FinetuneError("loss= is for a plain nn.Module. In a finetune.Model the head computes the loss.")
    if isinstance(model, transformers.PreTrainedModel):
        upstream = Upstream(model, getattr(collate_fn, "tokenizer", None) if tokenizer is None else tokenizer)
        if not upstream.has_own_head:
            raise FinetuneError(f"A {type(model).__name__} has no head. Pass Model(Upstream(model, tokenizer), head).")
        return Model(upstream)
    if not isinstance(model, Model):
        raise FinetuneError(
            f"The model is a {type(model).__name__}. Pass finetune.Model(upstream, head) or a transformers model, "
            "or with an nn.Module, loss= or step=."
        )
    if tokenizer is not None:
        raise FinetuneError("tokenizer= is for a bare transformers model. Give it to the Upstream.")
    return model


def _describe_plan(loop: Loop) -> str:
    settings, plan, windows = loop.settings, loop.checkpointer.state.facts["plan"], loop.windows
    epochs = f" ({settings.epochs} epochs)" if settings.epochs else ""
    unit = "batches" if windows.source.holds_batches else "examples"
    rates = "" if settings.lr is None else f", learning rate {settings.lr:g} (head {settings.head_lr:g})"
    if settings.lr is not None and not any(each.requires_grad for each in loop.run.model.upstream.parameters()):
        rates = f", learning rate {settings.head_lr:g} for the head alone"
    elif (of_head := list(loop.run.model.head.parameters())) and not any(each.requires_grad for each in of_head):
        rates = rates.partition(" (")[0]
    processes = f" in {plan['processes']} processes" if plan["processes"] > 1 else ""
    processes += ", sharded" * plan["sharded"]
    return (
        f"Training for {loop.run.total_steps} steps{epochs} of {windows.items_in_a_step()} {unit}{rates}, "
        f"{plan['layout']}, {plan['execution']}, {plan['precision']} on {plan['device']}{processes}."
    )
