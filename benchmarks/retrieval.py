"""Train a search model with finetune and with sentence-transformers' trainer, on the same pairs, loss and batch size.

    python benchmarks/retrieval.py score DATA [--sides finetune sentence-transformers]
    python benchmarks/retrieval.py speed DATA [--rounds 2]
    python benchmarks/retrieval.py memory DATA

DATA is a folder in BEIR's layout. Everything runs in fp32 on a CPU. `score` trains on the train split and gives the
test split's nDCG@10. `speed` times steps, with the sides taking turns. `memory` gives the peak of a step of 32 pairs
and of one of 1,024, each in a process of its own.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, EPOCHS, RATE = 32, 3, 4e-5

Pairs = list[tuple[str, str]]


def texts_in(data: Path, name: str) -> dict[str, str]:
    (path,) = data.glob(f"{name}.jsonl*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return {row["_id"]: f"{row.get('title', '')} {row['text']}".strip() for row in map(json.loads, file)}


def judgements(data: Path, split: str) -> list[tuple[str, str]]:
    with (data / "qrels" / f"{split}.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t")
        return [(row["query-id"], row["corpus-id"]) for row in rows if int(row["score"]) > 0]


def training_pairs(data: Path) -> Pairs:
    queries, corpus = texts_in(data, "queries"), texts_in(data, "corpus")
    return [(queries[query], corpus[document]) for query, document in judgements(data, "train")]


def ours(pairs: Pairs, output: str, batch: int, epochs: int, after_step: Callable[[], None]) -> None:
    import finetune
    from heads import SimilarityHead

    class Steps(finetune.Callback):
        def on_step_end(self, run: finetune.Run) -> None:
            after_step()

    upstream = finetune.Upstream(MODEL, max_length=256)
    model = finetune.Model(upstream, SimilarityHead(upstream.hidden_size, loss="contrastive"))
    options = {"batch_size": batch, "epochs": epochs, "lr": RATE, "precision": "fp32", "device": "cpu"}
    finetune.Trainer(
        model, [{"texts": list(pair)} for pair in pairs], output=output, callbacks=[Steps()], **options
    ).fit()


def theirs(pairs: Pairs, output: str, batch: int, epochs: int, after_step: Callable[[], None]) -> None:
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *given: Any, **more: Any) -> None:
            after_step()

    model = st.SentenceTransformer(MODEL, device="cpu")
    arguments = st.SentenceTransformerTrainingArguments(
        output,
        per_device_train_batch_size=batch,
        num_train_epochs=epochs,
        learning_rate=RATE,
        warmup_steps=0.1,
        weight_decay=0.01,
        batch_sampler="no_duplicates" if epochs > 1 else "batch_sampler",  # as its manual advises; timed steps are full
        seed=0,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    rows = datasets.Dataset.from_list([{"anchor": query, "positive": document} for query, document in pairs])
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[Steps()]).train()
    model.save(output, create_model_card=False)


SIDES = {"finetune": ours, "sentence-transformers": theirs}


def score(data: Path, options: argparse.Namespace) -> None:
    for side in options.sides:
        with tempfile.TemporaryDirectory() as output:
            SIDES[side](training_pairs(data), output, BATCH, EPOCHS, lambda: None)
            print(f"{side}: nDCG@10 {_ndcg(side, output, data):.4f}", flush=True)


def _ndcg(side: str, folder: str, data: Path) -> float:
    """Each by its own library."""
    if side == "finetune":
        import finetune

        return finetune.load(folder).evaluate(data)["ndcg_at_10"]
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    relevant: dict[str, set[str]] = {}
    for query, document in judgements(data, "test"):
        relevant.setdefault(query, set()).add(document)
    evaluator = InformationRetrievalEvaluator(
        texts_in(data, "queries"), texts_in(data, "corpus"), relevant, batch_size=8
    )
    return evaluator(SentenceTransformer(folder, device="cpu"))["cosine_ndcg@10"]


def speed(data: Path, options: argparse.Namespace) -> None:
    """In each round a side takes two steps on the same 32 pairs, and the second counts."""
    pairs, seconds = training_pairs(data), {side: list[float]() for side in options.sides}
    for number in range(options.rounds):
        for side in options.sides:
            ends: list[float] = []
            with tempfile.TemporaryDirectory() as output:
                chosen = pairs[number :: len(pairs) // BATCH][:BATCH]
                SIDES[side](chosen * 2, output, BATCH, 1, lambda ends=ends: ends.append(time.perf_counter()))  # type: ignore[misc]
            seconds[side] += [after - before for before, after in pairwise(ends)]
    for side, found in seconds.items():
        print(f"{side}: {statistics.median(found):.2f} s a step ({min(found):.2f} to {max(found):.2f})")
    if len(seconds) == 2:
        ratio = statistics.median(seconds["sentence-transformers"]) / statistics.median(seconds["finetune"])
        print(f"finetune is {ratio:.2f} times as fast")


def memory(data: Path, options: argparse.Namespace) -> None:
    peaks = []
    for batch in (BATCH, 1024):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(_peak, data, batch).result())
        print(f"finetune, batch {batch}: {peaks[-1]:.2f} GB", flush=True)
    print(f"{peaks[1] / peaks[0]:.2f} times as much")


def _peak(data: Path, batch: int) -> float:
    with tempfile.TemporaryDirectory() as output:
        ours(list(islice(cycle(training_pairs(data)), batch)), output, batch, 1, lambda: None)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    measures = {"score": score, "speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    measures[options.measure](options.data, options)


if __name__ == "__main__":
    main()
