"""DPO's loss: the model learns to prefer each chosen answer by more than the reference does."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from finetune.data.batching import MicroBatch
from finetune.data.inference import call_model
from finetune.errors import FinetuneError
from finetune.model.recomputing import recomputes
from finetune.model.sequential import Model
from finetune.objective import Loss, Objective
from finetune.runtime.processes import Runtime
from finetune.schema import State
from finetune.tasks.preference.batches import PairBatcher, answer_scores
from finetune.tasks.preference.reference import Reference


class Preferring(Objective):
    capturable = False  # the reference's scores come from the host
    settles = True

    def __init__(self, batcher: PairBatcher, reference: Reference, beta: float) -> None:
        self._batcher, self._reference, self._beta = batcher, reference, beta

    def prepare(self, model: Model, runtime: Runtime) -> None:
        super().prepare(model, runtime)
        self._runtime = runtime
        self._reference.note_origin()

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        return self._reference.settle(is_start, self._runtime, should_stop)

    def loss(self, model: Model, batch: MicroBatch) -> Loss:
        if model.upstream.transformer.training:
            _without_dropout(model.upstream.transformer)
        output = call_model(model, self._batcher.prepared(batch, loss_only=True).on(self.device))[1]
        margins = self._reference.margins(answer_scores(output, batch), batch)
        return Loss(-functional.logsigmoid(self._beta * margins).mean())

    def finish_step(self, is_bad: Tensor) -> None:
        self._reference.note_step()

    def state_dict(self) -> State:
        return {"beta": self._beta, **self._reference.state_dict()}

    def load_state_dict(self, state: State) -> None:
        if state["beta"] != self._beta:
            raise FinetuneError(
                f"The run began with --preference-beta {state['beta']:g}. Put that back, or start a new run."
            )
        self._reference.load_state_dict(state)


def _without_dropout(transformer: nn.Module) -> None:
    """As the reference runs. An adapter keeps its own, and layers recompute only in training mode."""
    for name, module in transformer.named_modules():
        module.training = bool(name) and (".lora_" in name or recomputes(module))
        for key, value in vars(module).items():
            if module.training and "drop" in key and isinstance(value, float):
                vars(module)[key] = 0.0
