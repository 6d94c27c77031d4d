"""The peak memory, above that of the imports, of building a LoRA run's model and of opening it again. For Linux.

python benchmarks/loading_memory.py [--model NAME] [--before CHECKOUT]

CHECKOUT is a copy of an earlier commit, such as one from `git worktree add`, whose `--lora` is measured too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

FORMS = {
    "--lora --precision fp32": {"precision": "fp32"},
    "--lora --precision bf16": {"precision": "bf16"},
    "--lora --quantize 4bit": {"quantize": "4bit"},
}


def megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


def measure(options: dict, saved: str) -> None:
    """Builds the model and saves it, or opens it if it is saved."""
    import peft  # noqa: F401  it imports bitsandbytes too, so every row has the same imports
    import transformers

    import finetune
    from finetune.runs.building import build_model
    from finetune.runs.splits import read
    from finetune.runtime.processes import Runtime
    from finetune.settings.options import RunSettings
    from finetune.training.plan import choose_plan

    settings = RunSettings.of(options | {"lora": True, "device": "cpu", "execution": "plain"})
    splits, _ = read(settings), transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.LlamaConfig]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    start, own, done = megabytes("VmRSS"), [megabytes("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            own.append(megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    if Path(saved).exists():
        model = finetune.Model.load(saved)
    else:
        model = build_model(settings, splits)
        choose_plan(model, settings, Runtime("cpu"), {})
        model.save(saved)
    done.set()
    print(json.dumps([megabytes("VmHWM") - start, max(own) - own[0]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--before", metavar="CHECKOUT")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        measure(json.loads(given.measure[0]), given.measure[1])
        return
    rows = [(f"before: {name}", given.before, FORMS[name]) for name in list(FORMS)[:2] if given.before]
    rows += [(name, Path(__file__).parents[1], options) for name, options in FORMS.items()]
    print("MB at the peak, and in brackets without the pages of mapped files, which the system can take back.\n")
    print("| | Starting a run | Opening it |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "texts.jsonl")
        data.write_text("".join(json.dumps({"text": f"Text number {i}."}) + "\n" for i in range(20)))
        for place, (name, source, options) in enumerate(rows):
            options = options | {"model": given.model, "train": str(data), "task": "causal-lm"}
            command = [sys.executable, __file__, "--measure", json.dumps(options), f"{scratch}/{place}"]
            environment = os.environ | {"PYTHONPATH": str(Path(source).resolve())}
            outputs = (subprocess.check_output(command, env=environment, text=True) for _ in range(2))
            cells = ("{:,.0f} ({:,.0f})".format(*json.loads(each.splitlines()[-1])) for each in outputs)
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
