"""The saved model is the scored model: saving is rehearsed before the first step, and confirmed after the last."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from finetune.data.batching import MicroBatch
from finetune.errors import FinetuneError, brief
from finetune.model import saving
from finetune.model.collation import map_tensors, to_device
from finetune.model.comparing import Fingerprints, differing, distance, fingerprints, saved_tensors
from finetune.model.fast.execution import evaluating
from finetune.model.own_head import language_task
from finetune.model.sequential import Model
from finetune.model.text.long_texts import tokenizer_lock
from finetune.model.upstream import Upstream
from finetune.notices import logger
from finetune.runtime import shards
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import keeping_random_state, seed_all

_NUDGE = 1e-3
_PROBED_TOKENS = 8
_ROUNDING_ON_CPU, _ROUNDING_ELSEWHERE = 2e-3, 5e-2  # a GPU may multiply in TF32, and frozen weights be half
_TEXT = "Zoë's café, in São Paulo,\nopened in 2019 and isn't CHEAP."


@contextmanager
def _quietly() -> Iterator[None]:
    """Training itself tells whatever there is to tell of this model and this example."""
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _Call(NamedTuple):
    given: object
    result: object


class _Snapshot(NamedTuple):
    """A module as it was saved."""

    index: int  # type: ignore[assignment]
    weights: Fingerprints
    call: _Call | None


class SaveCheck:
    """`example` makes a small batch. Only a script can hand `finetune.load` an instance, so only it `may_need_one`."""

    def __init__(self, model: Model, runtime: Runtime, example: Callable[[], MicroBatch], may_need_one: bool) -> None:
        self._model, self._runtime, self._example, self._may_need_one = model, runtime, example, may_need_one
        self._at_start: Fingerprints = {}
        self._unsaved: list[str] = []  # but of no effect on the example

    def rehearse(self, folder: Path, trained: Collection[Tensor]) -> None:
        """Save and load weights that have moved as in training, and then put them back. On the main process."""
        model = self._model
        model.metadata.pop("needs_instance", None)
        self._at_start = fingerprints(model)
        with _putting_back(saved_tensors(model).values()) as put_back:
            _nudge(trained)
            expected = fingerprints(model)
            _save_on_trial(model, folder)
            put_back()
            saving.restore_weights(model, folder)
            if unsaved := differing(expected, fingerprints(model)):
                found = self._calls().get(model.head)
                put_back()
                _nudge(trained)
                if found and (wanted := self._calls().get(model.head)) and distance(wanted.result, found.result):
                    raise FinetuneError(f"This model would not be saved whole: {self._describe(unsaved)}")
            self._unsaved = unsaved
            saved = self._snapshot(list(model))
        faults = self._faults_of_rebuilding(folder, saved)  # only now, when the copies have made room
        for name, fault in faults.items():
            if not self._may_need_one:
                raise FinetuneError(f"{name} would not load as it was trained: {fault}. Use another model or head.")
            logger.warning(
                "%s cannot be built again from its class and settings: %s. Its weights are saved. To load them, "
                "build it as this script does, and pass it in parts=.",
                *(name, fault),
            )
            model.metadata.setdefault("needs_instance", {})[name] = fault

    @contextmanager
    def confirming(self, scored: Fingerprints, folder: Path) -> Iterator[None]:
        """Around loading `folder` into the model, which must bring back the weights that were `scored`."""
        model, tensors = self._model, saved_tensors(self._model) if self._runtime.is_main else {}
        unused = {name for name in self._unsaved if scored.get(name) == self._at_start.get(name)}
        scored = {name: each for name, each in scored.items() if name in tensors and name not in unused}

        def confirm() -> None:
            if wrong := differing(scored, fingerprints(model)):
                raise FinetuneError(
                    f"The model in {folder} is not the one that was scored: {self._describe(wrong)} "
                    "The last checkpoint is kept, and holds every weight of the last step."
                )
            # A callback or a step may have changed what a head's config leaves out.
            own = [each for each in model if not saving.is_built_in(each) and not isinstance(each, Upstream)]
            for name, fault in self._faults_of_rebuilding(folder, self._snapshot(own)).items():
                if name not in model.metadata.get("needs_instance", ()):
                    logger.warning("Built again from its class, %s has changed: %s. Mend its get_config.", name, fault)

        # A weight that the files lack must not pass because it is in the model already.
        changed = set(differing(scored, self._at_start))
        moved = [tensors[name] for name in scored if name in changed or tensors[name].requires_grad]
        with _putting_back(moved, only_on_error=True):
            _nudge(moved)
            yield
            self._runtime.on_main(confirm)

    def _snapshot(self, modules: list[nn.Module]) -> list[_Snapshot]:
        """Of those that loading builds anew. A second copy of sharded layers would not fit."""
        places = {
            index: module
            for index, module in enumerate(self._model)
            if module in modules and saving.is_loaded_by_class(module, index)
            if not any(map(shards.is_sharded, module.parameters()))
        }
        calls = self._calls() if places else {}
        return [_Snapshot(index, fingerprints(module), calls.get(module)) for index, module in places.items()]

    @_quietly()
    def _faults_of_rebuilding(self, folder: Path, saved: list[_Snapshot]) -> dict[str, str]:
        """How each module differs from what `finetune.load` makes of its class and its folder."""
        faults = {}
        for index, weights, call in saved:
            module = list(self._model)[index]
            path = folder / saving.folder_name(index, module)
            try:
                with keeping_random_state(self._runtime.device):
                    twin = saving.load_like(module, path)
            except Exception as error:  # a user's class may need arguments, which loading then says
                if isinstance(module, Upstream) or saving.is_built_in(module):
                    faults[path.name] = brief(error).replace(str(path), path.name)
                continue
            if fault := self._difference(module, twin, weights, call):
                faults[path.name] = fault
        return faults

    def _difference(self, module: nn.Module, twin: nn.Module, weights: Fingerprints, call: _Call | None) -> str | None:
        if names := differing(weights, fingerprints(twin)):
            return f"{len(names)} of its weights come back otherwise or not at all, first {names[0]}"
        if isinstance(module, Upstream) and isinstance(twin, Upstream):
            if _tokens(module) != _tokens(twin):
                return "its tokenizer comes back with other settings"
            twin.run_plainly_like(module)  # which spares the probes
        if call is None:
            return None
        is_exact = all(each.is_cpu and each.dtype == torch.float32 for each in module.parameters())
        rounding = _ROUNDING_ON_CPU if is_exact else _ROUNDING_ELSEWHERE
        try:
            with self._probing(twin, 0):
                found = distance(call.result, twin(to_device(call.given, "cpu")))
        except Exception as error:
            return f"it fails on an example ({brief(error)})"
        if found <= rounding or distance(*(self._calls(draw)[module].result for draw in (0, 1))) > rounding / 10:
            return None  # the same, or random even in evaluation
        return f"its outputs differ by {found:.2g}"

    @_quietly()
    def _calls(self, draw: int = 0) -> dict[nn.Module, _Call]:
        """What each module gets and gives for the example, as far as the model runs without a user's step."""
        given, calls = {}, {}

        def before(module: nn.Module, arguments: tuple[object, ...]) -> None:
            given[module] = map_tensors(arguments[0] if arguments else None, torch.clone)

        def after(module: nn.Module, arguments: tuple[object, ...], result: object) -> None:
            calls[module] = _Call(given[module], map_tensors(result, Tensor.detach))

        with ExitStack() as stack, self._probing(self._model, draw):
            for module in self._model:
                stack.enter_context(module.register_forward_pre_hook(before, prepend=True))
                stack.enter_context(module.register_forward_hook(after))
            try:
                # A copy, since a module may change what it is given.
                batch = dataclasses.replace(self._batch, features=map_tensors(self._batch.features, torch.clone))
                self._model(_shortened(self._model.upstream, batch.on(self._runtime.device)))
            except Exception:  # the first step meets the same fault, and reports it in its own words
                pass
        return calls

    @cached_property
    def _batch(self) -> MicroBatch:
        with keeping_random_state(self._runtime.device):
            seed_all(self._runtime.device, "example")
            return self._example()

    @contextmanager
    def _probing(self, module: nn.Module, draw: int) -> Iterator[None]:
        with evaluating(module), keeping_random_state(self._runtime.device):
            seed_all(self._runtime.device, "probe", draw)
            yield

    def _describe(self, names: list[str]) -> str:
        index, _, name = names[0].partition(".")
        owner = type(self._model.get_submodule(index)).__name__
        return (
            f"{len(names)} weights do not come back from its files as they were, first {name} of {owner}. "
            f"If {owner} is your own, make its save write them, and its reload or load_saved read them."
        )


def _save_on_trial(model: Model, folder: Path) -> None:
    try:
        model.save(folder)
    except (TypeError, ValueError) as error:  # such as settings that JSON cannot hold
        raise FinetuneError(f"This model cannot be saved, so it is not trained: {error}") from error


def _shortened(upstream: nn.Module, features: object) -> object:
    """A language model's logits for a whole example can outgrow the memory that training needs."""
    if not isinstance(upstream, Upstream) or language_task(upstream.transformer) is None:
        return features
    return map_tensors(features, lambda each: each[:1, :_PROBED_TOKENS] if each.dim() == 2 else each)


def _tokens(upstream: Upstream) -> object:
    if (tokenizer := upstream.tokenizer) is None:
        return None
    with tokenizer_lock():
        return tokenizer(_TEXT, verbose=False)["input_ids"], len(tokenizer), tokenizer.truncation_side


@torch.no_grad()
def _nudge(weights: Collection[Tensor]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in dict.fromkeys(weights):
        if weight.is_floating_point() and weight.layout == torch.strided and not shards.is_sharded(weight):
            weight += torch.randn(weight.shape[-1:], generator=generator).to(weight) * _NUDGE


@contextmanager
def _putting_back(tensors: Collection[Tensor], only_on_error: bool = False) -> Iterator[Callable[[], None]]:
    moved = (each for each in dict.fromkeys(tensors) if not shards.is_sharded(each))
    copies = {tensor: tensor.detach().to("cpu", copy=True) for tensor in moved}

    def put_back() -> None:
        for tensor, values in copies.items():
            tensor.detach().copy_(values)

    with ExitStack() as stack:
        stack.callback(copies.clear)
        stack.callback(put_back)
        yield put_back
        if only_on_error:
            stack.pop_all()
