"""One thread runs the model. The requests that arrive while it is busy make its next batch."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from finetune.errors import FinetuneError
from finetune.notices import logger, recording
from finetune.prediction.base import BasePredictor, answered_by, encoded_by
from finetune.schema import Json, Record, count_tokens, sequences_of
from finetune.settings.serving import ServingSettings

_MOST_IN_A_BATCH = 128  # inputs, so that a long queue does not hold back the first answers


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Job:
    inputs: Sequence[object]
    options: Json
    done: asyncio.Future[None]
    examples: list = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # they may quote its texts, and so are for its sender alone
    refusal: tuple[int, str] | None = None

    @property
    def truncated(self) -> list[int]:
        return [place for place, each in enumerate(self.examples) if isinstance(each, dict) and each.get("truncated")]

    @property
    def tokens(self) -> int:
        return sum(map(count_tokens, self.examples))


class Batches:
    def __init__(self, predictor: BasePredictor, limits: ServingSettings, on_batch: Callable[[int], None]) -> None:
        self._predictor, self._limits, self._on_batch = predictor, limits, on_batch
        self._jobs: deque[Job] = deque()
        self._thread = ThreadPoolExecutor(1)
        self._worker: asyncio.Task[None] | None = None
        self.waiting = 0  # inputs

    @property
    def is_busy(self) -> bool:
        return self._worker is not None and not self._worker.done()

    async def answer(self, inputs: Sequence[object], options: Json, has_left: Callable[[], Awaitable[bool]]) -> Job:
        if self._jobs and self.waiting + len(inputs) > self._limits.max_queue:
            raise Refused(503, "Too many inputs are waiting (--max-queue). Try again shortly.")
        self._jobs.append(job := Job(inputs, options, asyncio.get_running_loop().create_future()))
        self.waiting += len(inputs)
        if not self.is_busy:
            self._worker = asyncio.create_task(self._work())
        while not (await asyncio.wait([job.done], timeout=1))[0]:
            if await has_left() and job in self._jobs:
                self._jobs.remove(job)
                self.waiting -= len(inputs)
                raise Refused(400, "The client has left.")
        if job.refusal is not None:
            raise Refused(*job.refusal)
        return job

    async def _work(self) -> None:
        while self._jobs:
            jobs = [self._jobs.popleft()]
            size = len(jobs[0].inputs)
            while self._jobs and size + len(self._jobs[0].inputs) <= _MOST_IN_A_BATCH:
                jobs.append(self._jobs.popleft())
                size += len(jobs[-1].inputs)
            self.waiting -= size
            await asyncio.get_running_loop().run_in_executor(self._thread, self._run, jobs)
            for job in jobs:
                job.done.set_result(None)

    def _run(self, jobs: list[Job]) -> None:
        by_options: dict[str, list[Job]] = {}
        for job in filter(self._encode, jobs):
            by_options.setdefault(str(sorted(job.options.items())), []).append(job)
        for alike in by_options.values():
            self._predict(alike)

    def _encode(self, job: Job) -> bool:
        try:
            with recording() as notices:
                job.examples = encoded_by(self._predictor, job.inputs, job.options)
            job.warnings = [notice.getMessage() for notice in notices]
            for place, example in enumerate(job.examples):
                if (parts := len(sequences_of(example))) > (most := self._limits.max_inputs):
                    raise FinetuneError(
                        f"Input {place} has {parts} windows or texts, and may have {most} (--max-inputs). Split it."
                    )
        except FinetuneError as error:
            job.refusal = 422, str(error)
        except Exception as error:  # JSON can hold shapes that no codec expects
            job.refusal = (
                422,
                f"This model cannot read these inputs ({type(error).__name__}). See /info for their form.",
            )
        return job.refusal is None

    def _predict(self, jobs: list[Job]) -> None:
        examples = [example for job in jobs for example in job.examples]
        try:
            with recording():
                records = iter(answered_by(self._predictor, examples, jobs[0].options))
            for job in jobs:
                job.records = [next(records) for _ in job.examples]
            self._on_batch(len(examples))
        except Exception as error:
            if len(jobs) > 1:
                for job in jobs:
                    self._predict([job])
            elif isinstance(error, FinetuneError):
                jobs[0].refusal = 422, str(error)
            else:
                logger.warning("The model failed on a request (%s).", type(error).__name__)  # its words may hold texts
                jobs[0].refusal = 500, f"The model failed on this request: {error}"
