"""An upstream whose pooled states are the embedding, and its export for sentence-transformers."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune import plugins
from finetune.data.batching import MicroBatch
from finetune.errors import FinetuneError
from finetune.model.folders import module_folders
from finetune.model.pretrained import auto_class_of_body
from finetune.model.sequential import Model
from finetune.model.stock.embedders import Embedder, published_embedder, write_modules
from finetune.model.stock.networks import Coded, Network, Stock
from finetune.model.stock.trained_heads import head_folder, published_pooling, saved_metadata
from finetune.model.text.tokenization import RowTokenizer
from finetune.model.upstream import Upstream, paths_of
from finetune.notices import logger
from finetune.objective import Objective
from finetune.reading.storage import Rows
from finetune.schema import HeadConfig, Json, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays
from finetune.tasks.export import Export, Loaded, Outputs, tokens_in
from finetune.tasks.model import FileTask
from finetune.tasks.similarity.codec import SimilarityCodec
from finetune.tasks.similarity.contrast import CachedContrast
from finetune.tasks.similarity.earlier import has_earlier_parent
from finetune.tasks.similarity.negatives import Miner
from heads.layout import find_labels
from heads.similarity import SimilarityHead
from heads.storage import DESCRIPTION, read_json, verified_config

_OF_AN_EMBEDDER = ("pooling", "layers", "normalize", "prompts", "default_prompt", "pools_prompt", "lower_case")
_USAGE = """\
def predict(text, other):
    first, second = {embeddings}
    return float(model.similarity(first, second))"""


class SimilarityExport(Export):
    """The files are the long-standing ones, which sentence-transformers reads on transformers 5."""

    pipeline_tag = "sentence-similarity"
    library = "sentence-transformers"
    codec: SimilarityCodec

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
        write_modules(self.head, self.upstream.max_length, folder)

    def loading(self, as_adapter: bool) -> str:
        options = self.network.trust + (', model_kwargs={"dtype": "float32"}' if as_adapter else "")
        return f"from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder{options})"

    def checked_loading(self, as_adapter: bool) -> str:
        if not _has_sentence_transformers():
            return self.network.loading(as_adapter)
        return self.loading(as_adapter).replace("(folder", '(folder, device="cpu"')

    def usage(self) -> str:
        first = "model.encode_query(text), model.encode_document(other)"
        return _USAGE.format(embeddings=first if self.head.prompts else "model.encode([text, other])")

    def notes(self) -> list[str]:
        head, notes = self.head, ["Embeddings have length 1, so their product is the cosine."] * self.head.normalize
        notes += ["It has prompts, which `encode_query` and `encode_document` add."] * bool(prompts_by_role(head))
        if head.loss == "cosine":
            notes.append(f"Cosines from 0 to 1 stand for the training scores from {head.lowest:g} to {head.highest:g}.")
        if not _has_sentence_transformers():
            notes.append(
                "sentence-transformers was not installed, so the comparison loaded the folder with transformers, "
                "and pooled as its files say."
            )
        return notes

    def input_notes(self) -> list[str]:
        notes = [f"Put {text!r} before each {role}." for role, text in prompts_by_role(self.head).items()]
        notes += ["Put each text in lower case."] * self.head.lower_case
        length = "The prompt's length counts its tokens with any start token, and is 0 where there is no prompt."
        return notes + [length] * (not self.head.pools_prompt)

    def ours(self) -> Outputs:
        examples = {role: self.codec.encode_inputs(self.texts(), embed_as=role) for role in self._roles}
        return {f"{role or ''} embeddings".strip(): self.output_for(each) for role, each in examples.items()}

    def theirs(self, loaded: Loaded) -> Outputs:
        def embed(role: str | None) -> Tensor:
            if not _has_sentence_transformers():
                return self._by_files(loaded, role)
            prompt = role if role in self.head.prompts else None
            options = {"prompt_name": prompt} if prompt or not role else {"prompt": ""}
            return loaded["model"].encode(self.texts(), convert_to_tensor=True, show_progress_bar=False, **options)

        return {f"{role or ''} embeddings".strip(): embed(role) for role in self._roles}

    def probes(self) -> list[Any]:
        texts = self.texts()
        return [*texts, texts] if self.head.prompts else texts

    def graph_inputs(self) -> list[str]:
        return super().graph_inputs() + ["prompt_length"] * (not self.head.pools_prompt)

    def traced(self, network: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.head.pooling.mode == "attention":
            return {"embedding": self.head.embedded(network.pooled(*tokens_in(inputs)))}
        states, skipped = network.states(*tokens_in(inputs)), inputs.get("prompt_length")
        return {"embedding": self.head.embedded(self.head.pooling.of_padded(states, inputs["attention_mask"], skipped))}

    @property
    def _roles(self) -> list[Any]:
        return [None, "query", "document"] if self.head.prompts else [None]

    def _by_files(self, loaded: Loaded, role: Any) -> Tensor:
        """With the loaded transformer and tokenizer, under the head that the folder's files describe."""
        found = published_embedder(folder := str(loaded["folder"]))
        assert found is not None and found.max_length is not None
        head, vectors = found.head_for(folder, self.upstream).eval(), []
        codec = SimilarityCodec({}, head.get_config(), RowTokenizer(loaded["tokenizer"], found.max_length))
        for example in codec.encode_inputs(self.texts(), embed_as=role):
            ((sequence,), names) = codec.sequences_to_run(example), ("input_ids", "token_type_ids")
            inputs = {name: torch.tensor([sequence[name]]) for name in names if name in sequence}
            mask = torch.ones_like(inputs["input_ids"])
            states = loaded["model"](**inputs, attention_mask=mask).last_hidden_state
            vectors.append(head.pooling.of_padded(states, mask, torch.tensor([sequence["prompt_length"]])))
        return head.embedded(torch.cat(vectors))


def _has_sentence_transformers() -> bool:
    return find_spec("sentence_transformers") is not None


class SimilarityTask(FileTask):
    name = "similarity"
    codec_class, export_class, head_class = SimilarityCodec, SimilarityExport, SimilarityHead
    head_methods = ("score_of",)
    outputs_by_sequence = scores_the_start = True
    codec: SimilarityCodec
    options = ("pooling", "query_prefix", "document_prefix", "mine_negatives")

    def head_config(self) -> HeadConfig:
        return SimilarityHead.get_config(self.model.head)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        name = str(settings.model)
        start = None if settings.fresh_head else _earlier(name, settings)
        if has_earlier_parent():
            start = start and Embedder(start.head)
        elif start is None and not settings.fresh_head:
            start = published_embedder(name)
        if start is None and (pooling := settings.pooling or published_pooling(name)):
            start = Embedder({"pooling": pooling})
        return _built(start or Embedder(), settings, rows)

    @classmethod
    def rebuild(cls, settings: RunSettings, rows: Rows, checkpoint: Path, head_name: str) -> Model:
        start = _earlier(str(checkpoint), settings, head_name)
        return cls.build(settings, rows) if start is None else _built(start, settings, rows)

    def rules(self) -> Rules:
        # The body is the whole model and often embeds well already. A larger batch has more negatives.
        size = 32 if self.codec.is_scored else 64
        rules = Rules(lr_factor=0.4, head_lr=None, batch_size=size, wanted_steps=700, fewest_epochs=2, most_epochs=6)
        # Each evaluation embeds the corpus, and more epochs would teach a model its few judged documents by heart.
        has_corpus = self.model.metadata.get("columns", {}).get("has_corpus")
        return dataclasses.replace(rules, most_epochs=3, most_evaluations=1) if has_corpus else rules

    def begin(self, checkpoint: Path | None, head_name: str) -> None:
        is_earlier = checkpoint is not None and "contrast_version" not in saved_metadata(str(checkpoint), head_name)
        self.codec.selects_by_mrr = is_earlier
        self.model.metadata.pop("contrast_version", None)
        if not (is_earlier or has_earlier_parent() or self.codec.is_scored):
            self.model.metadata["contrast_version"] = 2

    def objective(self) -> Objective:
        return CachedContrast(self.codec, self.batcher()) if self._has_our_contrast else Objective()

    def usual_objective(self, settings: RunSettings, rows: Rows) -> Objective:
        if not settings.mine_negatives:
            return self.objective()
        if not self._has_our_contrast:
            raise FinetuneError("--mine-negatives needs the task's own loss, which --head replaces. Leave one out.")
        miner = Miner(self.codec, settings.mine_negatives, rows[0].get("corpus"))
        return CachedContrast(self.codec, self.batcher(), miner)

    @property
    def _has_our_contrast(self) -> bool:
        """A user's module may make more of a batch than its embeddings."""
        model, names = self.model, ("forward", "_contrastive_loss")
        is_ours = all(getattr(type(model.head), name) is getattr(SimilarityHead, name) for name in names)
        return is_ours and len(model) == 2 and type(model.upstream) is Upstream and not self.codec.is_scored

    def check_stock_head(self) -> None:
        if self.model.head.pooling.mode == "attention":
            raise FinetuneError("--stock-head: sentence-transformers has no attention pooling. Give another --pooling.")

    def targets(self, batch: MicroBatch) -> Arrays:
        """An example's score, or the ids of its texts."""
        if self.codec.is_scored:
            return find_labels(batch.features).tolist()
        if "text_ids" not in batch.features:  # documents of a corpus
            return [None] * batch.size
        counts = batch.features["example_offsets"].diff().tolist()
        return [ids[:count] for ids, count in zip(batch.features["text_ids"].tolist(), counts, strict=True)]


def _earlier(name: str, settings: RunSettings, head_name: str = "") -> Embedder | None:
    """Of a run, a checkpoint or an export. The weights of its layers come later, as those of any trained head."""
    kind = SimilarityHead if settings.head is None else plugins.find("head", settings.head)
    if not isinstance(kind, type) or (folder := head_folder(name, kind, head_name)) is None:
        return None
    upstreams = module_folders(Path(name))[:1]
    length = read_json(upstreams[0] / DESCRIPTION, "config")["config"].get("max_length") if upstreams else None
    return Embedder({key: value for key, value in verified_config(folder).items() if key in _OF_AN_EMBEDDER}, length)


def _built(start: Embedder, settings: RunSettings, rows: Rows) -> Model:
    scores = np.fromiter((row["label"] for row in rows if "label" in row), float)
    has_negatives = settings.mine_negatives or any(len(row["texts"]) > 2 for row in rows if settings.batch_size == 1)
    if not scores.size and settings.batch_size == 1 and not has_negatives:
        raise FinetuneError("Positive pairs take their negatives from the batch, so --batch-size must be above 1.")
    options: Json = {"loss": "contrastive"}
    if scores.size and settings.mine_negatives:
        raise FinetuneError("--mine-negatives is for positive pairs, and these pairs have scores. Leave it out.")
    if scores.size:
        options = {"loss": "cosine", "score_range": (float(scores.min()), float(scores.max()))}
    if settings.pooling and settings.pooling != start.head.get("pooling"):
        if start.head.get("layers"):
            raise FinetuneError(
                f"The layers of {settings.model} were trained on {start.head['pooling']} pooling. "
                "Leave --pooling out, or leave the layers out with --fresh-head."
            )
        options |= {"pooling": settings.pooling} | ({"pools_prompt": True} if settings.pooling == "attention" else {})
    given = {"query": settings.query_prefix, "document": settings.document_prefix}
    options["prompts"] = start.head.get("prompts", {}) | {
        role: text for role, text in given.items() if text is not None
    }
    upstream, head = start.model_parts(str(settings.model), settings.max_length, **options)
    steps = [f"{head.pooling.mode} pooling", *(layer.kind for layer in head.own_layers)]
    facts = ["not normalised"] * (not head.normalize) + ["in lower case"] * head.lower_case
    facts += [f"{text!r} before each {role}" for role, text in prompts_by_role(head).items()]
    logger.info("Embeddings by %s, with the %s loss%s.", ", then ".join(steps), head.loss, "; ".join(["", *facts]))
    return Model(upstream, head)


def prompts_by_role(head: SimilarityHead) -> dict[str, str]:
    return {role: text for role in ("query", "document") if (text := head.prompts.get(role))}
