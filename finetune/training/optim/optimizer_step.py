"""From gradients to new weights: unscale, clip and step, unless the numbers are bad."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from finetune.errors import FinetuneError, brief
from finetune.notices import logger
from finetune.runtime.precision import Precision
from finetune.settings.options import TrainingSettings
from finetune.training.callbacks import Run, call_hook, hooks_of, watch_gradients
from finetune.training.fast.acceleration import Acceleration
from finetune.training.fast.table_rows import TableRows
from finetune.training.profile import Profile
from finetune.training.sharded import sharding


class Numbers(NamedTuple):
    """An update's numbers. They travel as one tensor, of which `Numbers(*values)` gives views."""

    loss: Tensor
    norm: Tensor
    is_bad: Tensor
    overflowed: Tensor  # the loss scale was too high
    scale: Tensor  # with which the gradients were taken


class Applied(NamedTuple):
    values: Tensor  # `Numbers`, stacked
    used: list[Tensor]  # the weights that had a gradient
    norms: Tensor  # of each of theirs

    @property
    def is_bad(self) -> Tensor:
        return Numbers(*self.values).is_bad.bool()


class Update:
    def __init__(
        self,
        optimizer: Optimizer,
        run: Run,
        precision: Precision,
        fast: Acceleration,
        profile: Profile,
        settings: TrainingSettings,
    ) -> None:
        self.optimizer, self._run, self._precision = optimizer, run, precision
        self._fast, self._profile, self._settings = fast, profile, settings
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self._is_watched = watch_gradients(hooks_of(run).callbacks)
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        # Only the kernels of these devices are known to honour `grad_scale` and `found_inf`.
        is_fused = is_fused and all(weight.device.type in ("cpu", "cuda") for weight in self.weights)
        self._is_fused_adam = is_fused and isinstance(optimizer, torch.optim.Adam)
        is_stock = type(optimizer).__module__.startswith(("torch.", "finetune."))
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        self._is_known = self._is_fused_adam and is_stock and not has_hooks
        self._rows = TableRows(optimizer, fast.tables)
        self._can_replay = self._is_known and not self._is_watched
        if fast.graphs and not self._can_replay:
            reason = "a callback reads the gradients" if self._is_known else "the optimizer is not torch's fused Adam"
            logger.info("The update runs outside the CUDA graphs: %s.", reason)

    def apply(self, loss: Tensor) -> Applied:
        with self._profile("optimizer"):
            with_state = len(self.optimizer.state)
            try:
                return self._apply_in_view(loss) if self._is_watched else self._apply_at_once(loss)
            except torch.OutOfMemoryError as error:
                for weight in list(self.optimizer.state)[with_state:]:  # half made, and so of no use to a later fit()
                    del self.optimizer.state[weight]
                count = sum(weight.numel() for weight in self._used())
                raise FinetuneError(
                    f"Step {self._run.step + 1} ran out of device memory in the optimizer, which keeps its own numbers "
                    f"for each of the {count:,} weights that train. A smaller batch will hardly help. Train fewer "
                    "weights, as with --lora (lora=), or use a smaller model."
                ) from error

    def inspect(self, loss: Tensor, scale: Tensor | float = 1.0) -> Applied:
        """Unscale the gradients, show them to the callbacks and judge them, with no update."""
        self._fast.tables.expect_any_change()
        if self._precision.name == "fp16" and self._used():
            torch._foreach_div_(_gradients(self._used()), scale)
        call_hook(self._run, "on_after_backward")
        values, norms = self._judge(loss, self._used(), 1.0)
        return Applied(values, self._used(), norms)

    def idle(self, loss: Tensor) -> Applied:
        """For a step with no update."""
        zero = torch.zeros_like(loss)
        return Applied(torch.stack(Numbers(loss, zero, zero, zero, self._precision.scale)), [], zero[None])

    def _used(self) -> list[Tensor]:
        return [weight for weight in self.weights if weight.grad is not None]

    def _apply_at_once(self, loss: Tensor) -> Applied:
        used, with_state = self._used(), len(self.optimizer.state)
        if self._fast.graphs and self._can_replay and used:
            try:
                values, norms = self._replayed(loss, used)
                return Applied(values, used, norms)
            except RuntimeError as error:
                # Recording changes nothing. State is made by the real call before it, which cannot be repeated.
                if len(self.optimizer.state) > with_state:
                    raise
                logger.info("The update goes on outside the CUDA graphs: %s.", brief(error))
                self._can_replay = False
        values, norms = self._compute(loss, used)
        return Applied(values, used, norms)

    def _apply_in_view(self, loss: Tensor) -> Applied:
        """In separate passes, so that callbacks see and may change the gradients between them."""
        applied = self.inspect(loss, self._precision.scale)
        if applied.used and not applied.is_bad:
            divisor = self._clip(applied.used, Numbers(*applied.values).norm, torch.ones_like(loss))
            torch._foreach_div_(_gradients(self._used()), divisor)
            call_hook(self._run, "on_before_optimizer_step")
            self.optimizer.step()
        call_hook(self._run, "on_before_zero_grad")
        return applied

    def _replayed(self, loss: Tensor, used: list[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._fast.graphs is not None
        groups = self.optimizer.param_groups

        def work(inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            with self._rates_on_device(inputs[1]):
                return self._compute(inputs[0], used)

        options = repr([[group[name] for name in ("betas", "eps", "weight_decay")] for group in groups])
        rates = torch.tensor([float(group["lr"]) for group in groups])
        return self._fast.graphs.update(work, (loss, rates), (tuple(map(id, used)), options))

    @contextmanager
    def _rates_on_device(self, rates: Tensor) -> Iterator[None]:
        groups = self.optimizer.param_groups
        before = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        self.optimizer._warned_capturable_if_run_uncaptured = True  # the warm-up is uncaptured on purpose
        try:
            for group, rate in zip(groups, rates.unbind(), strict=True):
                group.update(lr=rate, capturable=True)
            yield
        finally:
            for group, options in zip(groups, before, strict=True):
                group.update(options)

    def _compute(self, loss: Tensor, used: list[Tensor]) -> tuple[Tensor, Tensor]:
        values, norms = self._judge(loss, used, self._precision.scale)
        if used:
            numbers = Numbers(*values)
            self._step(used, self._clip(used, numbers.norm, numbers.scale), numbers.is_bad.bool())
        return values, norms

    def _judge(self, loss: Tensor, used: list[Tensor], divisor: Tensor | float) -> tuple[Tensor, Tensor]:
        """Also adapts the loss scale."""
        norms = _norms([self._fast.tables.nonzero_part(weight) for weight in used] or [torch.zeros_like(loss)])
        norms = (present.whole_norms(norms, used) if used and (present := sharding()) else norms) / divisor
        norm, scale = torch.linalg.vector_norm(norms), self._precision.scale.clone()
        is_bad = ~(loss.isfinite() & norm.isfinite())
        if self._settings.skip_grad_norm is not None:
            is_bad |= norm > self._settings.skip_grad_norm
        return torch.stack(Numbers(loss, norm, is_bad.float(), self._precision.adapt(loss, norm).float(), scale)), norms

    def _clip(self, used: list[Tensor], norm: Tensor, scale: Tensor) -> Tensor:
        """Returns what the gradients must still be divided by."""
        most_value, most_norm = self._settings.max_grad_value, self._settings.max_grad_norm
        if most_value is not None:
            gradients = _gradients(used)
            torch._foreach_div_(gradients, scale)
            torch._foreach_clamp_min_(gradients, -most_value)
            torch._foreach_clamp_max_(gradients, most_value)
            return torch.ones_like(scale)
        return scale * ((norm + 1e-6) / most_norm).clamp(min=1) if most_norm else scale.clone()

    def _step(self, used: list[Tensor], divisor: Tensor, is_bad: Tensor) -> None:
        optimizer: Any = self.optimizer
        if not self._is_known:
            self._fast.tables.expect_any_change()
        if self._is_fused_adam:
            # The fused kernel unscales, clips and skips in its one pass.
            optimizer.grad_scale, optimizer.found_inf = divisor, is_bad.float()
            try:
                with self._rows.in_place_of_tables(is_bad):
                    optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        elif not is_bad:
            torch._foreach_div_(_gradients(used), divisor)
            optimizer.step()


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def _norms(gradients: list[Tensor]) -> Tensor:
    if gradients[0].device.type == "cpu":  # where a dot product is several times as fast as torch's norm
        flat = (gradient.flatten().float() for gradient in gradients)
        return torch.stack([values @ values for values in flat]).sqrt()
    return torch.stack(torch._foreach_norm(gradients)).float()
