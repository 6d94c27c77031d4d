"""Changes to a user's model that last only while we run it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, autograd, nn

Swap = tuple[object, str, object]
"""An object, one of its attributes, and our value for it."""

_OF_ITS_CLASS = object()
_lock = threading.RLock()
# Several upstreams may share a transformer, in several threads. Whichever ends last takes the bottom of each stack.
_earlier: dict[tuple[int, str], list[object]] = {}


class Swaps:
    def __init__(self, swaps: Iterable[Swap] = ()) -> None:
        self._swaps, self._users = list(swaps), 0

    @contextmanager
    def applied(self) -> Iterator[bool]:
        """Gives whether this is the outermost use. One inside another only counts."""
        with _lock:
            is_outermost = not self._users
            self._users += 1
            for owner, name, value in self._swaps if is_outermost else ():
                _earlier.setdefault((id(owner), name), []).append(_own_value(owner, name))
                setattr(owner, name, value)
        try:
            yield is_outermost
        finally:
            with _lock:
                self._users -= 1
                for owner, name, _ in () if self._users else self._swaps:
                    if (value := _earlier[id(owner), name].pop()) is _OF_ITS_CLASS:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, value)
                    if not _earlier[id(owner), name]:
                        del _earlier[id(owner), name]

    def apply_in_backward(self, output: Tensor) -> None:
        """For a script's own loop, where gradient checkpointing runs the layers again after our forward has ended."""

        def apply(_: object) -> None:
            (stack := ExitStack()).enter_context(self.applied())
            # torch has no public hook for the end of a pass. After an error it drops the callback, which closes too.
            autograd.Variable._execution_engine.queue_callback(stack.close)

        if output.grad_fn is not None:
            output.grad_fn.register_prehook(apply)


def _own_value(owner: object, name: str) -> object:
    return vars(owner).get(name, _OF_ITS_CLASS) if name == "forward" else getattr(owner, name)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
