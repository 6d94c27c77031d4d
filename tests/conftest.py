import contextlib
import gc
import os

# Before torch and transformers load. Processes that tests start inherit these.
os.environ.update(
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    HF_HUB_OFFLINE="1",
    HF_DEACTIVATE_ASYNC_LOAD="1",  # threads cost more than a tiny model's weights
    WANDB_MODE="disabled",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo",
    ACCELERATE_USE_CPU="true",
)

import pytest

# Handed out first, so that no worker is left alone with a long file at the end. The first forks often, which takes
# longer the more a worker has loaded.
LONG_FILES = ["loader_workers", "sharding", "launching", "processes", "recipes", "folds", "lora", "save_faults"]

# Three slow parts of a tiny run: the trial save, fitting a head, and probing BERT's fast paths. Only these run them.
WHOLE_RUNS = {"test_every_task", "test_examples", "test_first_release", "test_released_formats"}
WITH_TRIAL_SAVE = WHOLE_RUNS | {"classic", "compat", "files", "model", "trainer"}
WITH_TRIAL_SAVE |= {"test_checkpoints", "test_pausing", "test_plugins", "test_resume", "test_saved_is_scored"}
WITH_WHOLE_FIT = WHOLE_RUNS | {"runtime", "tasks", "test_folds", "test_launching", "test_recipes", "test_search"}
WITH_BERT_PROBE = WHOLE_RUNS | {"model", "test_gpu", "test_graphs"}

# gloo's thread spins until the one that it has interrupted is ready. Under this policy it interrupts none.
if hasattr(os, "SCHED_BATCH"):
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Importing makes a million objects that never die, and each full collection would visit them all.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--usual", action="store_true", help="of a test marked usual(...), run only the cases named there")


def is_usual(item):
    marker = item.get_closest_marker("usual")
    return marker is None or any(name in item.callspec.id for name in marker.args)


def pytest_collection_modifyitems(config, items):
    if config.option.usual:
        config.hook.pytest_deselected(items=[item for item in items if not is_usual(item)])
        items[:] = filter(is_usual, items)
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
def shortcuts(request):
    from finetune.model.fast.execution import check_packing

    def unless_bert(encoder, *given):
        return None if type(encoder).__name__ == "BertModel" else check_packing(encoder, *given)

    places = {request.path.parent.name, request.path.stem}
    with pytest.MonkeyPatch.context() as patch:
        if places.isdisjoint(WITH_TRIAL_SAVE):
            patch.setattr("finetune.training.save_check.SaveCheck.rehearse", lambda *given, **named: None)
        if places.isdisjoint(WITH_WHOLE_FIT):
            patch.setattr("finetune.tasks.shared.pooled.linear._MOST_ITERATIONS", 5)
        if places.isdisjoint(WITH_BERT_PROBE):
            patch.setattr("finetune.model.fast.execution.check_packing", unless_bert)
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
