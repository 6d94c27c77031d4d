"""The level at which steps run: plain, eager, graphs or compiled. Whatever fails on one goes on at the next."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from finetune.errors import brief
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, paths_of
from finetune.notices import logger
from finetune.objective import Objective
from finetune.runtime.precision import Precision
from finetune.runtime.processes import Runtime
from finetune.schema import State
from finetune.training.fast import compiling, graphs
from finetune.training.fast.replay import CudaRecorder
from finetune.training.fast.table_gradients import TableGradients
from finetune.training.steps import StepObjective


def recorder_for(device: torch.device) -> CudaRecorder | None:
    """None where the device has neither graphs nor flash attention."""
    return CudaRecorder() if device.type == "cuda" else None


class Acceleration:
    """`wanted` is the option `execution`."""

    def __init__(
        self, model: Model, wanted: str, precision: Precision, runtime: Runtime, repays: bool, objective: Objective
    ) -> None:
        is_fast, recorder = wanted != "plain", recorder_for(runtime.device)
        is_steered = isinstance(objective, StepObjective)
        keeps_tables = is_fast and not is_steered and recorder is None and runtime.device.type == "cpu"
        self.tables = TableGradients(model if keeps_tables else None)
        self.graphs: graphs.Graphs | None = None
        self._blocks: compiling.CompiledBlocks | None = None
        self._is_fast = is_fast
        paths = [paths_of(module) for module in model.modules() if isinstance(module, Upstream)]
        for each in paths:
            each.use_flash(precision.half_type if recorder else None)
        if recorder is None and wanted in ("graphs", "compiled"):
            logger.info("--execution %s needs a CUDA device, so steps run eagerly.", wanted)
        if recorder is None or wanted in ("plain", "eager"):
            return

        if objective.can_join and not objective.capturable:  # compiled, the two passes might draw other dropout
            logger.info("Steps run without CUDA graphs or torch.compile: this loss joins a batch from its parts.")
            return

        several = "there are several processes" if runtime.processes > 1 else None
        by_length = any(each.padding_side is None for each in paths) and "filler would change the model's outputs"
        own_loss = "the training step is one of your own" if is_steered else "this loss has a memory of earlier steps"
        if reason := several or (not objective.capturable and own_loss) or by_length or graphs.obstacle(model):
            logger.info("Steps run without CUDA graphs: %s.", reason)
        else:
            self.graphs = graphs.Graphs(model, recorder, runtime.device)
        self._has_flash = bool(paths) and all(each.kernel == "flash" for each in paths)
        if wanted == "compiled" or (wanted == "auto" and repays):
            varies = None if self.graphs or self._has_flash else "its shapes would change with every batch"
            if reason := varies or compiling.obstacle(model):
                logger.info("The model runs without torch.compile: %s.", reason)
            else:
                self._blocks = compiling.CompiledBlocks(model)

    @property
    def level(self) -> str:
        return "compiled" if self._blocks else "graphs" if self.graphs else "eager" if self._is_fast else "plain"

    @contextmanager
    def training_passes(self) -> Iterator[None]:
        with self.tables.collecting(), self._blocks.in_use() if self._blocks else nullcontext():
            yield

    def clear_gradients(self) -> None:
        self.tables.clear()
        if self.graphs:
            self.graphs.clear()

    def fall_back(self, error: Exception) -> bool:
        """Give up what `error` may be due to. False if there is nothing left to give up."""
        is_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))
        reason = str(error) if type(error) is RuntimeError and len(str(error)) < 120 else brief(error)
        if self.graphs and not (is_compilers and self._blocks):
            logger.info("Steps go on without CUDA graphs: %s.", reason)
            self.graphs = None
            self._blocks = self._blocks if self._has_flash else None
        elif self._blocks and not isinstance(error, torch.OutOfMemoryError):
            logger.info("Steps go on without torch.compile: %s.", reason)
            self._blocks = None
        else:
            return False
        return True

    def state_dict(self) -> State:
        return {"graphs": self.graphs is not None, "compiled": self._blocks is not None}

    def load_state_dict(self, state: State) -> None:
        """What an earlier launch gave up stays so, since each level rounds in its own way."""
        self.graphs = self.graphs if state["graphs"] else None
        self._blocks = self._blocks if state["compiled"] else None
