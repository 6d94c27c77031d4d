"""The contrastive loss of a batch that lies in parts and on several processes, by gradient caching.

The parts are embedded without gradients, the loss of all embeddings gives each its gradient, and each part is run again
to take that back to the weights. One part keeps its graph meanwhile, so a batch that is one part takes one pass.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune.data.batching import Batcher, MicroBatch, within_budget
from finetune.data.inference import call_model
from finetune.errors import FinetuneError
from finetune.model.fast.execution import evaluating
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.objective import Backpropagate, Loss, Objective, Totals
from finetune.runtime.memory import return_freed_memory
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.schema import Example, Row, State, count_tokens
from finetune.tasks.similarity.codec import SimilarityCodec
from finetune.tasks.similarity.negatives import Miner, Partners

Value = TypeVar("Value")

# A CPU gives no error when memory runs out. This many numbers in the layers' outputs take about 3 GB with their graph.
_STATES_ON_A_CPU, _FEWEST_TOKENS, _TOKENS_ON_A_GPU = 23_000_000, 2048, 32_768
_LOGITS_AT_ONCE = 1 << 22


class _Part(NamedTuple):
    texts: list[Row]  # an example for each
    kept: int  # of its embeddings; none of a filler's


class _SomeRanOut(Exception):
    """Of memory."""


class CachedContrast(Objective):
    """Until it is told to `join`, it is the head's own loss."""

    def __init__(self, codec: SimilarityCodec, batcher: Batcher, miner: Miner | None = None) -> None:
        self._codec, self._batcher, self._miner, self.settles = codec, batcher, miner, miner is not None
        self._partners: Partners | None = None
        self._halved: int | None = None  # the tokens of a part, after running out of memory
        self._largest = 0, 0  # part of an attempt: its tokens and its texts

    @property
    def can_join(self) -> bool:  # type: ignore[override]
        """Not in a run that an earlier release began."""
        return "contrast_version" in self._codec.saved

    def join(self, examples: Callable[[], Iterable[Example]], max_tokens: int | None) -> None:
        self.capturable = self.splittable = False
        self._examples, self._max_tokens, self._partners = examples, max_tokens, Partners(examples())

    def prepare(self, model: Model, runtime: Runtime) -> None:
        if self._miner is not None and self._partners is None:
            raise FinetuneError("An earlier release began this run, without --mine-negatives. Start a new one.")
        super().prepare(model, runtime)
        self._model, self._runtime = model, runtime

    def loss(self, model: Model, batch: MicroBatch) -> Loss | None:
        if self._partners is None:
            return super().loss(model, batch)
        return self._on_embeddings(call_model(model, batch.on(self.device))[1])

    def accumulate(self, batches: Sequence[MicroBatch], backward: Backpropagate) -> Totals:
        """Each is this process's share of a batch. The runtime weighs a process's gradient by its targets."""
        if self._partners is None:
            return super().accumulate(batches, backward)
        targets, seed = sum(batch.targets for batch in batches), int(torch.randint(1 << 62, ()))
        share = 1 / max(targets, 1)

        def run(number: int, place: int, part: _Part, then: Callable[[Tensor], Loss | None]) -> None:
            seed_all(self.device, seed, number, place)  # for the same dropout in both passes
            self._on_embeddings = lambda embeddings: then(embeddings[: part.kept])
            backward(self._batcher.collate(part.texts), share)

        def attempt() -> Tensor:
            self._model.zero_grad(set_to_none=False)  # of an attempt that failed
            losses = [self._batch(each.examples or [], partial(run, number)) for number, each in enumerate(batches)]
            return sum(losses, torch.zeros((), device=self.device)) * share

        return Totals(self._within_memory(attempt), targets, [])

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        if self._miner is None or self._miner.has_mined:
            return True

        def embed(examples: list[Row]) -> np.ndarray | None:
            if any(self._runtime.gather(should_stop())):
                return None
            return self._within_memory(partial(self._embedded, examples))

        with evaluating(self._model):
            return self._miner.mine(self._examples, embed)

    def state_dict(self) -> State:
        return {"halved": self._halved, "mined": self._miner and self._miner.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._halved = state["halved"]
        if self._miner is not None and state["mined"] is not None:
            self._miner.load_state_dict(state["mined"], self._examples)

    def _batch(self, examples: list[Row], run: Callable[[int, _Part, Callable[[Tensor], Loss | None]], None]) -> Tensor:
        """Adds the gradient by this process's texts, and returns the summed loss of its rows."""
        examples = examples if self._miner is None else self._miner.added_to(examples)
        if not (parts := self._parts(examples)):
            return torch.zeros((), device=self.device)
        later: list[Tensor] = []
        found: dict[str, Any] = {}

        def push(place: int, embeddings: Tensor) -> Loss:
            return Loss((embeddings * found["gradients"][place]).sum())

        def compare(first: Tensor) -> Loss:
            found["loss"], gradient = self._of_whole_batch(examples, torch.cat([first.detach(), *later]))
            found["gradients"] = gradient.split([part.kept for part in parts])
            return push(0, first)

        with torch.no_grad():
            for place, part in enumerate(parts[1:], 1):
                run(place, part, later.append)
        for place, part in enumerate(parts):
            if len(parts) > 1 and self.device.type == "cpu":  # parts of other shapes cannot use each other's gaps
                return_freed_memory()
            run(place, part, partial(push, place) if place else compare)
        return found["loss"]

    def _of_whole_batch(self, examples: list[Row], own: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of these examples, and the gradient of all processes' loss by their embeddings."""
        assert self._partners is not None
        rank = self._runtime.rank
        shares = self._gather(([each["text_ids"] for each in examples], own.cpu() if self._is_shared else own))
        rows = [row for ids, _ in shares for row in ids]
        embeddings = torch.cat([each for _, each in shares]).to(self.device).requires_grad_()
        ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(self.device)
        offsets, texts = torch.tensor([0, *map(len, rows)]).cumsum(0).to(self.device), np.concatenate(rows)
        losses, size = [], max(1, _LOGITS_AT_ONCE // len(texts))
        with torch.autocast(self.device.type, enabled=False):
            for chosen in (slice(start, start + size) for start in range(0, len(rows), size)):
                known = torch.from_numpy(self._partners.among([row[0] for row in rows[chosen]], texts))
                found = self._model.head.contrastive_losses(embeddings, offsets, ids, chosen, known.to(self.device))
                found.sum().backward()
                losses.append(found.detach())
        assert embeddings.grad is not None
        loss = torch.cat(losses).split([len(ids) for ids, _ in shares])[rank].sum()
        return loss, embeddings.grad.split([len(each) for _, each in shares])[rank]

    def _embedded(self, examples: list[Row]) -> np.ndarray:
        """Of single texts, which the processes share out."""
        rank, count = self._runtime.rank, self._runtime.processes
        parts = self._parts(examples[rank * len(examples) // count : (rank + 1) * len(examples) // count])
        batches = ((self._batcher.collate(part.texts).on(self.device), part.kept) for part in parts)
        own = torch.cat([call_model(self._model, features)[1][:kept].cpu() for features, kept in batches])
        return self._codec.of_length_one(torch.cat(self._gather(own)).numpy())

    def _parts(self, examples: list[Row]) -> list[_Part]:
        """As many on every process, so that all call the model equally often, as sharded weights need."""
        texts = [text for example in examples for text in self._codec.apart(example)]
        lengths = list(map(count_tokens, texts))
        groups = within_budget(list(range(len(texts))), lengths, self._budget())
        sizes = [(sum(lengths[place] for place in group), len(group)) for group in groups]
        shares = self._gather((sizes, min(texts, key=count_tokens, default=None)))
        self._largest = max([self._largest, *(size for each, _ in shares for size in each)])
        filler = [_Part([shortest], 0) for _, shortest in shares if shortest is not None][:1]
        lacking = max(len(each) for each, _ in shares) - len(groups)
        return [_Part([texts[place] for place in group], len(group)) for group in groups] + filler * lacking

    def _budget(self) -> int:
        config = self._model.upstream.transformer.config.get_text_config()
        states = self._model.upstream.hidden_size * getattr(config, "num_hidden_layers", 12)
        usual = max(_STATES_ON_A_CPU // states, _FEWEST_TOKENS) if self.device.type == "cpu" else _TOKENS_ON_A_GPU
        return min(filter(None, (self._max_tokens or usual, self._halved)))

    def _within_memory(self, attempt: Callable[[], Value]) -> Value:
        """A process that runs out says so in place of its next `_gather`, and then all start over."""
        while True:
            self._largest = 0, 0
            try:
                result = attempt()
                self._gather(())
                return result
            except torch.OutOfMemoryError:
                self._runtime.gather(None)
            except _SomeRanOut:
                pass
            tokens, texts = self._largest
            if texts < 2:
                raise FinetuneError(
                    f"A single text of {tokens} tokens ran out of device memory. Lower --max-length or --batch-size, "
                    "add --gradient-checkpointing, or use a smaller model."
                )
            self._halved = (tokens + 1) // 2
            logger.warning(
                "Ran out of device memory. Going on with the same steps, in parts of %d tokens.", self._halved
            )

    def _gather(self, value: Value) -> list[Value]:
        values = self._runtime.gather(value)
        if any(each is None for each in values):
            raise _SomeRanOut
        return values

    @property
    def _is_shared(self) -> bool:
        return self._runtime.processes > 1
