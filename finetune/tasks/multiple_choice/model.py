"""A cross-encoder that scores each choice, and its export."""

from functools import cached_property
from typing import Any

import torch

from finetune.model.sequential import Model
from finetune.model.stock.heads import pretrained_pooler
from finetune.model.upstream import Upstream
from finetune.reading.storage import Rows
from finetune.schema import Json, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.export import Loaded, Outputs, label_settings
from finetune.tasks.model import FileTask
from finetune.tasks.multiple_choice.codec import MultipleChoiceCodec
from finetune.tasks.ranking.model import keep_to_stock
from finetune.tasks.shared.pooled.model import PooledExport
from heads import MultipleChoiceHead

_USAGE = """\
import torch


@torch.no_grad()
def predict(question, choices, context=""):
    asked = [f"{context} {question}".strip()] * len(choices)
    pairs = tokenizer(asked, choices, padding=True, truncation="only_first", return_tensors="pt")
    scores = model(**{name: values[None] for name, values in pairs.items()}).logits[0].softmax(0)
    index = int(scores.argmax())
    return {"index": index, "choice": choices[index], "score": scores[index].item()}"""


class MultipleChoiceExport(PooledExport):
    pipeline_tag = "multiple-choice"

    def settings(self) -> Json:
        return label_settings(["score"])

    def tokenizer_settings(self) -> Json:
        return super().tokenizer_settings() | {"truncation_side": "left"}

    def usage(self) -> str:
        return _USAGE

    def notes(self) -> list[str]:
        limit = self.upstream.max_length
        return [f'Pass `truncation="only_first"`: as in training, a pair above {limit} tokens then loses its start.']

    def probes(self) -> list[Any]:
        return self._questions

    def ours(self) -> Outputs:
        return {"logits": self.output_for(self.codec.encode_inputs(self._questions)) / self.temperature}

    def theirs(self, loaded: Loaded) -> Outputs:
        options = {"padding": True, "truncation": "only_first", "return_tensors": "pt"}
        batches = (loaded["tokenizer"]([text] * len(choices), choices, **options) for text, choices in self._questions)
        outputs = (loaded["model"](**{name: values[None] for name, values in each.items()}) for each in batches)
        return {"logits": torch.cat([each.logits[0] for each in outputs])}

    @cached_property
    def _questions(self) -> list[tuple[str, list[str]]]:
        return [(text, ["a", "a a", "is"]) for text in self.texts()]


class MultipleChoiceTask(FileTask):
    name = "multiple-choice"
    codec_class, export_class, head_class = MultipleChoiceCodec, MultipleChoiceExport, MultipleChoiceHead
    outputs_by_sequence = True
    options = ("pooling",)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        upstream = Upstream(settings.model, max_length=settings.max_length)
        pooling = settings.pooling or ("last" if upstream.is_causal else "mean")
        model = Model(upstream, MultipleChoiceHead(upstream.hidden_size, pooling=pooling))
        # On BERT its own head is the default, as for other pairs: its pooler was pretrained to compare two texts.
        if settings.stock_head or (pretrained_pooler(upstream) and not (settings.pooling or upstream.is_causal)):
            keep_to_stock(model, settings)
        return model

    def rules(self) -> Rules:
        head_lr = None if self.model.metadata.get("kept_head") else 1e-3
        return Rules(lr_factor=0.5, head_lr=head_lr, batch_size=16, wanted_steps=1000, fewest_epochs=2)
