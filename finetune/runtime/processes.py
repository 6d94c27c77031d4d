"""The device and the processes, set up by accelerate, and what they tell each other."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from finetune.errors import FinetuneError
from finetune.runtime import shards

Result = TypeVar("Result")

_LONGEST_WAIT = timedelta(hours=12)


def launched_processes() -> int:
    return dist.get_world_size() if _has_group() else int(os.environ.get("WORLD_SIZE", "1"))


def choose_device(name: str | None) -> torch.device:
    """The named device, or else an accelerator if there is one."""
    if name is None:
        wants_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
        found = None if wants_cpu else torch.accelerator.current_accelerator(check_available=True)
        return found or torch.device("cpu")
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise FinetuneError(f"--device (device=) must be cpu, cuda or cuda:N, not {name!r}.") from None
    if device.type != "cpu" and not (module.is_available() and (device.index or 0) < module.device_count()):
        raise FinetuneError(f"There is no device {name!r} here. Leave out --device (device=), or give cpu.")
    return device


class Runtime:
    """Holds no setting of a trainer's, since accelerate's state is shared by the whole process."""

    def __init__(self, device: str | None = None, alone: bool = False) -> None:
        self.device = choose_device(device)
        self.rank, self.processes = 0, 1
        self._host_group: dist.ProcessGroup | None = None
        if not alone and launched_processes() > 1:
            from accelerate import PartialState

            _prepare_group(self.device)
            state = PartialState(cpu=self.device.type == "cpu")
            if state.device.type != self.device.type:
                raise FinetuneError(
                    f"These processes were set up on {state.device.type}. Leave --device (device=) out."
                )
            self.rank, self.processes = dist.get_rank(), dist.get_world_size()
            self._host_group = _gloo_group(dist.group.WORLD)
            if self.device.type != "cpu":
                self.device = state.device
        elif self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Result) -> list[Result]:
        """Every process's value, on every process."""
        if self.processes == 1:
            return [value]
        values: list[Any] = [None] * self.processes
        shards.wait()
        dist.all_gather_object(values, value, group=self._host_group)
        return values

    def on_main(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the main process alone. Every process gets its result, or an error."""
        if self.processes == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            if self.is_main:
                outcome[0] = work()
        except Exception as error:
            outcome[1] = str(error) if isinstance(error, FinetuneError) else f"The main process failed: {error!r}"
            raise
        finally:
            shards.wait()
            dist.broadcast_object_list(outcome, group=self._host_group, group_src=0)
        if outcome[1] is not None:
            raise FinetuneError(outcome[1])
        return outcome[0]

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sums of host numbers over the processes. They travel apart from the device, which is never waited for."""
        if self.processes == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        shards.wait()
        dist.all_reduce(totals, group=self._host_group)
        return totals.tolist()

    def least(self, number: int) -> int:
        """Of every process's. It is how sharded layers are agreed on, and so does not wait for them."""
        numbers = torch.tensor([number])
        dist.all_reduce(numbers, dist.ReduceOp.MIN, group=self._host_group)
        return int(numbers)

    def share(self, tensors: Sequence[Tensor]) -> None:
        """Give every process the main one's values. Shards stay as they are."""
        if self.processes > 1 and (tensors := [each for each in tensors if not shards.is_sharded(each)]):
            shards.wait()
            for tensor in tensors:
                values = tensor.detach().contiguous()
                dist.broadcast(values, 0)
                tensor.detach().copy_(values)

    def share_model(self, model: nn.Module) -> None:
        self.share([*model.parameters(), *model.buffers()])

    def tensor_from_main(self, read: Callable[[], Tensor]) -> Tensor:
        """As `on_main`, for a large tensor on the host. Pickling it would take four times its memory."""
        if self.processes == 1:
            return read()
        held: list[Tensor] = []

        def describe() -> tuple[torch.Size, torch.dtype]:
            held.append(read())
            return held[0].shape, held[0].dtype

        shape, dtype = self.on_main(describe)
        tensor = held[0] if held else torch.empty(shape, dtype=dtype)
        dist.broadcast(tensor.view(-1).view(torch.uint8), group=self._host_group, group_src=0)
        return tensor


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _prepare_group(device: torch.device) -> None:
    """Refuse what accelerate would fail on with a traceback, and set what its own launcher sets."""
    if device.type == "cuda":
        from accelerate.utils import check_cuda_p2p_ib_support

        if (present := torch.cuda.device_count()) < (local := int(os.environ.get("LOCAL_WORLD_SIZE", "1"))):
            raise FinetuneError(f"{local} processes need a GPU each, but there are {present}. Start fewer.")
        if present == 1:  # as in a pod of Kubeflow, or a task of Slurm that is bound to its GPU
            os.environ.setdefault("LOCAL_RANK", "0")
        if not check_cuda_p2p_ib_support():  # RTX 40xx with an old driver
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if _has_group():
        return
    if device.type == "mps" or (device.type == "cuda" and not dist.is_nccl_available()):
        where = "Apple's GPU" if device.type == "mps" else "GPUs without NCCL, which torch lacks on Windows"
        raise FinetuneError(
            f"Several processes cannot train on {where}. Start one, without --processes (processes=), or add "
            "--device cpu."
        )
    needed = ["RANK", "MASTER_ADDR"] + ([] if device.type == "cpu" else ["MASTER_PORT", "LOCAL_RANK"])
    if missing := [name for name in needed if name not in os.environ]:
        hint = " LOCAL_RANK is the number of the process's GPU: $SLURM_LOCALID under srun." * ("LOCAL_RANK" in missing)
        raise FinetuneError(
            f"WORLD_SIZE asks for {launched_processes()} processes, but the environment lacks {', '.join(missing)}."
            f"{hint} Set what is missing or start the job with torchrun. For one process, unset WORLD_SIZE."
        )


@cache
def _gloo_group(world: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The others wait here while the main process uploads or evaluates. Only a lost machine takes so long."""
    return dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
