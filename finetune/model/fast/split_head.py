"""A stock transformers model, run as two parts: its body without padding, and its own head on the body's states."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from finetune.errors import brief
from finetune.model import global_attention, own_head
from finetune.model.collation import collate_padded, to_device
from finetune.model.fast import execution
from finetune.model.fast.chunked_loss import capped, chunked_cross_entropy
from finetune.model.fast.swaps import has_hooks
from finetune.model.fast.token_scores import TOKEN_SCORES, token_scores
from heads.labels import IGNORED_LABEL
from heads.layout import Features, Layout, find_labels, padded_view

RunBody = Callable[[Mapping[str, Tensor], Layout], Tensor]

_TOKEN_KEYS = ("input_ids", "token_type_ids")


class SplitHead:
    """`prepare` turns a padded batch into what `run` takes. A language model is split only for its loss."""

    def __init__(self, model: PreTrainedModel, run_body: RunBody, pad_id: int) -> None:
        self._model, self._run_body, self._pad_id = model, run_body, pad_id
        self._task = own_head.language_task(model)
        self._other_inputs = own_head.input_names(model) - {*_TOKEN_KEYS, "attention_mask", "labels"}
        self.logit_cap: float | None = getattr(model.config.get_text_config(), "final_logit_softcapping", None) or None
        """For `capped`. What `_states_of_targets` gives leaves it out."""
        self._uncapped_config = copy.deepcopy(model.config) if self.logit_cap else None
        if self._uncapped_config is not None:
            self._uncapped_config.get_text_config().final_logit_softcapping = None

    def prepare(self, features: object, group_cost: int, loss_only: bool) -> Features | None:
        """On the host. None leaves the batch to the model's plain forward."""
        if has_hooks(self._model) or not isinstance(features, Mapping):
            return None
        ids, labels = features.get("input_ids"), find_labels(features)
        if not (isinstance(ids, Tensor) and ids.dim() == 2 and ids.is_cpu and isinstance(labels, Tensor | None)):
            return None
        if self._task is not None and (labels is None or not loss_only):
            return None
        if self._task == "seq2seq" and labels is not None:
            return self._with_decoder_inputs(features, labels)
        mask = features.get("attention_mask", torch.ones_like(ids)).bool()
        # Under left padding the plain forward numbers positions otherwise.
        if self._other_inputs & features.keys() or mask.shape != ids.shape or not _is_padded_on_the_right(mask):
            return None
        is_per_token = labels is not None and labels.shape == ids.shape and not labels.is_floating_point()
        if labels is not None and is_per_token and (_real(labels, ~mask) != IGNORED_LABEL).any():
            return None
        keys = [key for key in _TOKEN_KEYS if key in features]
        prepared = {key: _real(features[key], mask) for key in keys} | {
            "layout": Layout.of(mask.sum(1).tolist(), group_cost, 0 if self._task else ids.shape[1]),
            "packed_keys": {key: self._pad_id if key == "input_ids" else 0 for key in keys},
            "split_head": True,
        }
        if self._task is None:
            return prepared if labels is None else prepared | {"labels": labels}
        if labels is None or not is_per_token:
            return None
        if self._task == "causal-lm":
            labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
        return prepared | _targets(_real(labels, mask))

    def run(self, features: Features) -> Features:
        model = self._model
        if self._task is not None:
            if TOKEN_SCORES in features:
                scores = token_scores(*self._states_of_targets(features), features["target_ids"], self.logit_cap)
                return {"loss": None, "logits": scores}
            return {"loss": self._loss(features, with_router=model.training), "logits": None}
        states = features["layout"].pad(self._body_states(features))
        pooler = getattr(model.base_model, "pooler", None)
        head = _with(model, {model.base_model: _Given(states, None if pooler is None else pooler(states))})
        return own_head.run(head, padded_view(features), {"input_ids", "attention_mask", "labels"})

    def check(self, sequences: list[Tensor]) -> str | None:
        """Why the parts cannot stand for the model, or None if they equal its plain forward on a probe."""
        model = self._model
        if has_hooks(model):
            return "its hooks expect its usual inputs"
        if self._task is None and global_attention.MASK in self._other_inputs:  # a short probe need not show it
            return "its head chooses the tokens with global attention"
        if self._task is not None:
            projection = model.get_output_embeddings()
            if type(projection) is not nn.Linear or has_hooks(projection):
                return "its output layer is not a plain linear one"
            if self.logit_cap and self._task != "causal-lm":
                return "it caps its logits"
        rows = [{"input_ids": ids} | ({"labels": ids.flip(0)} if self._task else {}) for ids in sequences]
        padded = collate_padded(rows, self._pad_id)
        try:
            with execution.probing(model):
                prepared = to_device(self.prepare(padded, 64, loss_only=True), model.device)
                padded = to_device(padded, model.device)
                plain, ours = own_head.run(model, padded, own_head.input_names(model)), self.run(prepared)
                found, expected = ours["logits"], plain["logits"]
                if self._task is not None:
                    found = capped(nn.functional.linear(*self._states_of_targets(prepared)), self.logit_cap)
                    counted = padded["labels"] != IGNORED_LABEL
                    expected = expected[:, :-1][counted[:, 1:]] if self._task == "causal-lm" else expected[counted]
                elif expected.dim() == 3:
                    found, expected = (logits[padded["attention_mask"].bool()] for logits in (found, expected))
                pairs = [(found, expected), *([(ours["loss"], plain["loss"])] if self._task else [])]
                pairs += self._pairs_of_cap() if self._task and self.logit_cap else []
                pairs += self._pairs_of_router(prepared, padded) if own_head.has_router_loss(model) else []
                error = max(float((ours - plain).norm() / plain.norm().clamp(min=1e-6)) for ours, plain in pairs)
        except Exception as failure:  # any model may be given, and each fails in its own way
            return f"its head fails apart from its body ({brief(failure)})"
        return None if error <= execution.tolerance(model) else f"apart from its body, its head differs by {error:.1e}"

    def _pairs_of_cap(self) -> list[tuple[Tensor, Tensor]]:
        """The cap is too slight to show on every probe, so this one has far larger states."""
        model, projection = self._model, self._model.get_output_embeddings()
        states = torch.linspace(-1e3, 1e3, projection.in_features, device=model.device)[None]
        expected = _with(model, {model.base_model: _Given(states[None])})(input_ids=_no_ids(states)).logits[0]
        return [(capped(projection(self._before_output_layer(states)), self.logit_cap), expected)]

    def _pairs_of_router(self, prepared: Features, padded: Features) -> list[tuple[Tensor, Tensor]]:
        plain = self._model(**{key: padded[key] for key in ("input_ids", "attention_mask", "labels")}, use_cache=False)
        return [(self._loss(prepared, with_router=True), plain.loss)]

    def _loss(self, features: Features, with_router: bool) -> Tensor:
        model, calls = self._model, list[Any]()
        with ExitStack() as stack:
            if with_router and own_head.has_router_loss(model):
                stack.enter_context(model.base_model.register_forward_hook(lambda *call: calls.append(call[-1])))
            states, projection, bias = self._states_of_targets(features)
        loss = chunked_cross_entropy(states, projection, bias, features["target_ids"], self.logit_cap)
        return loss + self._router_loss(calls, features["layout"]) if calls else loss

    def _router_loss(self, outputs: list[Any], layout: Layout) -> Tensor | float:
        """As the model's own head takes it, with the filler as padding."""
        model, states = self._model, outputs[0].last_hidden_state
        if len(outputs) > 1 or len(states) > 1:
            raise NotImplementedError("its router's loss would count the padding")
        is_real = layout.sequence_ids < layout.sequences
        body = _Given(states[:, :1], router_logits=tuple(each[: len(is_real)] for each in outputs[0].router_logits))
        head = _with(model, {model.base_model: body, model.get_output_embeddings(): nn.Identity()})
        imbalance = head(input_ids=_no_ids(states), attention_mask=is_real[None].long()).get("aux_loss")
        return 0.0 if imbalance is None else model.router_aux_loss_coef * imbalance

    def _before_output_layer(self, states: Tensor) -> Tensor:
        model = self._model
        head = _with(model, {model.base_model: _Given(states[None]), model.get_output_embeddings(): nn.Identity()})
        head.config = self._uncapped_config or model.config
        return head(input_ids=_no_ids(states)).logits.squeeze(0)

    def _body_states(self, features: Features) -> Tensor:
        return self._run_body({key: features[key][0] for key in features["packed_keys"]}, features["layout"])

    def _states_of_targets(self, features: Features) -> tuple[Tensor, Tensor, Tensor | None]:
        """What the output layer would get at each position with a target, and that layer's weight and bias."""
        model, (rows, columns) = self._model, features["target_places"].unbind(1)
        projection = model.get_output_embeddings()
        if self._task != "seq2seq":
            states = self._before_output_layer(self._body_states(features).index_select(0, columns))
            return states, projection.weight, projection.bias
        stacks, bias = _with(model, {projection: nn.Identity()}), projection.bias
        if "final_logits_bias" in model._buffers:  # BART's family adds it after the output layer
            bias = model.final_logits_bias[0]
            stacks._buffers = {**model._buffers, "final_logits_bias": bias.new_zeros(())}
        inputs = {key: features[key] for key in ("input_ids", "attention_mask", "decoder_input_ids")}
        states = stacks(**inputs, use_cache=False).logits
        return states.flatten(0, 1).index_select(0, rows * states.shape[1] + columns), projection.weight, bias

    def _with_decoder_inputs(self, features: Mapping[str, Tensor], labels: Tensor) -> Features | None:
        if (self._other_inputs - {"decoder_input_ids"}) & features.keys() or "attention_mask" not in features:
            return None
        ids = features.get("decoder_input_ids")
        return _targets(labels) | {
            "input_ids": features["input_ids"],
            "attention_mask": features["attention_mask"],
            "decoder_input_ids": self._model.prepare_decoder_input_ids_from_labels(labels) if ids is None else ids,
            "split_head": True,
        }


@dataclass
class _Output(BaseModelOutputWithPoolingAndCrossAttentions):
    """With what some heads pass on from their bodies."""

    router_logits: tuple[Tensor, ...] | None = None
    shared_kv_states: None = None


class _Given(nn.Module):
    """Stands in for a body that has been run."""

    def __init__(
        self, states: Tensor, pooled: Tensor | None = None, router_logits: tuple[Tensor, ...] | None = None
    ) -> None:
        super().__init__()
        self._output = _Output(last_hidden_state=states, pooler_output=pooled, router_logits=router_logits)

    def forward(self, *args: object, **kwargs: object) -> _Output:
        return self._output

    decoder = forward  # which OPT's head calls in the body's place


def _with(module: PreTrainedModel, stand_ins: Mapping[nn.Module, nn.Module]) -> PreTrainedModel:
    """`module` with other submodules and the same weights. It is itself left alone, since threads may share it."""
    if module is None or module in stand_ins:
        return stand_ins.get(module)
    children = {name: _with(child, stand_ins) for name, child in module._modules.items()}
    if children == module._modules:
        return module
    changed = copy.copy(module)
    changed._modules = children
    return changed


def _no_ids(states: Tensor) -> Tensor:
    """Gemma 4's head reads their number."""
    return states.new_zeros(1, len(states), dtype=torch.long)


def _targets(labels: Tensor) -> Features:
    counted = labels != IGNORED_LABEL
    return {"target_places": torch.from_numpy(np.argwhere(counted.numpy())), "target_ids": _real(labels, counted)[0]}


def _real(values: Tensor, mask: Tensor) -> Tensor:
    """`values[mask]` as one row. torch would wake all its threads for so little."""
    return torch.from_numpy(values.numpy()[mask.numpy()][None])


def _is_padded_on_the_right(mask: Tensor) -> bool:
    return bool(mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all())
