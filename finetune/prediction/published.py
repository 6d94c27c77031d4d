"""A transformers model with a trained head, or a sentence-transformers model, as one of our models."""

import re
from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig

from finetune.errors import FinetuneError
from finetune.model.loading import load_language_model
from finetune.model.pretrained import architecture_of, read_config
from finetune.model.sequential import Model
from finetune.model.stock.embedders import is_embedder, published_embedder
from finetune.model.stock.published_heads import NotKept
from finetune.model.stock.trained_heads import published_class, trained_head
from finetune.model.upstream import Upstream
from finetune.notices import logger, recording
from finetune.schema import Json
from finetune.settings.options import ReadingSettings
from finetune.tasks.shared.label_names import are_nameless, label_names
from finetune.tasks.spec import BUILT_IN
from finetune.tasks.tagging.spellings import respellings
from heads.base import FOR_ANSWERS, FOR_CHOICES, FOR_TOKENS

_TASKS = {FOR_TOKENS: "tagging", FOR_ANSWERS: "qa", FOR_CHOICES: "multiple-choice"}
_LANGUAGE_TASKS = {"decoder": "causal-lm", "encoder": "masked-lm", "encoder-decoder": "seq2seq"}
_PREDICTS_TOKENS = re.compile("CausalLM|MaskedLM|LMHead|ConditionalGeneration|MTModel|PreTraining")
_LONGEST = 1024  # as in training: a language model's own limit may need more memory than there is


def published_model(name: str) -> Model:
    config, found = read_config(name), published_class(name)
    if found is None and is_embedder(name) and (embedder := published_embedder(name)):
        model = Model(*embedder.model_parts(name, None, loss="contrastive"))
        model.metadata |= {"task": "similarity", "is_published": True}
        logger.info("%s is a sentence-transformers model, for the task similarity.", name)
        return model.eval()
    try:
        model = _language_model(name, config) if found is None else _converted(name, _task_of(config, found[1]))
    except (NotKept, ValueError) as reason:
        raise FinetuneError(
            f"The trained head of {name} cannot be used here ({reason}). "
            f"Run it with transformers, or train a head on it: finetune train --model {name} --fresh-head"
        ) from None
    logger.info("%s is a transformers model for the task %s.", name, model.metadata["task"])
    if are_nameless(model.metadata.get("columns", {}).get("published_labels", ())):
        logger.info("Its labels are LABEL_0 and so on. --label-names gives them names, in that order.")
    return model.eval()


def with_label_names(model: Model, options: Mapping[str, object]) -> Model:
    """One with the same weights and the labels of `--label-names`, if the model was published without names."""
    labels = model.metadata.get("columns", {}).get("published_labels", ())
    if options.get("label_names") is None or not are_nameless(labels):
        return model
    names = label_names(ReadingSettings.of({key: options.get(key) for key in ("label_names", "encoding")}), {}) or []
    if len(names) != len(labels):
        raise FinetuneError(f"--label-names has {len(names)} lines for the model's {len(labels)} labels. Correct it.")
    config = model.head.get_config() | {model.head.counterpart.labels: names}
    named = _assembled(model.upstream, model.metadata["task"], config, model.head.state_dict())
    return named.to(model.upstream.transformer.device).eval()


def _task_of(config: PreTrainedConfig, auto_class: str) -> str:
    if auto_class in _TASKS:
        return _TASKS[auto_class]
    if config.num_labels == 1 or config.problem_type == "regression":
        return "regression"
    return "multilabel" if config.problem_type == "multi_label_classification" else "classification"


def _converted(name: str, task: str) -> Model:
    upstream = Upstream(name)
    trained = trained_head(name, BUILT_IN[task].task.head_class, upstream)
    assert trained is not None
    return _assembled(upstream, task, trained.config | {"hidden_size": upstream.hidden_size}, trained.weights)


def _assembled(upstream: Upstream, task: str, config: Json, weights: Mapping[str, torch.Tensor]) -> Model:
    if tags := config.get("tags"):
        # Its tags do not tell its scheme: many a model has B- tags, and starts its entities with I-.
        changes = respellings(tags)
        config = config | {"tags": [changes.get(tag, tag) for tag in tags], "scheme": None, "constrained": False}
    head = BUILT_IN[task].task.head_class(**config)
    head.load_state_dict({name: weights[name] for name, _ in head.named_parameters()}, strict=False)
    model = Model(upstream, head)
    model.metadata["task"] = task
    if labels := config.get("labels", config.get("tags")):
        model.metadata["columns"] = {"labels": labels, "published_labels": labels}
    return model


def _language_model(name: str, config: PreTrainedConfig) -> Model:
    headless = FinetuneError(
        f"{name} has no trained head, so it cannot predict. Train one: finetune train --model {name}"
    )
    if not any(map(_PREDICTS_TOKENS.search, config.architectures or ())):
        raise headless
    task = _LANGUAGE_TASKS[architecture_of(name)]
    with recording() as of_a_fresh_head:
        transformer = load_language_model(name, task)
    if of_a_fresh_head:
        raise headless
    model = Model(upstream := Upstream(transformer, name))
    upstream.max_length = min(upstream.max_length, _LONGEST)
    model.metadata["task"] = task
    if transformer.can_generate():
        own = transformer.generation_config
        model.metadata |= {"max_new_tokens": own.max_new_tokens, "beams": own.num_beams or 1}
    if task == "causal-lm" and upstream.tokenizer.chat_template:
        logger.warning("The chat template of %s is applied to rows of `messages` alone, not to plain prompts.", name)
    return model
