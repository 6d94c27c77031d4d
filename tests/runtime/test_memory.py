"""The allocator's settings, read from the system's own count of fresh pages."""

import platform

import pytest
import torch

from finetune.runtime.memory import keeping_freed_memory

resource = pytest.importorskip("resource")


def fresh_pages_for_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    gradients = [torch.ones(1 << 21) for _ in range(24)]
    del gradients
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators are left as they are")
def test_training_reuses_freed_memory_and_then_returns_it():
    with keeping_freed_memory():
        kept = min(fresh_pages_for_a_step() for _ in range(4))
    assert fresh_pages_for_a_step() > 10 * (kept + 1)
