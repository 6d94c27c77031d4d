"""`finetune.load`. It imports torch only for a model that needs it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from finetune.errors import FinetuneError
from finetune.prediction.base import codec_of, note_origin
from finetune.run_files import ONNX_SETTINGS
from finetune.tasks.similarity.codec import SimilarityCodec

if TYPE_CHECKING:
    from finetune.prediction.predictor import Predictor


def load(
    folder: str | os.PathLike[str],
    *,
    parts: Iterable[object] = (),
    device: str | None = None,
    batch_size: int | None = None,
    precision: str = "fp32",
    head_name: str | None = None,
    query_prefix: str | None = None,
    document_prefix: str | None = None,
) -> Predictor:
    """Open a run's best model, a saved model, an export, a transformers model with a trained head, or an embedder.

    `parts` holds your own classes, as for `Model.load`. `head_name` chooses one of several heads.
    `query_prefix` and `document_prefix` replace the prompts of an embedding model.
    For an ONNX export the result has the methods of a `Predictor`, but no `model`.
    """
    if Path(folder).suffix == ".onnx" and Path(folder).is_file():
        raise FinetuneError(f"{folder} is one file of an ONNX export. Give its folder, {Path(folder).parent}.")
    if Path(folder, ONNX_SETTINGS).exists():
        from finetune.prediction.onnx_model import open_onnx

        predictor = cast("Predictor", open_onnx(Path(folder), device, batch_size, precision, head_name))
    else:
        from finetune.prediction.opening import open_model
        from finetune.prediction.predictor import Predictor
        from finetune.runtime.processes import choose_device

        chosen = choose_device(device)
        model = open_model(os.fspath(folder), parts).to(chosen)
        predictor = Predictor(model, batch_size=batch_size, precision=precision, head_name=head_name)
    note_origin(predictor, Path(folder))
    given = {"query": query_prefix, "document": document_prefix}
    if prefixes := {role: text for role, text in given.items() if text is not None}:
        if not isinstance(codec := codec_of(predictor), SimilarityCodec):
            raise FinetuneError(f"--{next(iter(prefixes))}-prefix is for an embedding model. Leave it out.")
        codec.prefixes = prefixes
    return predictor
