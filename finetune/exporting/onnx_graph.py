"""Traces a model into an ONNX file."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from finetune.model.stock.networks import Coded
from finetune.model.upstream import paths_of
from finetune.tasks.export import Export

_OPSET = 17
_AXES = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("batch", "length")),
    "example_ids": ("batch",),
    "prompt_length": ("batch",),
    "word_positions": ("batch", "words"),
    "word_count": ("batch",),
}


class _Graph(nn.Module):
    def __init__(self, kind: Export, names: list[str]) -> None:
        super().__init__()
        assert isinstance(kind.network, Coded)
        self.network, self.head, self._kind, self._names = kind.network.whole(), kind.head, kind, names

    def outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        return self._kind.traced(self.network, dict(zip(self._names, inputs, strict=True)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.outputs(*inputs).values())


def write_graph(kind: Export, path: Path) -> None:
    inputs = _sample_inputs(kind)
    graph = _Graph(kind, list(inputs)).eval()
    outputs = graph.outputs(*inputs.values())
    axes = _AXES | {
        name: kind.output_axes()[: each.dim() - 1] or kind.output_axes()[:1] for name, each in outputs.items()
    }
    with warnings.catch_warnings(action="ignore"):  # of what tracing fixes; the comparison shows if that matters
        torch.onnx.export(
            graph,
            tuple(inputs.values()),
            str(path),
            dynamo=False,  # ten times as fast, and it takes recurrent layers
            opset_version=_OPSET,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: dict(enumerate(axes[name])) for name in (*inputs, *outputs)},
        )


def _sample_inputs(kind: Export) -> dict[str, Tensor]:
    """With padding, since transformers skips a mask that has none."""
    length, count = min(7, kind.upstream.max_length), 2 * kind.sequences_in_an_example()
    mask = (torch.arange(length) < (length - torch.arange(count) % 2 * 2)[:, None]).long()
    ids = torch.full_like(mask, kind.upstream.tokenizer("a")["input_ids"][0]).where(
        mask > 0, paths_of(kind.upstream).pad_id
    )
    every = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": torch.zeros_like(ids),
        "example_ids": torch.arange(count) // kind.sequences_in_an_example(),
        "prompt_length": torch.arange(count) % 2 + 1,
        "word_positions": torch.arange(3).repeat(count, 1),
        "word_count": 3 - torch.arange(count) % 2,
    }
    return {name: every[name] for name in kind.graph_inputs()}
