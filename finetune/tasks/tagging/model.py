"""A tagging head on an upstream, and its export as a token classifier."""

from collections.abc import Mapping
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

from finetune.data.batching import Batcher, MicroBatch
from finetune.data.inference import plan_batches
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.stock.networks import Coded
from finetune.model.upstream import Upstream
from finetune.notices import Notices, logger
from finetune.reading.storage import Rows
from finetune.schema import Json, Record, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.export import Export, Loaded, Outputs, label_settings, prefixed, tokens_in
from finetune.tasks.model import FileTask, TaskModel
from finetune.tasks.tagging.codec import TaggingCodec, parsed
from finetune.tasks.tagging.schemes import in_scheme, scheme_in
from finetune.tasks.tagging.windows import WordWindows
from heads.bodies import recurred
from heads.tagging import BODIES, TaggingHead
from heads.tags import Transitions, allowed_transitions

_LEAST_BATCH_TOKENS = 2048  # so that the windows of a single long text still share a forward pass
_SCORES = """\
import torch


@torch.no_grad()
def word_scores(words):
    ids, positions = {before}, []
    for pieces in tokenizer({words}, add_special_tokens=False)["input_ids"]:
        pieces = pieces or {stand_in}
        positions.append({position})
        ids += pieces
    return model(input_ids=torch.tensor([ids + {after}]){options}).logits[0, positions]


"""
_LIKELIEST = """\
def predict(words):
    return [model.config.id2label[tag] for tag in word_scores(words).argmax(1).tolist()]"""
_WELL_FORMED = """\
def predict(words):
    \"\"\"The likeliest tags among those that are well-formed.\"\"\"
    rules = torch.tensor([list(map(int, row)) for row in model.config.decoding["may_follow"]]).double().log()
    outside, scores, pointers = model.config.label2id["O"], word_scores(words), []
    best = rules[outside] + scores[0]
    for row in scores[1:]:
        best, pointer = (best[:, None] + rules).max(0)
        best, pointers = best + row, [pointer, *pointers]
    path = [int((best + rules[:, outside]).argmax())]
    for pointer in pointers:
        path.insert(0, int(pointer[path[0]]))
    return [model.config.id2label[tag] for tag in path]"""


class TaggingExport(Export):
    pipeline_tag = "token-classification"
    checks_usage = True

    def labels(self) -> list[str]:
        return list(self.head.tags)

    def settings(self) -> Json:
        allowed = allowed_transitions(self.head.tags, self.head.scheme).step.astype(int).tolist()
        decoding = {"scheme": self.head.scheme, "may_follow": ["".join(map(str, row)) for row in allowed]}
        return label_settings(self.labels()) | {"decoding": decoding}

    def tokenizer_settings(self) -> Json:
        splitter = getattr(getattr(self.upstream.tokenizer, "backend_tokenizer", None), "pre_tokenizer", None)
        # Training put a space before the first word too.
        return super().tokenizer_settings() | ({"add_prefix_space": True} if isinstance(splitter, ByteLevel) else {})

    def coded_head(self) -> tuple[Json, dict[str, torch.Tensor]]:
        head, roles = self.head, self._roles()
        shape = {name: head.get_config().get(name) for name in ("body", "body_size", "activation", "norm_eps")}
        shape |= {"reads_last": self.upstream.is_causal, "vocabulary": len(roles)}
        anywhere = Transitions(*(np.zeros_like(each, np.float32) for each in allowed_transitions(head.tags, "plain")))
        scores = (head.transitions or anywhere)._asdict()
        transitions = {name: torch.tensor(each) / self.temperature for name, each in scores.items()}
        weights = transitions | {"roles": torch.tensor(roles)} | prefixed("norm", head.norm.state_dict())
        return {"head": shape}, weights | prefixed("rnn", None if head.rnn is None else head.rnn.state_dict())

    def usage(self) -> str:
        windows = self._windows
        scores = _SCORES.format(
            before=windows.before,
            after=windows.after,
            words='[" " + word for word in words]' if windows.prefix else "words",
            stand_in=windows.stand_in,
            position="len(ids) + len(pieces) - 1" if self.upstream.is_causal else "len(ids)",
            options=", word_positions=[positions]" if self._is_coded else "",
        )
        return scores + (_LIKELIEST if self._is_coded or self.head.scheme == "plain" else _WELL_FORMED)

    def notes(self) -> list[str]:
        notes = [
            f"`predict` takes a list of words of up to {self.upstream.max_length} tokens in all. The toolkit reads "
            "longer texts in overlapping windows, which the export does not.",
            '`pipeline("token-classification", model=model, tokenizer=tokenizer, aggregation_strategy="first")` takes '
            "raw text. It finds the words in its own way, so its tags can differ from those of `predict`.",
        ]
        if not self._is_coded and self.head.scheme != "plain":
            notes.append("A pipeline tags each word alone, whereas `predict` keeps to well-formed sequences of tags.")
        if not self._is_coded and self.upstream.is_causal:
            notes.append("A word's tag was learnt on its last token, and a pipeline reads the first. Use `predict`.")
        if self.head.scheme not in ("plain", "iob1", "iob2"):
            notes.append(f"A pipeline groups entities by B- and I- alone, and misreads the scheme {self.head.scheme}.")
        return notes

    def ours(self) -> Outputs:
        examples = [windows[0].example for windows in self._windows.cut(self._sentences)]
        scores = [each[: len(words)] for each, words in zip(self.output_for(examples), self._sentences, strict=True)]
        return {"logits": torch.cat(scores) / self.temperature, "predicted tags": list(map(self.head.decode, scores))}

    def theirs(self, loaded: Loaded) -> Outputs:
        # The modelling file's logits are those of whole sequences; the ones to compare come from its output layer.
        model, scores = loaded["model"], []
        if self._is_coded:
            model.output.register_forward_hook(lambda layer, inputs, output: scores.append(output))
        tags = list(map(loaded["predict"], self._sentences))
        logits = torch.cat(scores or list(map(loaded["word_scores"], self._sentences)))
        return {"logits": logits, "predicted tags": tags}

    def graph_inputs(self) -> list[str]:
        return ["input_ids", "attention_mask", *["word_positions", "word_count"] * (self.head.rnn is not None)]

    def output_axes(self) -> tuple[str, ...]:
        return "batch", "length" if self.head.rnn is None else "words"

    def traced(self, network: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        states = network.norm(network.activation(network.dense(network.states(*tokens_in(inputs)))))
        if network.rnn is not None:
            words = states.gather(1, inputs["word_positions"][..., None].expand(-1, -1, self.upstream.hidden_size))
            states = recurred(network.rnn, words, inputs["word_count"])
        return {"logits": network.output(states)}

    @property
    def _is_coded(self) -> bool:
        return isinstance(self.network, Coded)

    @cached_property
    def _windows(self) -> WordWindows:
        return WordWindows(self.upstream, None)

    @cached_property
    def _sentences(self) -> list[list[str]]:
        """Each as far as it fits into one window."""
        beginnings = [[text.split()[:end] for end in range(len(text.split()), 0, -1)] for text in self.texts(False)]
        fitting = ((words for words in each if self._fits(words)) for each in beginnings)
        return [words for each in fitting if (words := next(each, None))]

    def _fits(self, words: list[str]) -> bool:
        pieces = self._windows.tokenize([self._windows.prefix + word for word in words])
        return sum(len(each) or 1 for each in pieces) <= self._windows.size

    def _roles(self) -> list[int]:
        """For a pipeline, which passes no word positions. A mark of punctuation is a word of its own."""
        tokenizer = self.upstream.tokenizer
        tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))]
        marks_starts = sum(token.startswith(("Ġ", "▁")) for token in tokens) > len(tokens) / 20
        roles = [
            int(token.startswith(("Ġ", "▁")) or not token[:1].isalnum() if marks_starts else not token.startswith("##"))
            for token in tokens
        ]
        for special in tokenizer.all_special_ids:
            roles[special] = 1 if special == tokenizer.unk_token_id else -1
        return roles


class TaggingTask(FileTask):
    name = "tagging"
    codec_class, export_class, head_class = TaggingCodec, TaggingExport, TaggingHead
    codec: TaggingCodec
    options = ("body", "crf", "window_overlap")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if getattr(model.upstream, "tokenizer", None) is not None:
            self.codec.tokenizing = model.upstream  # words need only that, whoever collates
        if type(model.head).decode is not TaggingHead.decode:
            self.codec.best_tags = lambda scores: model.head.decode(torch.tensor(scores).float())  # type: ignore[method-assign]

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        if settings.body not in (None, *BODIES):
            raise FinetuneError(f"--body {settings.body} does not apply to tagging. Choose from: {', '.join(BODIES)}.")
        texts = partial(parsed, rows, True, Notices())
        scheme = scheme_in(texts)
        tags = sorted({tag for text in texts() for tag in in_scheme(text.tags or (), scheme)})
        upstream = Upstream(settings.model, max_length=settings.max_length)
        head = TaggingHead(upstream.hidden_size, tags, scheme=scheme, body=settings.body or "linear", crf=settings.crf)
        logger.info("Tags: %d, in the scheme %s.", len(head.tags), scheme)
        model = Model(upstream, head)
        model.metadata["window_overlap"] = WordWindows(upstream, settings.window_overlap).overlap
        return model

    def rules(self) -> Rules:
        # Each example has many targets, so fewer steps do than for a classifier; but rare types need many passes.
        head_lr = None if self.model.metadata.get("kept_head") else Rules.head_lr
        return Rules(head_lr=head_lr, wanted_steps=550, most_epochs=20)

    def predict(self, batch: MicroBatch, batcher: Batcher, **options: int) -> list[Record]:
        texts = batch.examples or []
        if "for_decoding" not in texts[0]:  # a user's collator made the batch
            return TaskModel(self.model).predict(batch, batcher)
        windows = [text["for_decoding"][1] for text in texts]
        examples, raw = [window.example for each in windows for window in each], TaskModel(self.model)
        scores: dict[int, np.ndarray] = {}
        for positions in plan_batches(examples, max(batch.size, _LEAST_BATCH_TOKENS // self.model.upstream.max_length)):
            found = raw.predict(batcher.collate([examples[i] for i in positions]), batcher)
            scores.update(zip(positions, found, strict=True))
        in_order = (scores[i] for i in range(len(examples)))
        return self.codec.decode([list(islice(in_order, len(each))) for each in windows], texts, **options)
