"""Running a transformers model that brings its own head and loss."""

import inspect
from collections.abc import Collection, Mapping

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from finetune.errors import FinetuneError
from heads.labels import IGNORED_LABEL
from heads.layout import Features, find_labels

_NOT_LOGITS = ("loss", "past_key_values", "cache", "hidden_states", "attentions")
# A multimodal model that writes text is a causal language model when it is given text alone.
_CAUSAL_LMS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


def is_present(model: PreTrainedModel) -> bool:
    bodies = modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES, modeling_auto.MODEL_MAPPING_NAMES
    if any(_is_kind(model, names, exactly=True) for names in bodies):  # Gemma 3's takes labels, but has no loss
        return False
    return model.base_model is not model or "labels" in inspect.signature(model.forward).parameters


def language_task(model: PreTrainedModel) -> str | None:
    """The task that the model's head is for, if it predicts tokens."""
    if model.config.is_encoder_decoder:
        return "seq2seq" if _is_kind(model, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES) else None
    if _is_kind(model, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES) and not getattr(model.config, "causal", False):
        return "masked-lm"
    return "causal-lm" if _is_causal_lm(model) else None


def input_names(model: object) -> set[str]:
    """The arguments that the model's forward names; through `**kwargs`, those of the class it extends too."""
    names: set[str] = set()
    for cls in type(model).__mro__:
        if "forward" in vars(cls):
            parameters = inspect.signature(vars(cls)["forward"]).parameters.values()
            names |= {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
            if all(each.kind != each.VAR_KEYWORD for each in parameters):
                break
    return names - {"self"}


def has_separable_loss(model: PreTrainedModel) -> bool:
    """Whether the loss is known to be a plain mean over targets, so that a batch may be cut by length.

    A causal language model's router loss is taken apart from that.
    """
    kinds = (
        modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        *_CAUSAL_LMS,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    return any(_is_kind(model, names, exactly=True) for names in (_CAUSAL_LMS if has_router_loss(model) else kinds))


def has_router_loss(model: PreTrainedModel) -> bool:
    """Whether a mixture of experts adds a loss that balances them."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def set_router_loss(model: PreTrainedModel, weight: float) -> None:
    """In the config too, so that it is saved, and compared when the run resumes."""
    config = model.config.get_text_config()
    if not hasattr(model, "router_aux_loss_coef"):
        raise FinetuneError(
            f"--router-loss is for a mixture of experts that has a balancing loss in transformers, such as Mixtral or "
            f"Qwen3-MoE, and {config.model_type} has none. Leave it out."
        )
    model.router_aux_loss_coef = config.router_aux_loss_coef = weight
    config.output_router_logits = weight > 0


def run(model: PreTrainedModel, features: Features, accepted: Collection[str]) -> Features:
    """Call the model with the features that it names, as `transformers.Trainer` does."""
    inputs = {name: value for name, value in features.items() if name in accepted}
    labels = find_labels(features)
    if labels is not None and "labels" in accepted:
        if isinstance(labels, list) and isinstance(labels[0], str):
            raise FinetuneError(
                f"A {type(model).__name__} takes label ids, not names such as {labels[0]!r}. Number the labels."
            )
        inputs["labels"] = labels
    if "use_cache" in accepted:
        inputs["use_cache"] = False
    outputs = model(**inputs)
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
        logits = [value for name, value in outputs.items() if isinstance(value, Tensor) and _is_logits(name, outputs)]
    else:
        values = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        loss = values.pop(0) if values[0].dim() == 0 else None
        logits = [value for value in values if isinstance(value, Tensor)]
    if loss is not None and not model.training and _adds_a_penalty(model):
        loss = _loss_of_tokens(model, logits[0], labels)
    return {**features, "loss": loss, "logits": logits[0] if len(logits) == 1 else tuple(logits) or None}


def count_targets(model: PreTrainedModel, features: object) -> float | None:
    labels = find_labels(features) if isinstance(features, Mapping) else None
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    if labels.dim() == 2 and _is_causal_lm(model):
        labels = labels[:, 1:]  # nothing predicts the first token
    return int((labels != IGNORED_LABEL).sum())


def _adds_a_penalty(model: PreTrainedModel) -> bool:
    """Whether a stock language model's loss holds more than that of its tokens, which alone gives a perplexity."""
    has_penalty = has_router_loss(model) or getattr(model.config, "z_loss_coefficient", None)
    return bool(has_penalty and language_task(model) and type(model).forward.__module__.startswith("transformers."))


def _loss_of_tokens(model: PreTrainedModel, logits: Tensor, labels: Tensor) -> Tensor:
    if _is_causal_lm(model):
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _is_causal_lm(model: PreTrainedModel) -> bool:
    return not model.config.is_encoder_decoder and any(_is_kind(model, names) for names in _CAUSAL_LMS)


def _is_logits(name: str, outputs: Collection[str]) -> bool:
    return name == "logits" if "logits" in outputs else name not in _NOT_LOGITS


def _is_kind(model: PreTrainedModel, names: Mapping[str, str | tuple[str, ...]], exactly: bool = False) -> bool:
    """Whether `model` is the class that an Auto table lists for its architecture, or a subclass of it."""
    listed = names.get(model.config.model_type, ())
    listed = (listed,) if isinstance(listed, str) else listed
    classes = type(model).__mro__[:1] if exactly else type(model).__mro__
    return any(cls.__name__ in listed and cls.__module__.startswith("transformers.") for cls in classes)
