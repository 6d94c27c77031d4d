"""Recording a function's device work once for each shape of its inputs, and replaying that."""

import itertools
import random
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from finetune.model.collation import map_tensors, to_device
from finetune.notices import logger

Given = TypeVar("Given")
Made = TypeVar("Made")

_MOST_GRAPHS = 192  # a shape has one as a step's first micro-batch, and another as a later one
_ALIGNMENT = 256


class CudaRecorder:
    """The graphs share their memory, so each result must be copied before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Made]) -> tuple[Callable[[], None], Made]:
        """What replays `work`, and the tensors that each replay fills. Nothing is computed yet."""
        graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.current_stream(), torch.cuda.get_sync_debug_mode()
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode")
                # torch then refuses a read on the host before CUDA sees it, and so the capture ends in good order.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    results = work()
                finally:
                    torch.cuda.set_sync_debug_mode(mode)
        finally:
            torch.cuda.set_stream(stream)  # a capture that fails to end leaves its own
        return graph.replay, results


class _Inputs:
    """A graph's inputs lie in one block, so that a single copy from pinned memory brings all that the host has."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *self._starts, size = itertools.accumulate(sizes, initial=0)
        self._block = torch.zeros(size, dtype=torch.uint8, device=device)
        self.places = self._views(self._block, tensors)

    def fill(self, tensors: list[Tensor]) -> None:
        staged = torch.empty(len(self._block), dtype=torch.uint8, pin_memory=self._block.is_cuda)
        for view, tensor in zip(self._views(staged, tensors), tensors, strict=True):
            if tensor.is_cpu:
                view.copy_(tensor)
        self._block.copy_(staged, non_blocking=True)
        for place, tensor in zip(self.places, tensors, strict=True):
            if not tensor.is_cpu:
                place.copy_(tensor)

    def _views(self, block: Tensor, tensors: list[Tensor]) -> list[Tensor]:
        parts = zip(self._starts, tensors, strict=True)
        return [block[start : start + like.nbytes].view(like.dtype).view(like.shape) for start, like in parts]


class _Graph(NamedTuple):
    inputs: _Inputs
    replay: Callable[[], None]
    results: Any


class Replays:
    """The first call with a shape runs as it is, which also warms its kernels up. The second is recorded."""

    def __init__(self, recorder: CudaRecorder, device: torch.device) -> None:
        self._recorder, self._device = recorder, device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._has_warned = False

    def call(self, function: Callable[[Given], Made], inputs: Given, key: Hashable) -> Made:
        """`function(inputs on the device)`. `key` holds all else on the host that its work depends on."""
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> object:
            tensors.append(tensor)
            return tuple(tensor.shape), tensor.dtype

        signature = key, repr(map_tensors(inputs, describe))
        if signature not in self._graphs:
            if signature not in self._seen or len(self._graphs) >= _MOST_GRAPHS:
                self._note(signature)
                return function(to_device(inputs, self._device))
            self._graphs[signature] = self._record(function, inputs, tensors)
        graph = self._graphs[signature]
        graph.inputs.fill(tensors)
        graph.replay()
        return map_tensors(graph.results, torch.clone)

    def _note(self, signature: Hashable) -> None:
        if len(self._graphs) < _MOST_GRAPHS and len(self._seen) < 10 * _MOST_GRAPHS:
            self._seen.add(signature)
        elif not self._has_warned:
            self._has_warned = True
            logger.info("Steps take too many different forms, so new ones run without CUDA graphs.")

    def _record(self, function: Callable[[Given], object], inputs: Given, tensors: list[Tensor]) -> _Graph:
        block = _Inputs(tensors, self._device)
        block.fill(tensors)
        places = iter(block.places)
        fixed, before = map_tensors(inputs, lambda _: next(places)), _host_random_state()
        # Copies, since `torch.compile` would take views of one block for other inputs than the warm-up's.
        graph = _Graph(block, *self._recorder.record(lambda: function(map_tensors(fixed, torch.clone))))
        if _host_random_state() != before:
            raise RuntimeError("the model draws random numbers on the host")
        return graph


def _host_random_state() -> tuple[object, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest, torch.get_rng_state().tolist()
