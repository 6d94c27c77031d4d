"""Which weights train at which rate and weight decay."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from finetune.errors import FinetuneError
from finetune.model.sequential import Model, heads_of
from finetune.model.upstream import Upstream
from finetune.runtime import shards
from finetune.settings.options import TrainingSettings, named_rates
from heads import Head

Rates = dict[Tensor, tuple[str, float | None]]  # a weight's group, and its peak rate


def parameter_groups(model: Model, settings: TrainingSettings, of_step: Iterable[Tensor] = ()) -> list[dict[str, Any]]:
    """Options that are None are left to the optimizer's own defaults."""
    body: nn.Module = model.upstream
    if isinstance(body, Upstream) and body.has_own_head:
        body = body.transformer.base_model
    pretrained = (head.pretrained_parameters() for head in heads_of(model) if _has_pretrained(head))
    in_body = {*body.parameters(), *(weight for weights in pretrained for weight in weights)}
    rates: Rates = {
        weight: ("upstream", settings.lr) if weight in in_body else ("head", settings.head_lr)
        for weight in model.parameters()
    }
    rates |= dict.fromkeys(of_step, ("step", settings.head_lr))
    if settings.layer_decay is not None:
        rates |= _by_layer(body, settings.lr, settings.layer_decay)
    for name, given in named_rates(settings.module_lr).items():
        rates |= dict.fromkeys(_weights_under(model, name), (name, given))
    members = defaultdict(list)
    for weight, (name, rate) in rates.items():
        if weight.requires_grad:
            members[name, rate, weight.dim() > 1].append(shards.local(weight))
    groups = []
    # The upstream comes first, since the first group's rate is logged as `lr`.
    order = sorted(members, key=lambda key: (key[0] != "upstream", key[0] != "head", key[0], not key[2]))
    for name, rate, is_matrix in order:
        options = {"lr": rate, "weight_decay": settings.weight_decay if is_matrix else 0.0}
        group = {"params": members[name, rate, is_matrix], "name": name if is_matrix else f"{name}_no_decay"}
        groups.append(group | {option: value for option, value in options.items() if value is not None})
    return groups


def _has_pretrained(head: nn.Module) -> bool:
    return isinstance(head, Head) and hasattr(head, "pretrained_parameters")


def _by_layer(body: nn.Module, lr: float | None, decay: float) -> Rates:
    """The top layer keeps `lr`, and each below it has `decay` times the next one's. The embeddings come last."""
    stacks = [module for module in body.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    if not stacks or lr is None:
        raise FinetuneError("--layer-decay (layer_decay=) needs a model with a list of layers, and a value for lr.")
    layers = max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))
    depths = {weight: len(layers) - 1 - place for place, layer in enumerate(layers) for weight in layer.parameters()}
    for module in body.modules():
        is_embedding = isinstance(module, nn.Embedding) or type(module).__name__.endswith("Embeddings")
        depths |= {weight: len(layers) for weight in module.parameters() if is_embedding and weight not in depths}
    names = {depth: f"layer_{len(layers) - 1 - depth}" for depth in range(len(layers))} | {len(layers): "embeddings"}
    return {weight: (names[depth], lr * decay**depth) for weight, depth in depths.items() if depth}


def named_weights(model: Model) -> dict[str, Tensor]:
    """With `upstream` and `head` in place of the first and last modules' numbers."""
    starts = {"0": "upstream", str(len(model) - 1): "head"}
    parts = ((name.partition("."), weight) for name, weight in model.named_parameters())
    return {f"{starts.get(first, first)}.{rest}": weight for (first, _, rest), weight in parts}


def _weights_under(model: Model, name: str) -> list[Tensor]:
    """`name` is any run of whole parts of a weight's name."""
    named = named_weights(model)
    if found := [weight for full, weight in named.items() if f".{name}." in f".{full}."]:
        return found
    examples = ", ".join(list(named)[:: max(len(named) // 3, 1)])
    raise FinetuneError(
        f"--module-lr (module_lr=): no weight has {name!r} in its name. They are named like {examples}."
    )
