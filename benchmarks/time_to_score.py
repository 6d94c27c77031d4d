"""Time `finetune train` and another tool's script on Banking77, each as a whole command that saves and tests a model.

    python benchmarks/time_to_score.py DATA setfit     5 rows a class; needs `pip install setfit`
    python benchmarks/time_to_score.py DATA trainer    all rows

docs/scores.md says what DATA holds. The two commands run one after the other; run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FILES = {
    "setfit": ("fewshot_intents/banking77/train_5.csv", "fewshot_intents/banking77/test.csv"),
    "trainer": ("banking77/train.csv", "banking77/test.csv"),
}


def read(path: Path) -> dict[str, list[str]]:
    with path.open(newline="", encoding="utf-8") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    return {"text": list(texts), "label": list(labels)}


def with_setfit(train: Path, test: Path, output: Path) -> float:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model, tested = SetFitModel.from_pretrained(MINILM), read(test)
    arguments = TrainingArguments(output_dir=str(output), num_iterations=20, save_strategy="no", report_to="none")
    Trainer(model=model, args=arguments, train_dataset=Dataset.from_dict(read(train))).train()
    model.save_pretrained(output)
    found = model.predict(tested["text"])
    return sum(ours == theirs for ours, theirs in zip(found, tested["label"], strict=True)) / len(found)


def with_trainer(train: Path, test: Path, output: Path) -> float:
    """transformers' own classifier, with a higher rate for the head, smoothed labels, and like lengths batched."""
    import torch
    import transformers

    names = sorted(set(read(train)["label"]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=len(names))

    def examples(path: Path) -> list[dict[str, object]]:
        rows = zip(*read(path).values(), strict=True)
        return [{**tokenizer(text, truncation=True), "label": names.index(label)} for text, label in rows]

    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters(), "lr": 2e-3}]
    arguments = transformers.TrainingArguments(
        output_dir=str(output),
        num_train_epochs=5,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        warmup_steps=0.1,
        label_smoothing_factor=0.1,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
    )
    optimizer = torch.optim.AdamW(groups, lr=1.5e-4, weight_decay=0, fused=True)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples(train), processing_class=tokenizer, optimizers=(optimizer, None)
    )
    trainer.train()
    trainer.save_model()
    tested = trainer.predict(examples(test))
    return float((tested.predictions.argmax(1) == tested.label_ids).mean())


def timed(name: str, *command: str | Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        began = time.monotonic()
        subprocess.run([sys.executable, *command, "--output", output], check=True, stdout=sys.stderr)
        seconds = time.monotonic() - began
        accuracy = json.loads(Path(output, "test_scores.json").read_text())["scores"]["accuracy"]
    print(f"{name}: accuracy {accuracy:.4f} in {seconds:.0f} s", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("tool", choices=FILES)
    parser.add_argument("--output", type=Path, help="run the other tool's script alone, and save its model here")
    options = parser.parse_args()
    train, test = (options.data / each for each in FILES[options.tool])
    if options.output:
        accuracy = (with_setfit if options.tool == "setfit" else with_trainer)(train, test, options.output)
        (options.output / "test_scores.json").write_text(json.dumps({"scores": {"accuracy": accuracy}}))
        return
    ours = timed("finetune", "-m", "finetune", "train", "--model", MINILM, "--train", train, "--test", test)
    theirs = timed(options.tool, __file__, options.data, options.tool)
    print(f"finetune is {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
