"""What is timed, and the least time that the hardware allows for it."""

from __future__ import annotations

import csv
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
MPNET, LLAMA = "sentence-transformers/all-mpnet-base-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CLASSES = 77
CYCLE = 50  # batches within which the Trainer groups by length
_ON_A_GPU: dict[str, Any] = {
    "warm_up": 100,
    "steps": CYCLE,
    "turn": CYCLE,
}  # a short turn would stop the host running ahead
FILES = ("banking77/train.csv", "wikitext2/valid.txt")


@dataclass(frozen=True)
class Workload:
    title: str
    made_for: str  # "cpu" or "cuda"
    model: str
    data: str  # "banking77" or "long"
    batch_size: int
    job: str = "classify"  # or "language", "predict"
    warm_up: int = 2
    steps: int = 10  # in a round
    turn: int = 2  # steps, after which the next side goes on
    precision: str = "fp32"  # of every side
    lora: bool = False
    four_bits: bool = False
    heads: int = 1  # classifiers, among which the rows are shared out

    @property
    def device(self) -> str:
        return self.made_for if torch.cuda.is_available() else "cpu"

    @property
    def is_rehearsal(self) -> bool:
        """A GPU's workload on a CPU. It shows only that the code runs."""
        return self.device != self.made_for

    @property
    def is_widened(self) -> bool:
        from finetune.runtime.precision import is_emulated

        return is_emulated(self.precision, torch.device(self.device))

    @property
    def sides(self) -> list[str]:
        is_compiled = self.made_for == "cuda" and self.job == "classify" and self.heads == 1
        return ["defaults", "compiled" if is_compiled else "tuned", "ours"]


WORKLOADS = {
    "minilm": Workload("CPU, MiniLM-L6, Banking77, batch 32", "cpu", MINILM, "banking77", 32, steps=25, turn=5),
    "multilingual": Workload("CPU, multilingual MiniLM-L12, the same", "cpu", MULTILINGUAL, "banking77", 32),
    "mpnet": Workload("CPU, MPNet-base, the same", "cpu", MPNET, "banking77", 32),
    "gpt2": Workload("CPU, distilgpt2, long-tailed, batch 4", "cpu", "distilbert/distilgpt2", "long", 4, "language"),
    "predict": Workload("CPU, predicting the Banking77 test set", "cpu", MINILM, "banking77", 32, "predict"),
    "predict-64": Workload("CPU, the same with the Trainer at batch 64", "cpu", MINILM, "banking77", 64, "predict"),
    "bert": Workload("GPU, BERT-base, Banking77, batch 32", "cuda", BERT, "banking77", 32, **_ON_A_GPU),
    "bert-long": Workload("GPU, BERT-base, long-tailed, batch 32", "cuda", BERT, "long", 32, **_ON_A_GPU),
    "heads": Workload("GPU, the same with two heads", "cuda", BERT, "long", 32, heads=2, **_ON_A_GPU),
    "llama": Workload("GPU, 135M Llama, long-tailed, batch 16", "cuda", LLAMA, "long", 16, "language", **_ON_A_GPU),
    "lora": Workload("GPU, the same with LoRA", "cuda", LLAMA, "long", 16, "language", lora=True, **_ON_A_GPU),
    "4bit": Workload(
        "GPU, the same in 4 bits", "cuda", LLAMA, "long", 16, "language", lora=True, four_bits=True, **_ON_A_GPU
    ),
}


def pack(data: Path, target: Path) -> None:
    """What the GPU's parts need beyond the usual libraries, in a few megabytes."""
    import chardet

    compiled = shutil.ignore_patterns("*.so", "*.pyd", "__pycache__")  # it runs without, on any Python
    shutil.copytree(chardet.__path__[0], target / "packages/chardet", ignore=compiled, dirs_exist_ok=True)
    for name in FILES:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(data / name, target / name)
    for model in {each.model for each in WORKLOADS.values() if each.made_for == "cuda"}:
        for kind in (transformers.AutoConfig, transformers.AutoTokenizer):
            kind.from_pretrained(model).save_pretrained(target / "models" / model)


def workload_named(name: str, data: Path, precision: str) -> Workload:
    workload = replace(WORKLOADS[name], precision=precision)
    if workload.is_rehearsal:
        workload = replace(workload, title=f"Rehearsal of {name} on a CPU", batch_size=2, warm_up=1, steps=2, turn=2)
    packed = data / "models" / workload.model
    return replace(workload, model=str(packed)) if packed.is_dir() else workload


def config_of(workload: Workload) -> Any:
    config = transformers.AutoConfig.from_pretrained(workload.model, num_labels=CLASSES)
    config.update({"num_hidden_layers": 1} if workload.is_rehearsal else {})
    return config


def read_banking77(path: Path) -> tuple[list[str], list[int]]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row["category"] for row in rows})
    return [row["text"] for row in rows], [names.index(row["category"]) for row in rows]


def token_rows(workload: Workload, data: Path, tokenizer: Any) -> list[dict[str, Any]]:
    """Long-tailed rows are real text, cut into lengths that are log-normal(4.8, 0.8) within 8 to 512."""
    if workload.data == "banking77":
        texts, labels = read_banking77(data / "banking77/train.csv")
        return [
            {"input_ids": ids, "labels": label}
            for ids, label in zip(tokenizer(texts)["input_ids"], labels, strict=True)
        ]
    text = (data / "wikitext2/valid.txt").read_text(encoding="utf-8")[:400_000]
    ids, draw = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.random.default_rng(0)
    count = 6400
    lengths = draw.lognormal(4.8, 0.8, count).clip(8, 512).astype(int)
    rows = []
    for length, start in zip(lengths, draw.integers(len(ids) - 512, size=count), strict=True):
        part = ids[start : start + length]
        rows.append(
            {"input_ids": part, "labels": part if workload.job == "language" else int(start * CLASSES / len(ids))}
        )
    return rows if workload.heads == 1 else [row | {"head": number % workload.heads} for number, row in enumerate(rows)]


def rounds_of(workload: Workload, rows: list[Any], count: int, is_grouped: bool) -> list[list[Any]]:
    """Each round's rows, the same for every side: batches at even distances in one cycle of the Trainer's grouping.

    So even a short round has the lengths of the whole data, and the padding of a long run with `group_by_length`.
    """
    size, draw, rounds = workload.batch_size, np.random.default_rng(0), []
    places = ((np.arange(workload.steps) + 0.5) * CYCLE / workload.steps).astype(int)
    for _ in range(count):
        cycle = sorted(draw.choice(rows, CYCLE * size, replace=False), key=lambda row: -len(row["input_ids"]))
        chosen = [row for place in places for row in cycle[place * size : (place + 1) * size]]
        shuffled = list(draw.permutation(chosen))
        rounds.append(chosen if is_grouped else shuffled)
    return rounds


def ceilings(workload: Workload) -> tuple[float, float]:
    """Operations a second in matrix products, and bytes a second in copies."""
    device = workload.device
    dtype = torch.bfloat16 if workload.precision == "bf16" and not workload.is_widened else torch.float32
    size = 8192 if device == "cuda" else 1536
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    source, target = (torch.ones(2**28 if device == "cuda" else 2**26, device=device) for _ in range(2))

    def least_seconds(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(10):
            began = now()
            work()
            times.append(now() - began)
        return min(times)

    products = 2 * size**3 / least_seconds(lambda: matrix @ matrix)
    return products, 8 * len(source) / least_seconds(lambda: target.copy_(source))


def floor_seconds(workload: Workload, tokens: float, peaks: tuple[float, float]) -> float:
    """The products with the weights for real tokens alone, and the optimizer's seven passes over the weights."""
    kind = transformers.AutoModelForCausalLM if workload.job == "language" else transformers.AutoModel
    with torch.device("meta"):
        model = kind.from_config(config_of(workload))
    layers = (each for name, each in model.named_modules() if "pooler" not in name)
    in_products = sum(each.weight.numel() for each in layers if isinstance(each, torch.nn.Linear | transformers.Conv1D))
    if workload.job == "predict":
        return 2 * in_products * tokens / peaks[0]
    if workload.lora:  # frozen weights need no gradient and no optimizer
        return 4 * in_products * tokens / peaks[0]
    return 6 * in_products * tokens / peaks[0] + 28 * model.num_parameters() / peaks[1]


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
