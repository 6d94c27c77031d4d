"""Reporting to Weights & Biases."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from finetune.errors import Paused
from finetune.training.callbacks import Callback, Run
from finetune.training.scoring import numbers_of

logger = logging.getLogger("finetune")


class Wandb(Callback):
    """Logs to a wandb run of its own, which a resumed run continues. It never prompts, and never ends training."""

    def __init__(
        self, project: str | None = None, name: str | None = None, config: Mapping[str, Any] | None = None
    ) -> None:
        self._project, self._name, self._config = project, name, dict(config or {})
        self._identity: dict[str, str] = {}  # id, project and entity, once wandb has given them
        self._run: Any = None
        self._has_failed = False
        self._earlier_error: BaseException | None = None

    def on_train_start(self, run: Run) -> None:
        self._has_failed, self._earlier_error = False, sys.exception()
        if run.is_main:
            with self._giving_up_on_failure():
                self._start()

    def on_log(self, run: Run, record: Mapping[str, Any]) -> None:
        if self._run is not None and not self._has_failed:
            with self._giving_up_on_failure():
                # Not as wandb's own step, which only goes up: the steps that a resume repeats would be dropped.
                self._run.log(numbers_of(record))

    def on_train_end(self, run: Run) -> None:
        if self._run is not None:
            error = sys.exception()
            has_crashed = error not in (None, self._earlier_error) and not isinstance(error, Paused)
            with self._giving_up_on_failure():
                self._run.finish(exit_code=int(has_crashed))
            self._run = None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._identity = dict(state)

    def _start(self) -> None:
        import wandb

        mode = _mode_without_prompt(wandb)
        self._run = wandb.init(
            id=self._identity.get("id"),
            project=self._identity.get("project", self._project),
            entity=self._identity.get("entity"),
            name=self._name,
            config=self._config,
            mode=mode,
            resume="allow" if self._identity and mode == "online" else None,
            allow_val_change=True,
            reinit="create_new",  # a run that the script has open stays the script's
        )
        if mode != "disabled":
            self._identity = {
                name: value for name in ("id", "project", "entity") if (value := getattr(self._run, name))
            }
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._has_failed = True
            logger.warning("wandb failed (%s). Training goes on without it; metrics.jsonl has the numbers.", error)


def _mode_without_prompt(wandb: Any) -> Any:
    if wandb.run is not None:  # the script has settled the login
        return wandb.run.settings.mode
    mode = wandb.setup().settings.mode
    if mode in ("offline", "dryrun", "disabled") or wandb.login(prompt=False, verify=False):
        return mode
    logger.warning("wandb is not logged in, so it records offline. To upload, run `wandb login`, then `wandb sync`.")
    return "offline"
