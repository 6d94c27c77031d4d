"""Each process's peak memory above its imports, whole on one process and sharded on several. For Linux, on a CPU.

    python benchmarks/sharded_memory.py [--model NAME] [--processes 1 4] [--lora]

A first launch loads the model, takes a step, evaluates, saves the best model and a checkpoint, and pauses. A second
resumes, takes a step, evaluates, saves and loads the best model. Pages of mapped files count as memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from loading_memory import megabytes


def launch(options: dict, pauses: bool) -> None:
    import peft  # noqa: F401
    import torch.distributed.fsdp  # noqa: F401
    import transformers

    import finetune
    import finetune.runs.file_training
    from finetune.training.loop import Loop

    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.LlamaConfig]
    start, checkpoint = megabytes("VmRSS"), Loop.checkpoint

    def checkpoint_and_pause(loop: Loop) -> None:
        checkpoint(loop)
        raise finetune.Paused("")

    Loop.checkpoint = checkpoint_and_pause if pauses else checkpoint
    try:
        finetune.train(**options)
    except finetune.Paused:
        assert pauses
    Path(f"{options['output']}.{os.environ.get('RANK', 0)}.peak").write_text(str(megabytes("VmHWM") - start))


def peaks(options: dict, processes: int, pauses: bool) -> list[float]:
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(processes), "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    job = json.dumps([options | {"shard": processes > 1}, pauses])
    subprocess.run([sys.executable, *(launcher if processes > 1 else []), __file__, "--job", job], check=True)
    return [float(Path(f"{options['output']}.{rank}.peak").read_text()) for rank in range(processes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        launch(*json.loads(given.job))
        return
    print("| Processes | Launch | Peak MB of each |\n|---|---|---|")
    for count in given.processes:
        with tempfile.TemporaryDirectory() as folder:
            for name, size in (("train", 8), ("dev", 4)):
                texts = ({"text": f"Text {i} to {name} on. " * 8} for i in range(size))
                Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in texts))
            options = {name: f"{folder}/{name}.jsonl" for name in ("train", "dev")} | {"output": f"{folder}/run"}
            options |= {"model": given.model, "lora": given.lora, "task": "causal-lm", "max_new_tokens": 1}
            options |= {"max_steps": 2, "batch_size": 4, "eval_steps": 1, "checkpoint_steps": 1, "resume": True}
            options |= {"precision": "fp32", "device": "cpu", "keep_checkpoints": 1}
            for name in ("first", "resumed"):
                found = peaks(options, count, pauses=name == "first")
                print(f"| {count} | {name} | {', '.join(f'{each:,.0f}' for each in found)} |", flush=True)


if __name__ == "__main__":
    main()
