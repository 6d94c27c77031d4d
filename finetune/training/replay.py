"""Recording a function's device work once for each shape of its inputs, and replaying that."""

from __future__ import annotations

import logging
import random
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune.model.collation import map_tensors, pinned, to_device

logger = logging.getLogger("finetune")

_MOST_GRAPHS = 96


class CudaRecorder:
    """The graphs share their memory, so each result must be copied before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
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


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Callable[[], None]
    results: Any


class Replays:
    """The first call with a shape runs as it is, which also warms its kernels up. The second is recorded."""

    def __init__(self, recorder: Any, device: torch.device) -> None:
        self._recorder, self._device = recorder, device
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._has_warned = False

    def call(self, function: Callable[[Any], Any], inputs: Any, key: Hashable) -> Any:
        """`function(inputs on the device)`. `key` holds all else on the host that its work depends on."""
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> Any:
            tensors.append(tensor)
            return tuple(tensor.shape), tensor.dtype

        signature = key, repr(map_tensors(inputs, describe))
        if signature not in self._graphs:
            if signature not in self._seen or len(self._graphs) >= _MOST_GRAPHS:
                self._note(signature)
                return function(to_device(inputs, self._device))
            self._graphs[signature] = self._record(function, inputs)
        graph = self._graphs[signature]
        for place, tensor in zip(graph.inputs, tensors, strict=True):
            place.copy_(pinned(tensor) if place.is_cuda else tensor, non_blocking=True)
        graph.replay()
        return map_tensors(graph.results, torch.clone)

    def _note(self, signature: Hashable) -> None:
        if len(self._graphs) < _MOST_GRAPHS and len(self._seen) < 10 * _MOST_GRAPHS:
            self._seen.add(signature)
        elif not self._has_warned:
            self._has_warned = True
            logger.info("Steps take too many different forms, so new ones run without CUDA graphs.")

    def _record(self, function: Callable[[Any], Any], inputs: Any) -> _Graph:
        places: list[Tensor] = []

        def place(tensor: Tensor) -> Tensor:
            places.append(tensor.to(self._device, copy=True))
            return places[-1]

        fixed, before = map_tensors(inputs, place), _host_random_state()
        graph = _Graph(places, *self._recorder.record(lambda: function(fixed)))
        if _host_random_state() != before:
            raise RuntimeError("the model draws random numbers on the host")
        return graph


def _host_random_state() -> tuple[Any, ...]:
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), rest, torch.get_rng_state().tolist()
