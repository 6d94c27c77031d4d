"""An export as the model that it was made of, and what it must keep for that."""

from pathlib import Path

from torch import nn

from finetune.model import loading, saving
from finetune.model.folders import EXPORTED_HEAD, storage_errors
from finetune.model.pretrained import load_tokenizer, read_config, saved_class
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, reopened, settings_of
from finetune.notices import logger
from finetune.run_files import read_object
from heads import EmptyHeads, storage

EXPORTED_SETTINGS = "finetune_settings.json"


def keep_settings(model: Model, folder: Path) -> None:
    """Call it first: an export changes the tokenizer's sides and the end tokens, to suit transformers."""
    tokenizer, transformer = model.upstream.tokenizer, model.upstream.transformer
    settings = {
        "format_version": storage.FORMAT_VERSION,
        "metadata": model.metadata,
        "upstream": settings_of(model.upstream),
        "has_head": not isinstance(model.head, EmptyHeads),
        "sides": [tokenizer.padding_side, tokenizer.truncation_side],
        "ends": transformer.generation_config.eos_token_id if transformer.can_generate() else None,
    }
    storage.write_json(folder / EXPORTED_SETTINGS, settings)


@storage_errors()
def exported_model(folder: Path, parts: list[object]) -> Model:
    """No code in the folder is run, and the head is ours, not the one among transformers' weights."""
    read_config(str(folder))  # refuses an adapter
    if not (folder / EXPORTED_SETTINGS).exists():
        return _without_settings(folder, saving.load_module(folder / EXPORTED_HEAD, parts))
    saved = storage.read_json(folder / EXPORTED_SETTINGS, "metadata", "upstream", "has_head", "sides", "ends")
    if saved["has_head"]:
        head, transformer = saving.load_module(folder / EXPORTED_HEAD, parts), loading.load_base_model(str(folder))
    else:
        kind = saved_class(folder, saved["upstream"]["transformer_class"])
        head, transformer = EmptyHeads(), loading.load_saved_model(folder, kind)
    if transformer.can_generate():
        transformer.generation_config.eos_token_id = saved["ends"]
    tokenizer = load_tokenizer(str(folder))
    tokenizer.padding_side, tokenizer.truncation_side = saved["sides"]
    model = Model(reopened(Upstream, transformer, tokenizer, saved["upstream"]), head)
    model.metadata = saved["metadata"]
    return model.eval()


def _without_settings(folder: Path, head: nn.Module) -> Model:
    """The length is the tokenizer's, unless the modelling file cuts the texts itself."""
    logger.warning(
        "%s has no %s, so what its run knew of the training file, such as the columns, is guessed. "
        "To keep that, export the run again.",
        *(folder, EXPORTED_SETTINGS),
    )
    reading = read_object(folder / "config.json").get("reading") or {}
    model = Model(Upstream(folder, max_length=reading.get("max_length")), head)
    if reading and not reading["apart"]:
        model.metadata["windows"] = {"overlap": reading["overlap"]}
    return model.eval()
