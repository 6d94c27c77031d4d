"""An upstream whose pooled states are the embedding, and its export for sentence-transformers."""

import json
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.batching import MicroBatch
from finetune.errors import FinetuneError
from finetune.model.pretrained import auto_class_of_body
from finetune.model.sequential import Model
from finetune.model.stock.networks import Coded, Network, Stock
from finetune.model.stock.trained_heads import head_folder, published_pooling
from finetune.model.upstream import Upstream, paths_of
from finetune.notices import logger
from finetune.reading.storage import Rows
from finetune.schema import HeadConfig, Json, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays
from finetune.tasks.export import Export, Loaded, Outputs, tokens_in
from finetune.tasks.model import FileTask
from finetune.tasks.similarity.codec import SimilarityCodec
from heads.layout import find_labels
from heads.similarity import SimilarityHead
from heads.storage import verified_config, write_json

# Under attention pooling, the modelling file weighs the states, so that their mean is what is left to take.
_FLAGS = {"first": "cls_token", "last": "lasttoken", "max": "max_tokens", "mean": "mean_tokens"}
_MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
_USAGE = """\
def predict(text, other):
    first, second = model.encode([text, other])
    return float(first @ second)"""


class SimilarityExport(Export):
    """The files are the long-standing ones, which sentence-transformers reads on transformers 5."""

    pipeline_tag = "sentence-similarity"
    library = "sentence-transformers"

    @cached_property
    def network(self) -> Network:
        pooling, upstream = self.head.pooling, self.upstream
        has_decoder = paths_of(upstream).body is not upstream.transformer  # which sentence-transformers would run too
        is_multimodal = "vision_config" in upstream.transformer.config.sub_configs  # it would ask for a processor
        if pooling.mode == "attention" or has_decoder or is_multimodal or self.body_settings() or not self.may_be_stock:
            settings = {"head": {"pooling": pooling.mode}} | self.body_settings()
            return Coded(upstream, "AutoModel", settings, pooling.state_dict())
        return Stock(self.upstream, auto_class_of_body(self.upstream.transformer.config))

    def tokenizer_settings(self) -> Json:
        # sentence-transformers would put each text into the chat template, which training did not.
        return super().tokenizer_settings() | {"chat_template": None}

    def write(self, folder: Path, as_adapter: bool) -> None:
        if as_adapter and isinstance(self.network, Coded):
            raise FinetuneError(
                "sentence-transformers cannot load an adapter under this model's own code. Leave --adapter out."
            )
        super().write(folder, as_adapter)
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
            for number, (path, name) in enumerate(_MODULES.items())
        ]
        chosen = _FLAGS.get(self.head.pooling.mode, "mean_tokens")
        pooling = {f"pooling_mode_{flag}": flag == chosen for flag in _FLAGS.values()}
        (folder / "1_Pooling").mkdir()
        write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": self.upstream.hidden_size, **pooling})
        write_json(folder / "modules.json", modules)
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": self.upstream.max_length})
        write_json(folder / "config_sentence_transformers.json", {"similarity_fn_name": "cosine"})

    def loading(self, as_adapter: bool) -> str:
        options = self.network.trust + (', model_kwargs={"dtype": "float32"}' if as_adapter else "")
        return f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder{options})"

    def checked_loading(self, as_adapter: bool) -> str:
        if not _has_sentence_transformers():
            return self.network.loading(as_adapter)
        return self.loading(as_adapter).replace("(folder", '(folder, device="cpu"')

    def usage(self) -> str:
        return _USAGE

    def notes(self) -> list[str]:
        head, notes = self.head, ["Embeddings have length 1, so their product is the cosine."]
        if head.loss == "cosine":
            notes.append(f"Cosines from 0 to 1 stand for the training scores from {head.lowest:g} to {head.highest:g}.")
        if not _has_sentence_transformers():
            notes.append(
                "sentence-transformers was not installed, so the comparison loaded the folder with transformers, "
                "and pooled as its files say."
            )
        return notes

    def ours(self) -> Outputs:
        return {"embeddings": self.output_for(self.codec.encode_inputs(self.texts()))}

    def theirs(self, loaded: Loaded) -> Outputs:
        if _has_sentence_transformers():
            return {"embeddings": loaded["model"].encode(self.texts(), convert_to_tensor=True, show_progress_bar=False)}
        return {"embeddings": torch.stack([_embed_by_files(loaded, text) for text in self.texts()])}

    def traced(self, network: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"embedding": functional.normalize(network.pooled(*tokens_in(inputs)), dim=1)}


def _has_sentence_transformers() -> bool:
    return find_spec("sentence_transformers") is not None


def _embed_by_files(loaded: Loaded, text: str) -> Tensor:
    pooling, settings = (
        json.loads(Path(loaded["folder"], name).read_bytes())
        for name in ("1_Pooling/config.json", "sentence_bert_config.json")
    )
    inputs = loaded["tokenizer"](text, truncation=True, max_length=settings["max_seq_length"], return_tensors="pt")
    states = loaded["model"](**inputs).last_hidden_state[0]
    pooled = {
        "cls_token": states[0],
        "lasttoken": states[-1],
        "max_tokens": states.amax(0),
        "mean_tokens": states.mean(0),
    }
    chosen = [vector for flag, vector in pooled.items() if pooling[f"pooling_mode_{flag}"]]
    return functional.normalize(torch.cat(chosen), dim=0)


class SimilarityTask(FileTask):
    name = "similarity"
    codec_class, export_class, head_class = SimilarityCodec, SimilarityExport, SimilarityHead
    head_methods = ("score_of",)
    outputs_by_sequence = True
    codec: SimilarityCodec
    options = ("pooling",)

    def head_config(self) -> HeadConfig:
        return SimilarityHead.get_config(self.model.head)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        scores = np.fromiter((row["label"] for row in rows if "label" in row), float)
        if not scores.size and settings.batch_size == 1 and all(len(row["texts"]) == 2 for row in rows):
            raise FinetuneError("Positive pairs take their negatives from the batch, so --batch-size must be above 1.")
        name = str(settings.model)
        upstream = Upstream(name, max_length=settings.max_length)
        earlier = None if settings.fresh_head else head_folder(name, SimilarityHead)
        pooling = settings.pooling or (verified_config(earlier)["pooling"] if earlier else published_pooling(name))
        head = SimilarityHead(
            upstream.hidden_size,
            loss="cosine" if scores.size else "contrastive",
            pooling=pooling or ("last" if upstream.is_causal else "mean"),
            score_range=(float(scores.min()), float(scores.max())) if scores.size else (0, 1),
        )
        logger.info("Embeddings by %s pooling, with the %s loss.", head.pooling.mode, head.loss)
        return Model(upstream, head)

    def rules(self) -> Rules:
        # The body is the whole model and often embeds well already. A larger batch has more negatives.
        size = 32 if self.codec.is_scored else 64
        return Rules(lr_factor=0.4, head_lr=None, batch_size=size, wanted_steps=700, fewest_epochs=2, most_epochs=6)

    def check_stock_head(self) -> None:
        if self.model.head.pooling.mode == "attention":
            raise FinetuneError("--stock-head: sentence-transformers has no attention pooling. Give another --pooling.")

    def targets(self, batch: MicroBatch) -> Arrays:
        """An example's score, or the ids of its texts."""
        if self.codec.is_scored:
            return find_labels(batch.features).tolist()
        counts = batch.features["example_offsets"].diff().tolist()
        return [ids[:count] for ids, count in zip(batch.features["text_ids"].tolist(), counts, strict=True)]
