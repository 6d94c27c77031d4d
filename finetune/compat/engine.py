"""Runs a trainer of transformers' as one of ours: its model, batches and settings."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers.trainer_utils import has_length

from finetune.compat.flow import Flow, count_batches
from finetune.compat.refusals import overridden
from finetune.compat.saving import transformer_in
from finetune.compat.step import ScriptStep, predicts_next_tokens
from finetune.data.batching import Batcher, Collator
from finetune.data.sources import read_all
from finetune.data.streams import rewinding
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model import own_head
from finetune.model.plain import PlainModel
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.notices import logger
from finetune.run_files import RUN_DESCRIPTION
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import keeping_random_state, seed_all
from finetune.schema import Json, Scores
from finetune.scores import by_prefix, plain_scores
from finetune.scoring.judging import Scorer
from finetune.trainer.trainer import Caller, trainer_for
from finetune.training.loop import Loop
from finetune.training.optim.optimization import Optimization

_ALL = 2**31
_TIMES = ("_runtime", "_samples_per_second", "_steps_per_second", "_model_preparation_time")
_LOSS_METHODS = {
    *("compute_loss", "compute_loss_context_manager", "autocast_smart_context_manager"),
    *("_prepare_inputs", "_prepare_input"),
}
# The others follow from TrainingArguments.
_OPEN_SETTINGS = (
    *("overwrite", "allow_changes", "mirror", "time_limit", "until", "max_bad_steps"),
    *("skip_grad_norm", "execution", "max_tokens", "profile"),
)


def count_steps(args: transformers.TrainingArguments, data: Any) -> tuple[int, int | None]:
    """All the steps, and the epochs that they reach into."""
    if not has_length(data):
        return args.max_steps, None
    if not (in_an_epoch := math.ceil(count_batches(args, data) / args.gradient_accumulation_steps)):
        raise FinetuneError("train_dataset is empty.")
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_an_epoch)
    if steps < 1:
        raise FinetuneError(f"num_train_epochs={args.num_train_epochs} leaves no step. Raise it, or set max_steps.")
    return steps, math.ceil(steps / in_an_epoch)


def check_settings(settings: Json) -> None:
    for name in settings.keys() - set(_OPEN_SETTINGS):
        raise FinetuneError(f"train() has no option {name!r}. Beside transformers' own: {', '.join(_OPEN_SETTINGS)}.")


def fit(
    script: transformers.Trainer,
    data: Any,
    collate_fn: Collator,
    flow: Flow,
    compute_loss: Callable[[object, int | None], Tensor],
    settings: Json,
) -> None:
    """`compute_loss` takes a batch and its number of targets."""
    args, network, output = script.args, transformer_in(script.model), Path(script.args.output_dir)
    has_own_loss = bool(script.compute_loss_func or script.label_smoother or overridden(script) & _LOSS_METHODS)
    is_stock = network is not None and not has_own_loss and _runs_as_stock(network, data, collate_fn)
    # A loss of the script's may compare the rows of a batch, so each process gets whole batches, as it did.
    whole = args.world_size if has_own_loss else 1
    replaces_a_run = settings.get("overwrite") and (output / RUN_DESCRIPTION).exists()

    def adjust(batcher: Batcher) -> None:
        batcher.drops_unused_fields, batcher.couples_examples = False, has_own_loss
        batcher.may_cut_by_length &= type(script.data_collator).__module__.startswith("transformers.")

    def start(loop: Loop) -> None:
        if isinstance(loop.judge.scorer, ScriptScorer):
            loop.judge.scorer.loop = weakref.proxy(loop)  # a cycle would keep the run's memory
        if loop.judge.selection.best_score is None:  # after an allowed change, earlier scores no longer compare
            script.state.best_metric = script.state.best_global_step = None
        if replaces_a_run:
            logger.info("This run replaces the earlier one in %s. Other files there are left alone.", output)

    caller = Caller(
        "Call train(resume_from_checkpoint=True) to continue it, or choose another place.",
        "To continue, call train(resume_from_checkpoint=True).",
        must_continue=True,
        make_scorer=lambda _, runtime, __: None if args.eval_strategy == "no" else ScriptScorer(script, flow, runtime),
        adjust_batcher=adjust,
        on_start=start,
    )
    options = _settings_of(args, data) | {
        "collate_fn": collate_fn,
        "optimizer": Optimization(script.optimizer, script.lr_scheduler),
        "step": None if is_stock else ScriptStep(compute_loss, predicts_next_tokens(script.model)),
        "batch_size": args.train_batch_size * args.world_size // whole,
        "accumulation_steps": args.gradient_accumulation_steps * whole,
    }
    trainer_for(caller, _as_model(script, network), data, output=output, callbacks=[flow], **options, **settings).fit()


class ScriptScorer(Scorer):
    """Scores with the trainer's `evaluate`, which runs on every process and cannot be cut short."""

    name = "evaluate"
    loop: Loop

    def __init__(self, script: transformers.Trainer, flow: Flow, runtime: Runtime) -> None:
        self._flow, self._runtime = flow, runtime
        seed_all(runtime.device, "dev")
        sets = {prefix: read_all(data, "dev")[0] for prefix, data in by_prefix(script.eval_dataset).items()}
        self.sizes = list(map(len, sets.values()))
        self._fingerprint = "; ".join(f"{name}{len(rows)} rows, digest {digest(rows)}" for name, rows in sets.items())

    def fingerprint(self) -> str:
        return self._fingerprint

    def score(self, should_stop: Callable[[], bool] = bool) -> Scores | None:
        if self._runtime.sum([should_stop()])[0]:
            return None
        metrics, wanted = self._flow.evaluate(), self.loop.settings.metric
        if wanted is not None and f"eval_{wanted}" not in metrics:
            self.loop.checkpoint()
            raise FinetuneError(
                f"metric_for_best_model is {wanted!r}, but the evaluation returns: {', '.join(metrics)}. Name one of "
                "them, and go on from this step with train(resume_from_checkpoint=True, allow_changes=True)."
            )
        if wanted is not None:
            self._flow.note_score(metrics[f"eval_{wanted}"])
        kept = (name for name in metrics if name != "epoch" and not name.endswith(_TIMES))
        losses_first = sorted(kept, key=lambda name: not name.endswith("loss"))
        scores = {name.removeprefix("eval_"): metrics[name] for name in losses_first}
        return self._runtime.on_main(lambda: plain_scores(scores))


def _as_model(script: transformers.Trainer, network: transformers.PreTrainedModel | None) -> Model:
    if network is None or network.main_input_name != "input_ids" or not own_head.is_present(network):
        return PlainModel(script.model, None)
    found = (script.processing_class, getattr(script.data_collator, "tokenizer", None))
    tokenizer = next((each for each in found if isinstance(each, transformers.PreTrainedTokenizerBase)), None)
    return Model(Upstream(network, tokenizer))


def _runs_as_stock(network: transformers.PreTrainedModel, data: Any, collate_fn: Collator) -> bool:
    """Our fast path knows the stock losses, and passes on only what `forward` names."""
    if network.main_input_name != "input_ids" or not own_head.has_separable_loss(network):
        return False
    with keeping_random_state(network.device), rewinding(data):
        is_indexed = has_length(data) and not isinstance(data, IterableDataset)
        batch = collate_fn([data[0] if is_indexed else next(iter(data))])
    return "labels" in batch and set(batch) <= own_head.input_names(network)


def _settings_of(args: transformers.TrainingArguments, data: Any) -> Json:
    steps, epochs = count_steps(args, data)
    metric = None if args.eval_strategy == "no" else args.metric_for_best_model
    return {
        "max_steps": steps,
        "epochs": epochs,
        "max_grad_norm": max(args.max_grad_norm or 0, 0),
        "seed": args.seed,
        "shuffle": args.train_sampling_strategy == "random" and not isinstance(data, IterableDataset),
        "device": args.device.type,
        "gradient_checkpointing": bool(args.gradient_checkpointing),
        "workers": args.dataloader_num_workers,
        "progress_bar": not args.disable_tqdm,
        "metric": metric and metric.removeprefix("eval_"),
        "greater_is_better": args.greater_is_better,
        "keep": "best" if args.load_best_model_at_end else "last",
        "keep_checkpoints": max(args.save_total_limit or 0, 0) or _ALL,
        "weights_only": args.save_only_model,
        # `Flow` asks for evaluations, checkpoints and an early end.
        "eval_steps": 0,
        "checkpoint_steps": _ALL,
        "patience": 0,
    }
