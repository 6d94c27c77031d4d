"""One side of one workload. Both train the same transformers model on the same rows at the same rates."""

from __future__ import annotations

import json
import resource
import statistics
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import CLASSES, Workload, config_of, now, read_banking77, token_rows

import finetune
import heads

LR = 5e-5
STEPS_TO_MEET_EVERY_SHAPE = 500


def measure(workload: Workload, side: str, data: Path, output: Path) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.manual_seed(0)
    model = _model(workload)
    found = (_predict if workload.job == "predict" else _train)(workload, side, model, tokenizer, data, output)
    return {"peak_bytes": _peak_bytes(workload)} | found


def _model(workload: Workload) -> Any:
    """A GPU's has random weights: they take as long, and need not be carried to a machine without a network."""
    is_language = workload.job == "language"
    kind = transformers.AutoModelForCausalLM if is_language else transformers.AutoModelForSequenceClassification
    if workload.made_for == "cpu":
        return kind.from_pretrained(workload.model, config=config_of(workload), dtype=torch.float32)
    model = kind.from_config(config_of(workload), dtype=torch.float32)
    if not workload.lora:
        return model
    import peft

    return peft.get_peft_model(
        model,
        peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear"),
    )


def _train(workload: Workload, side: str, model: Any, tokenizer: Any, data: Path, output: Path) -> dict[str, Any]:
    rows, marks, peaks = token_rows(workload, data, tokenizer), {0: now()}, []
    # Our graphs are recorded as their shapes turn up. The Trainer's grouping meets all of its own in a cycle or two.
    first = workload.warm_up + (STEPS_TO_MEET_EVERY_SHAPE if (side, workload.device) == ("ours", "cuda") else 0)
    last = first + workload.steps

    def tick(step: int) -> None:
        if step in (first, last):
            marks[step] = now()
            peaks.append(_peak_bytes(workload))

    if side == "ours":

        class Tick(finetune.Callback):
            def on_step_end(self, run: finetune.Run) -> None:
                tick(run.step)

        finetune.Trainer(
            model,
            rows,
            output=output,
            tokenizer=tokenizer,
            callbacks=[Tick()],
            batch_size=workload.batch_size,
            max_steps=last,
            lr=LR,
            scheduler="constantlr",
            device=workload.device,
            precision=workload.precision,
            execution="compiled" if workload.made_for == "cuda" else "auto",  # as a long run would be
        ).fit()
        losses = [json.loads(line)["loss_train"] for line in (output / "metrics.jsonl").read_text().splitlines()]
        losses = losses[workload.warm_up : workload.warm_up + workload.steps]
    else:

        class TrainerTick(transformers.TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                tick(state.global_step)
                # Logging makes the host wait, so it happens only where a part of the curve ends.
                control.should_log = state.global_step in (workload.warm_up, last - workload.steps // 2, last)

        trainer = _trainer(workload, side, model, tokenizer, output, max_steps=last, logging_strategy="no")
        trainer.train_dataset = rows
        trainer.add_callback(TrainerTick())
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][1:]
    seconds = (marks[last] - marks[first]) / workload.steps
    return {
        "seconds": seconds,
        "warm_up": marks[first] - marks[0] - first * seconds,
        "tokens": statistics.mean(len(row["input_ids"]) for row in rows) * workload.batch_size,
        "losses": [statistics.mean(half) for half in (losses[: len(losses) // 2], losses[len(losses) // 2 :])],
        "peak_bytes": peaks[-1],
    }


def _predict(workload: Workload, side: str, model: Any, tokenizer: Any, data: Path, output: Path) -> dict[str, Any]:
    """From texts to predictions in their order, with a model that is loaded."""
    texts, began = read_banking77(data / "banking77/test.csv")[0], now()
    if side == "ours":
        upstream = finetune.Upstream(model.base_model, tokenizer)
        predictor = finetune.Predictor(
            finetune.Model(upstream, heads.ClassificationHead(upstream.hidden_size, CLASSES))
        )
        ready = now()
        predictor.predict(texts)
    else:
        trainer, ready = _trainer(workload, "defaults", model, tokenizer, output), now()
        rows = [{"input_ids": ids} for ids in tokenizer(texts, truncation=True)["input_ids"]]
        trainer.predict(sorted(rows, key=lambda row: len(row["input_ids"])) if side == "tuned" else rows)
    seconds = now() - ready
    return {"seconds": seconds, "warm_up": ready - began, "tokens": sum(map(len, tokenizer(texts)["input_ids"]))}


def _trainer(workload: Workload, side: str, model: Any, tokenizer: Any, output: Path, **options: Any) -> Any:
    multiple = None
    if side != "defaults":
        options["train_sampling_strategy"] = "group_by_length"
        if workload.made_for == "cuda":
            multiple, options["logging_nan_inf_filter"] = 8, False
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new shape
    if side == "compiled":
        multiple = 32 if workload.data == "banking77" else 128
        options |= {"torch_compile": True, "torch_compile_mode": "reduce-overhead"}
    arguments = transformers.TrainingArguments(
        str(output),
        per_device_train_batch_size=workload.batch_size,
        per_device_eval_batch_size=workload.batch_size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        bf16=workload.precision == "bf16",
        use_cpu=workload.device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    collator = (
        transformers.DataCollatorForSeq2Seq if workload.job == "language" else transformers.DataCollatorWithPadding
    )
    return transformers.Trainer(model, arguments, data_collator=collator(tokenizer, pad_to_multiple_of=multiple))


def _peak_bytes(workload: Workload) -> int:
    if workload.device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
