import contextlib
import gc
import os

# Before torch and transformers load. Processes that tests start inherit these.
os.environ.update(
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    HF_HUB_OFFLINE="1",
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo",
    ACCELERATE_USE_CPU="true",
)

import pytest

# Handed out first, so that no worker is left alone with a long file at the end. The first forks often, which takes
# longer the more a worker has loaded.
LONG_FILES = ["loader_workers", "sharding", "launching", "processes", "recipes", "folds", "lora", "save_faults"]

# The trial save takes a tenth of a tiny run. These folders and files use models that other tests put through it.
WITHOUT_TRIAL_SAVE = {"cli", "data", "prediction", "reading", "reports", "runs", "scoring", "serving", "tracking"}
WITHOUT_TRIAL_SAVE |= {"test_accumulation", "test_graphs", "test_resume_changes", "test_scheduling"}
WITHOUT_TRIAL_SAVE |= {"test_chat_files", "test_docs", "test_export", "test_mirror", "test_onnx"}

# gloo's thread spins until the one that it has interrupted is ready. Under this policy it interrupts none.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Importing makes a million objects that never die, and each full collection would visit them all.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def without_waiting_for_the_disk():
    """Only a power cut would show a sync. The commands that tests start still do it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def trial_save_where_it_matters(request):
    with pytest.MonkeyPatch.context() as patch:
        if WITHOUT_TRIAL_SAVE & {request.path.parent.name, request.path.stem}:
            patch.setattr("finetune.training.save_check.SaveCheck.rehearse", lambda *given, **named: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FINETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_DIR"] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """A tiny random BERT with dropout and its tokenizer, usable as --model."""
    import tiny

    return tiny.save_pretrained(tmp_path_factory.mktemp("bert"), dropout=0.1)
