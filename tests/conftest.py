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


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FINETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """A tiny random BERT with dropout and its tokenizer, usable as --model."""
    import tiny

    return tiny.save_pretrained(tmp_path_factory.mktemp("bert"), dropout=0.1)
