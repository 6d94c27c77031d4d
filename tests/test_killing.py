"""A few real SIGKILLs, by the benchmark that sends a hundred."""

import runpy
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "benchmarks/kill_and_resume.py"


def test_a_killed_command_resumes_bit_identically(tmp_path):
    landed, runs = runpy.run_path(str(BENCHMARK))["measure"](kills=3, kills_per_run=3, seed=0, folder=tmp_path)
    assert landed.total() == 3
    for name in ("0_Upstream/model.safetensors", "1_ClassificationHead/model.safetensors", "metrics.jsonl"):
        assert (tmp_path / f"run{runs}" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
