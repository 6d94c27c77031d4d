"""One side of one workload. Both train the same transformers model on the same rows at the same rates."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from widening import Widening
from workloads import CLASSES, Workload, config_of, now, read_banking77, rounds_of, token_rows

import finetune
import heads
from finetune.model import loading

LR = 5e-5
STEPS_TO_MEET_EVERY_SHAPE = 500


class Turns:
    """The sides' processes run one at a time. Each tells how long its turn took, and waits for its next."""

    def __init__(self, pipe: Connection, workload: Workload) -> None:
        self._widening = Widening() if workload.is_widened else None
        self._pipe, self._began = pipe, self._clocks()

    def end(self) -> None:
        self._pipe.send(self._clocks() - self._began)
        self._pipe.recv()
        self._began = self._clocks()

    def _clocks(self) -> np.ndarray:
        """The second stands still during widened products."""
        return now() - np.array([0, self._widening.seconds if self._widening else 0])


class SeveralHeads(torch.nn.Module):
    """As a script for the Trainer has them: one pass, and each row's logits from the head that it names."""

    def __init__(self, body: Any, count: int) -> None:
        super().__init__()
        self.body, self.heads = body, torch.nn.Linear(body.config.hidden_size, count * CLASSES)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, head: Tensor, labels: Tensor) -> dict[str, Tensor]:
        states, mask = self.body(input_ids, attention_mask)[0], attention_mask[..., None]
        logits = self.heads((states * mask).sum(1) / mask.sum(1)).unflatten(1, (-1, CLASSES))
        return {"loss": torch.nn.functional.cross_entropy(logits.take_along_dim(head[:, None, None], 1)[:, 0], labels)}


def measure(workload: Workload, side: str, data: Path, rounds: int, pipe: Connection) -> None:
    """The first turn is the warm-up. The last message is a dictionary of the other findings."""
    sys.stdout = sys.stderr
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as output, tempfile.TemporaryDirectory() as base:
        model, job = _model(workload, side, base), _predict if workload.job == "predict" else _train
        found = job(workload, side, model, tokenizer, data, Path(output), rounds, pipe)
    pipe.send(found)


def _model(workload: Workload, side: str, base: str) -> Any:
    """A GPU's has random weights: they take as long, and need not be carried to a machine without a network."""
    is_language = workload.job == "language"
    kind = transformers.AutoModelForCausalLM if is_language else transformers.AutoModelForSequenceClassification
    if workload.made_for == "cpu":
        return kind.from_pretrained(workload.model, config=config_of(workload), dtype=torch.float32)
    if workload.heads > 1:
        return _with_several_heads(workload, side)
    model = kind.from_config(config_of(workload), dtype=torch.float32)
    if not workload.lora:
        return model
    import peft

    if workload.four_bits:  # each side quantises as it reads
        model.save_pretrained(base)
        if side == "ours":
            with loading.reading_as_base(base, "4bit"):
                return finetune.Model(finetune.Upstream(loading.load_language_model(base, "causal-lm")).add_lora())
        dtype = torch.bfloat16 if workload.precision == "bf16" else torch.float32
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        model = kind.from_pretrained(base, quantization_config=config, dtype=dtype, device_map=workload.device)
    return peft.get_peft_model(
        model,
        peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear"),
    )


def _with_several_heads(workload: Workload, side: str) -> Any:
    body = transformers.AutoModel.from_config(config_of(workload), dtype=torch.float32, add_pooling_layer=False)
    if side != "ours":
        return SeveralHeads(body, workload.heads)
    classifiers = {
        str(number): heads.ClassificationHead(body.config.hidden_size, CLASSES, pooling="mean", dropout=0)
        for number in range(workload.heads)
    }
    return finetune.MultiHeadModel(finetune.Upstream(body), classifiers)


def _train(
    workload: Workload, side: str, model: Any, tokenizer: Any, data: Path, output: Path, rounds: int, pipe: Connection
) -> dict[str, Any]:
    # Our graphs are recorded as their shapes turn up. The Trainer's grouping meets all of its own in a cycle or two.
    first = workload.warm_up + (STEPS_TO_MEET_EVERY_SHAPE if (side, workload.device) == ("ours", "cuda") else 0)
    last, is_grouped = first + rounds * workload.steps, side in ("tuned", "compiled")
    drawn = rounds_of(workload, token_rows(workload, data, tokenizer), rounds - (-first // workload.steps), is_grouped)
    timed, others = ([row for each in part for row in each] for part in (drawn[:rounds], drawn[rounds:]))
    rows, peaks, turns = others[: first * workload.batch_size] + timed, [], Turns(pipe, workload)
    ticks = []

    def tick(step: int) -> None:
        ticks.append(time.perf_counter())
        if step >= first and (step - first) % workload.turn == 0:
            peaks.append(_peak_bytes(workload))
            turns.end()

    if side == "ours":

        class Tick(finetune.Callback):
            def on_step_end(self, run: finetune.Run) -> None:
                tick(run.step)

        finetune.Trainer(
            model,
            _by_head(rows) if workload.heads > 1 else rows,
            output=output,
            tokenizer=None if isinstance(model, finetune.Model) else tokenizer,
            callbacks=[Tick()],
            batch_size=workload.batch_size,
            max_steps=last,
            shuffle=workload.heads > 1,  # or a batch would have the rows of one head alone
            lr=LR,
            scheduler="constantlr",
            checkpoint_every="24h",  # the clock runs during the other sides' turns, and they take none
            progress_bar=False,
            device=workload.device,
            precision=workload.precision,
            execution="compiled" if workload.made_for == "cuda" else "auto",  # as a long run would be
        ).fit()
        losses = [json.loads(line)["loss_train"] for line in (output / "metrics.jsonl").read_text().splitlines()]
        loss = statistics.mean(losses[first:last])
    else:

        class TrainerTick(transformers.TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                tick(state.global_step)
                control.should_log = state.global_step in (first, last)  # logging makes the host wait

        trainer = _trainer(workload, side, model, tokenizer, output, max_steps=last, logging_strategy="no")
        trainer.train_dataset = rows
        trainer.add_callback(TrainerTick())
        trainer.train()
        loss = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]
    tokens = sum(len(row["input_ids"]) for row in timed) / rounds / workload.steps
    found = {"tokens": tokens, "loss": loss, "peak_bytes": peaks[-1]}
    if side == "ours" and workload.made_for == "cuda":  # it waits for the GPU on one step in ten, so not in the median
        found["host"] = statistics.median(later - earlier for earlier, later in pairwise(ticks[first - 1 :]))
    return found


def _by_head(rows: list[Any]) -> dict[str, list[Any]]:
    shares: dict[str, list[Any]] = {}
    for row in rows:
        shares.setdefault(str(row["head"]), []).append({"input_ids": row["input_ids"], "label": row["labels"]})
    return shares


def _predict(
    workload: Workload, side: str, model: Any, tokenizer: Any, data: Path, output: Path, rounds: int, pipe: Connection
) -> dict[str, Any]:
    """From texts to predictions, with one classifier that is loaded. A turn is the whole set."""
    texts, turns = read_banking77(data / "banking77/test.csv")[0], Turns(pipe, workload)
    if side == "ours":
        predict = finetune.Predictor(finetune.Model(finetune.Upstream(model, tokenizer))).predict
    else:
        trainer = _trainer(workload, "defaults", model, tokenizer, output)

        def predict(texts: list[str]) -> None:
            rows = [{"input_ids": ids} for ids in tokenizer(texts, truncation=True)["input_ids"]]
            trainer.predict(sorted(rows, key=lambda row: len(row["input_ids"])) if side == "tuned" else rows)

    for part in (texts[:8], *[texts] * rounds):
        predict(part)
        turns.end()
    return {"tokens": sum(map(len, tokenizer(texts)["input_ids"])), "peak_bytes": _peak_bytes(workload)}


def _trainer(workload: Workload, side: str, model: Any, tokenizer: Any, output: Path, **options: Any) -> Any:
    multiple = None
    if side != "defaults" and workload.made_for == "cuda":
        multiple, options["logging_nan_inf_filter"] = 8, False
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new shape
    if side == "compiled":
        multiple = 32 if workload.data == "banking77" else 128
        options |= {"torch_compile": True, "torch_compile_mode": "reduce-overhead"}
    arguments = transformers.TrainingArguments(
        str(output),
        per_device_train_batch_size=workload.batch_size,
        per_device_eval_batch_size=workload.batch_size,
        train_sampling_strategy="sequential",  # `rounds_of` has grouped or shuffled the rows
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
    status = Path("/proc/self/status").read_text()  # `getrusage` would count the parent's peak too
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024
