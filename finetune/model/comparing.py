"""Whether two models, or one at two moments, are the same: by their weights, and by what they compute."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from finetune.model.collation import map_tensors
from finetune.model.upstream import adapters_of
from finetune.runtime import shards

Fingerprints = dict[str, int]


def saved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """All but those that an adapter takes from its base model, which have checksums of their own."""
    of_bases = {weight for adapter in adapters_of(model) for weight in adapter.base_weights()}
    named = model.state_dict(keep_vars=True).items()
    return {name: each for name, each in named if isinstance(each, Tensor) and each not in of_bases}


def fingerprints(model: nn.Module) -> Fingerprints:
    return {name: _fingerprint(tensor) for name, tensor in saved_tensors(model).items()}


def differing(expected: Mapping[str, int], found: Mapping[str, int]) -> list[str]:
    return [name for name in expected if found.get(name) != expected[name]]


def distance(expected: object, found: object) -> float:
    """The largest difference between the tensors in two outputs, as a share of the tensor's largest number."""
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    map_tensors(expected, ours.append)
    map_tensors(found, theirs.append)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return float("inf")
    largest = 0.0
    for pair in zip(ours, theirs, strict=True):
        first, second = (each.cpu().float().nan_to_num(0, 0, 0) for each in pair)
        if first.numel():
            largest = max(largest, float((first - second).abs_().max() / first.abs().max().clamp(min=0.1)))
    return largest


def _fingerprint(tensor: Tensor) -> int:
    """The wrapping sums of its rows' and columns' bits: exact on any device, and far quicker than a checksum."""
    values = shards.whole(tensor).detach().to_dense()
    values = torch.view_as_real(values) if values.is_complex() else values
    bits = torch.atleast_2d(values.float()).flatten(1).contiguous().view(torch.int32)
    sums = torch.cat([bits.sum(0, dtype=torch.int32), bits.sum(1, dtype=torch.int32)])
    return zlib.crc32(sums.cpu().numpy().tobytes())
