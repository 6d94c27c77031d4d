"""A multilabel head on an upstream."""

from collections import Counter

from torch import Tensor

from finetune.model.sequential import Model
from finetune.reading.storage import Rows
from finetune.schema import Json, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.export import label_settings
from finetune.tasks.multilabel.codec import MultilabelCodec
from finetune.tasks.shared.label_names import label_names
from finetune.tasks.shared.pooled.linear import Fitter, Layer
from finetune.tasks.shared.pooled.model import PooledExport, PooledTask
from heads.multilabel import MultilabelHead


class MultilabelExport(PooledExport):
    result = '[each["label"] for each in scores if each["score"] >= model.config.decoding["threshold"]]'

    def settings(self) -> Json:
        decoding = {"threshold": self.head.threshold.item()}
        return label_settings(self.labels()) | {"problem_type": "multi_label_classification", "decoding": decoding}

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            f"A label applies from a probability of {self.head.threshold.item():.4g}, which is "
            '`config.decoding["threshold"]`. A pipeline gives the probabilities and does not apply it.',
        ]


class MultilabelTask(PooledTask):
    name = "multilabel"
    codec_class, export_class, head_class = MultilabelCodec, MultilabelExport, MultilabelHead
    head_methods = ("label_vector",)
    usual_rules = Rules(lr_factor=1.5, head_lr=5e-3, wanted_steps=900, most_epochs=20)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        counts = Counter(label for row in rows for label in row["labels"])
        labels = label_names(settings, {}) or sorted(counts)
        priors = [(counts[label] + 0.5) / (len(rows) + 1) for label in labels]
        return cls.assemble(settings, labels=labels, priors=priors)

    def fit(self, fitter: Fitter, vectors: Tensor, targets: Tensor) -> Layer:
        return fitter.flags(vectors, targets.double(), self.model.head.classifier.bias is not None)
