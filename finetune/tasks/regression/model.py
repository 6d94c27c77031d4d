"""A regression head on an upstream."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.errors import FinetuneError
from finetune.model.fast.execution import evaluating
from finetune.model.sequential import Model
from finetune.model.stock.heads import Layers
from finetune.model.stock.trained_heads import TrainedHead, published_class
from finetune.notices import logger
from finetune.reading.storage import Rows
from finetune.schema import Rules
from finetune.settings.options import RunSettings
from finetune.tasks.regression.codec import FAR_FROM_STANDARD, RegressionCodec
from finetune.tasks.shared.pooled.linear import Fitter, Layer
from finetune.tasks.shared.pooled.model import PooledExport, PooledTask
from heads.base import Head
from heads.regression import RegressionHead

_ROWS_TO_JUDGE_BY, _ROWS_IN_A_BATCH = 256, 32
_CORRELATION_TO_COMPARE = 0.75
_COMPARING_LR_FACTOR = 0.5
_MOST_DEVIATIONS = 5


class RegressionExport(PooledExport):
    @property
    def slack(self) -> float:  # type: ignore[override]
        return torch.finfo(torch.float32).eps * abs(float(self.head.mean / self.head.scale))

    def layers(self) -> Layers:
        """With the output in the targets' own units."""
        layers, mean, scale = super().layers(), self.head.mean, self.head.scale
        weight, bias = (scale * layers.output[name].double() for name in ("weight", "bias"))
        return layers._replace(output={"weight": weight.float(), "bias": (mean + bias).float()})

    def comparable(self, output: Tensor) -> Tensor:
        return (output.double() - self.head.mean) / self.head.scale

    def traced(self, network: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        standard = self.head.classifier(self.traced_vectors(network, inputs))[:, 0]
        return {"value": self.head.mean + self.head.scale * standard.double()}

    def notes(self) -> list[str]:
        rounding = f"Outputs are fp32, which rounds these large values by up to {self.slack * self.head.scale:.2g}."
        return super().notes() + [rounding] * (self.slack > 1e-3)


class RegressionTask(PooledTask):
    name = "regression"
    codec_class, export_class, head_class = RegressionCodec, RegressionExport, RegressionHead
    usual_rules = Rules(lr_factor=1.5, head_lr=5e-3, wanted_steps=550)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        targets = np.fromiter((row["label"] for row in rows), float)
        model = cls.assemble(settings, targets=targets)
        if model.head.classifier.bias is None and abs(targets.mean()) > FAR_FROM_STANDARD * targets.std():
            raise FinetuneError(
                f"--stock-head: a decoder's own head has no bias, and could not learn targets that all lie near "
                f"{targets.mean():g}. Subtract that from them, or leave --stock-head out."
            )
        is_asked = settings.windows or settings.body or settings.pooling or settings.stock_head
        if "text_pair" in rows[0] and not is_asked and not _brings_head(settings):
            _compare_pairs(model, rows, targets)
        # Dropout changes the size of the states that layer norms pass on, so values learnt with it are off without it.
        for module in model.upstream.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model

    def rules(self) -> Rules:
        rules = super().rules()
        return dataclasses.replace(rules, lr_factor=_COMPARING_LR_FACTOR) if self.starts_fitted else rules

    @property
    def starts_fitted(self) -> bool:
        return bool(self.model.head.get_config().get("compares_pair"))

    def fit(self, fitter: Fitter, vectors: Tensor, targets: Tensor) -> Layer:
        head = self.model.head
        return fitter.values(vectors, (targets - head.mean.cpu()) / head.scale.cpu(), head.classifier.bias is not None)

    @torch.no_grad()
    def adapt_kept_head(self, trained: TrainedHead, fresh: Head) -> bool:
        """The same predictions, in the new targets' standard units."""
        head, mean, scale = self.model.head, trained.weights.get("mean", 0.0), trained.weights.get("scale", 1.0)
        head.classifier.weight.mul_(scale / head.scale)
        if (bias := head.classifier.bias) is None:
            head.mean.fill_(mean)
        else:
            bias.copy_((mean - head.mean + scale * bias) / head.scale)
        # transformers does not save the range that a head has learnt, so a few of its outputs must tell.
        outputs, (mean, scale) = trained.sample_outputs, (float(fresh.get_buffer(name)) for name in ("mean", "scale"))
        if outputs is None or (outputs - mean).abs().max() <= _MOST_DEVIATIONS * scale:
            return trained.had_bodys_rate
        logger.warning(
            "That head gives values such as %.3g, and the targets lie around %.3g, with a standard deviation of %.3g. "
            "If they are in other units, --fresh-head will learn them sooner.",
            *(outputs[0], mean, scale),
        )
        return False


def _brings_head(settings: RunSettings) -> bool:
    """One of transformers' own, which has learnt to read a pair as one sequence."""
    return not settings.fresh_head and published_class(str(settings.model)) is not None


def _compare_pairs(model: Model, rows: Rows, targets: np.ndarray) -> None:
    """Read a pair's texts apart if the pretrained model's cosine between them already follows the targets.

    A sentence-embedding model keeps what it knows that way. Any other does better with both texts in one sequence.
    """
    upstream = model.upstream
    head = RegressionHead(targets=targets, **model.head.get_config() | {"inputs": 2, "compares_pair": True})
    sample = [rows[place] for place in range(0, len(rows), -(-len(rows) // _ROWS_TO_JUDGE_BY))]
    examples = upstream.encode([{"texts": [row["text"], row["text_pair"]]} for row in sample])
    with evaluating(upstream):
        starts = range(0, len(examples), _ROWS_IN_A_BATCH)
        batches = (upstream.collate(examples[start : start + _ROWS_IN_A_BATCH]) for start in starts)
        cosines = torch.cat([head.cosines(upstream(batch)) for batch in batches])
    values = torch.tensor([row["label"] for row in sample], dtype=torch.float64)
    correlation = float(torch.stack([cosines.double(), values]).corrcoef()[0, 1])
    if len(sample) >= _ROWS_IN_A_BATCH and abs(correlation) >= _CORRELATION_TO_COMPARE:
        logger.info(
            "The model's cosine between a pair's texts already follows the targets (Pearson %.2f), so they are read "
            "apart and compared. --pooling mean reads them as one sequence.",
            correlation,
        )
        head.start_from(cosines, values)
        model[-1] = head
