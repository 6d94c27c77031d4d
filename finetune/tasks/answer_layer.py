"""Finds the output layer of a model that has been trained to answer questions."""

from __future__ import annotations

import logging
from pathlib import Path

import transformers
from torch import nn

from finetune.model.folders import module_folders
from finetune.model.pretrained import quiet_transformers
from finetune.model.trained_heads import saved_head
from finetune.model.upstream import Upstream, pretrained_location
from finetune.settings import RunSettings
from heads.span import SpanHead

logger = logging.getLogger("finetune")


def trained_layer(settings: RunSettings, upstream: Upstream) -> tuple[nn.Linear | None, bool]:
    """The layer of --model, if it has one that fits, and whether it was trained before this run."""
    model = Path(str(settings.model))
    if settings.fresh_head:
        return None, False
    if (head := saved_head(str(model), SpanHead)) is not None:
        continues_itself = settings.continues and model.resolve().is_relative_to(Path(str(settings.output)).resolve())
        return head.qa_outputs, head.is_pretrained or not continues_itself
    config = upstream.transformer.config
    if module_folders(model) or not any("ForQuestionAnswering" in name for name in config.architectures or ()):
        return None, False
    location = pretrained_location(str(settings.model), verify=False)
    with quiet_transformers():
        stock, report = transformers.AutoModelForQuestionAnswering.from_pretrained(location, output_loading_info=True)
    layer = getattr(stock, "qa_outputs", None)
    is_alike = isinstance(layer, nn.Linear) and tuple(layer.weight.shape) == (2, upstream.hidden_size)
    if not is_alike or report["missing_keys"] or hasattr(stock, "decoder") or stock.config.is_encoder_decoder:
        logger.warning("The answer head of %s is not one layer on its encoder, so a fresh one is trained.", model)
        return None, False
    return layer, True
