"""A GPU's two special abilities on a CPU, so that all the logic around them can be tested without one."""

import itertools
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def flash(query, key, value, boundaries, longest, causal, scale=None, window_size_left=None, window_size_right=None):
    """As the kernel does, this leaves garbage where no sequence is, or where one is longer than `longest`."""
    assert query.dtype in (torch.bfloat16, torch.float16) and boundaries.dtype == torch.int32
    output, repeats = torch.full(query.shape, torch.nan), query.shape[1] // key.shape[1]
    key, value = (states.repeat_interleave(repeats, 1) for states in (key, value))
    for start, end in itertools.pairwise(boundaries.tolist()):
        if 0 < end - start <= longest:
            q, k, v = (states[start:end].float().transpose(0, 1) for states in (query, key, value))
            back = torch.arange(end - start)[:, None] - torch.arange(end - start)
            allowed = back >= 0 if causal else back == back
            if window_size_left is not None:
                allowed &= (back <= window_size_left) & (-back <= window_size_right)
            scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
            output[start:end] = (scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return output


def _forward(query, key, value, starts, _, longest, __, rate, causal, debug, **options):
    with torch.autocast("cpu", enabled=False):
        output = flash(query, key, value, starts, longest, causal, **options).to(query.dtype)
    return output, *(torch.zeros(0) for _ in range(4))


def _backward(gradient, query, key, value, _, __, starts, ___, longest, ____, rate, causal, *state, **options):
    def attend(*inputs):
        return flash(*inputs, starts, longest, causal, **options)

    excluded = torch._C._dispatch_tls_local_exclude_set() & torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in (query, key, value)]
        return torch.autograd.grad(attend(*inputs), inputs, gradient.float())


@contextmanager
def flash_kernel(forward):
    """Registered under torch's own operator, so that its real signature and derivative are the ones in use."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield


class Recorder:
    """Like a CUDA graph, a replay runs no Python: it repeats the operators on the same memory with the same numbers."""

    def __init__(self):
        self.recorded = self.replayed = 0

    def record(self, work):
        tape, generator = _Tape(), torch.get_rng_state()
        try:
            with tape:
                results = work()
        finally:  # a capture computes nothing
            for tensor, values in reversed(tape.overwritten):
                tensor.data.copy_(values)
            torch.set_rng_state(generator)
        self.recorded += 1

        def replay():
            self.replayed += 1
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                for operator, args, kwargs, outputs in tape.calls:
                    for place, values in zip(outputs, _tensors(operator(*args, **kwargs)), strict=True):
                        if place.is_sparse:
                            place.copy_(values)
                        elif place.data_ptr() != values.data_ptr():
                            place.data.copy_(values)

        return replay, results


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_masked = operator is torch.ops.aten.index.Tensor and any(i.dtype == torch.bool for i in _tensors(args[1]))
        if is_masked or operator.name() in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal"):
            raise RuntimeError("called a synchronizing CUDA operation")
        for place, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                written = args[place] if place < len(args) else kwargs.get(argument.name)
                self.overwritten += [(tensor, tensor.clone()) for tensor in _tensors(written)]
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, _tensors(result)))
        return result


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@contextmanager
def installed(monkeypatch, forward=_forward):
    recorder = Recorder()
    monkeypatch.setattr("finetune.training.fast.acceleration.recorder_for", lambda device: recorder)
    # A GPU takes torch's own dropout, whose generator a graph follows.
    for module in ("cheap_layers", "grouped_attention"):
        monkeypatch.setattr(f"finetune.model.fast.{module}.kept_mask", lambda shape, rate: None)
    # transformers skips its reads of a mask's values during a capture.
    monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    with flash_kernel(forward):
        yield recorder
