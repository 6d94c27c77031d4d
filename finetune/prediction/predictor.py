"""A model in use."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from finetune.data.batching import Collator, MicroBatch
from finetune.data.inference import plan_batches
from finetune.data.sources import report_truncation
from finetune.errors import FinetuneError, brief
from finetune.files import destinations
from finetune.model.adapters.origins import local_bases
from finetune.model.fast.execution import evaluating
from finetune.model.sequential import Model, one_branch
from finetune.model.upstream import Upstream, adapters_of, fast_layers, paths_of
from finetune.notices import Notices, logger
from finetune.prediction import label_studio
from finetune.prediction.evaluation import Evaluation, Request, evaluated
from finetune.prediction.files import write_predictions, writing_output
from finetune.prediction.opening import open_model
from finetune.prediction.published import with_label_names
from finetune.reading.earlier import reading_as_earlier
from finetune.reading.inputs import Input, absolute, names_in
from finetune.reading.reader import Reader
from finetune.reading.storage import Rows, in_chunks
from finetune.run_files import RUN_DESCRIPTION, read_object
from finetune.runtime.precision import Precision, automatic_precision
from finetune.runtime.processes import Runtime, choose_device
from finetune.schema import Json, Record, Row, Scores, count_truncated
from finetune.scoring.calibration import least_score
from finetune.scoring.scorers import Conditions
from finetune.settings.options import ReadingSettings, TrainingSettings
from finetune.tasks.choosing import spec_named, task_of
from finetune.tasks.codec import CalibratedCodec, without
from finetune.tasks.model import FileTask
from heads import EmptyHeads

_LABEL_KEYS = ("label", "labels")


class Predictor:
    """Predicts and scores on the model's device. One that `load` returns may serve several threads.

    In fp32 a result does not depend on its batch beyond the sixth digit; half `precision` is faster on a GPU.
    """

    _name = ""  # of the folder that it was loaded from
    _trained_on: Sequence[str] = ()  # the files of its run

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        collate_fn: Collator | None = None,
        precision: str = "fp32",
        head_name: str | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FinetuneError(f"--batch-size (batch_size=) must be at least 1, not {batch_size}.")
        self.model = model = one_branch(model, head_name)
        self._task = task = task_of(model)
        self._batch_size = batch_size or task.rules().batch_size
        self._batcher, self._collate_fn = task.batcher(collate_fn), collate_fn
        device, name = next(model.parameters()).device, TrainingSettings.of({"precision": precision}).precision
        width = model.upstream.hidden_size if isinstance(model.upstream, Upstream) else 0
        self._precision = Precision(automatic_precision(device, width) if name == "auto" else name, device)
        for adapter in adapters_of(model) if device.type == "cpu" and self._precision.half_type is None else ():
            adapter.widen()
        if isinstance(model.upstream, Upstream):
            model.upstream.choose_path()  # now, so that threads never race to do it
            if self._precision.half_type is not None and device.type == "cuda":
                paths_of(model.upstream).use_flash(self._precision.half_type)

    def predict(self, inputs: Iterable[object], **options: object) -> list[Record]:
        """A record for each text, pair of texts or row, in order.

        A classifier's has `label` and `score`; `top_k=N` adds the N likeliest, `probabilities=True` all of them.
        `min_precision=0.95` withholds the answers that are not sure enough for that precision.
        """
        if isinstance(inputs, str | os.PathLike | Mapping):
            raise FinetuneError("predict takes a list. For one text, pass [text]; for a file, use predict_file.")
        if hasattr(inputs, "iloc") and hasattr(inputs, "columns"):
            return self.predict_file(inputs, **options)
        examples = self._encode(list(inputs), options)
        report_truncation(count_truncated(examples), len(examples), "input")
        return self._records(examples, options)

    def predict_file(self, data: object, **options: object) -> list[Record]:
        """A record for each row of a file or a table. Takes the options of `predict` and those for reading files."""
        return list(self.stream(data, **options))

    def stream(self, data: object, **options: object) -> Iterator[Record]:
        """As `predict_file`, but one record at a time, in bounded memory."""
        return (record for _, record in self._named(options)._beside_rows(data, options))

    def write(
        self,
        data: object,
        output: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        format: str | None = None,
        **options: object,
    ) -> int:
        """As `stream`, into a CSV, TSV or JSON Lines file beside the input's own columns. Returns the count.

        With `format="label-studio"` it is a JSON file of pre-annotations.
        """
        self._guard(path := Path(output), "--output (output=)", data)
        self = self._named(options)
        if format is None:
            return write_predictions(self._beside_rows(data, options), path, overwrite)
        label_studio.check_request(format, path, options)
        version = f"finetune {self._name}".strip()
        tasks = label_studio.PreAnnotations(self._task.name, self.model.metadata.get("columns", {}), version)
        with writing_output(path, overwrite) as file:
            given, rows = self._inputs(data, options)
            return tasks.write(self._predicted(rows, options, tasks.needs), given.tool, file)

    def rank(self, query: str, candidates: Iterable[str]) -> list[Record]:
        """For a ranking model: the `index`, `text` and `score` of each candidate, the best first."""
        if self._task.name != "ranking":
            raise FinetuneError("rank needs a model that was trained with the task ranking. Use predict.")
        if isinstance(candidates, str):
            raise FinetuneError("rank takes a query and a list of candidates.")
        texts = list(candidates)
        records = enumerate(self.predict([(query, text) for text in texts]))
        return sorted(({"index": i, "text": texts[i], **each} for i, each in records), key=lambda each: -each["score"])

    def evaluate(
        self,
        data: object,
        evaluator: object = None,
        *,
        save_predictions: str | os.PathLike[str] | None = None,
        count_unknown_labels: bool = False,
        min_precision: float | None = None,
        **reading: object,
    ) -> Scores:
        """The scores and details of a file or of rows. `save_predictions` names a JSON Lines file to write.

        A label that the model lacks is an error, or with `count_unknown_labels` a mistake that adds nothing to `loss`.
        `min_precision` adds the `precision` and `coverage` of the answers that `predict` would then give.
        """
        if save_predictions is not None:
            if os.path.lexists(save_predictions):
                raise FinetuneError(f"{save_predictions} exists already. Give --save-predictions a new file.")
            self._guard(Path(save_predictions), "--save-predictions", ())  # a new file is none of the data
        path = None if save_predictions is None else Path(save_predictions)
        return evaluation_of(self, data, Request(evaluator, path, count_unknown_labels, min_precision), reading).scores

    def _named(self, options: Json) -> "Predictor":
        """A copy, if `label_names` names the labels of a model that has none: other threads may be using this one."""
        if (model := with_label_names(self.model, options)) is self.model:
            return self
        named = copy.copy(self)
        named.model, named._task = model, task_of(model)
        named._batcher = named._task.batcher(self._collate_fn)
        return named

    def _evaluated(self, data: object, request: Request, reading: Json) -> Evaluation:
        if request.min_precision is not None:
            self._encode([], {"min_precision": request.min_precision})  # refuses what the model cannot give
        runtime = Runtime(str(next(self.model.parameters()).device), alone=True)
        conditions = Conditions(runtime, self._batch_size, self._precision.autocast)
        score = partial(evaluated, self._task, collate_fn=self._collate_fn, conditions=conditions, request=request)
        # For a user's collator, a list of strings is rows.
        if isinstance(data, str | os.PathLike) or hasattr(data, "iloc") or (names_in(data) and not self._collate_fn):
            for name in (name for name in names_in(data) or () if absolute(name) in self._trained_on):
                logger.warning("The model was trained on %s, so its scores there are too high.", name)
            return self._of_file(data, ReadingSettings.of(reading), score)
        if reading:
            raise FinetuneError(f"{', '.join(reading)}: these options are for files, but rows were given.")
        return score(data)

    def _of_file(self, data: object, settings: ReadingSettings, score: Callable[[object], Evaluation]) -> Evaluation:
        """A model of 0.1 may have learnt from a misread file, and can then only be scored on that reading."""

        def read() -> Rows:
            with self._reading() as (reader, known):
                return reader.read(Input(data, settings, "test"), known).rows

        try:
            return score(read())
        except FinetuneError as error:
            if any(isinstance(each, Upstream) and each.earlier_encoding for each in self.model.modules()):
                with suppress(FinetuneError), reading_as_earlier(True):
                    scores = score(read())
                    logger.warning("The file is read as by 0.1, which trained this model, since today: %s", error)
                    return scores
            raise

    def _guard(self, place: Path, option: str, data: object) -> None:
        bases = [base for adapter in adapters_of(self.model) for base in local_bases(adapter.origin.name)]
        source = getattr(getattr(self.model.upstream, "transformer", None), "name_or_path", None)
        destinations.guard(place, option, models=[*bases, source] if source else bases, data=names_in(data) or ())

    def _encode(self, inputs: Sequence[object], options: Json) -> list:
        if options.get("top_k") is not None and options["top_k"] < 1:
            raise FinetuneError(f"--top-k (top_k=) must be at least 1, not {options['top_k']}.")
        codec = self._task.codec
        if options.get("min_precision") is not None and not isinstance(codec, CalibratedCodec):
            raise FinetuneError(
                "--min-precision (min_precision=) is for classification, multilabel, multiple choice and tagging, and "
                "this model is for none of them. Leave it out."
            )
        if unknown := [name for name in options if name not in codec.options]:
            raise FinetuneError(f"This model has no use for the option {', '.join(unknown)}.")
        if options.get("min_precision") is not None:
            least_score(self.model.metadata.get("calibration"), options["min_precision"])
        if self._collate_fn is not None or not inputs:
            return [item if isinstance(item, Mapping) else codec.as_row(item) for item in inputs]
        return codec.encode_inputs(inputs, **options)

    def _collate(self, examples: list) -> MicroBatch:
        """A user's collator gets labels only if it fails without them: the rows' own, or else stand-ins."""
        if self._collate_fn is None or not all(isinstance(row, Mapping) for row in examples):
            return self._batcher.collate(examples)
        try:
            return self._batcher.collate(list(map(self._task.codec.as_row, examples)))
        except Exception as error:
            key = "labels" if isinstance(error, KeyError) and error.args == ("labels",) else "label"
        is_bare = [row.keys().isdisjoint(_LABEL_KEYS) for row in examples]
        try:
            batch = self._batcher.collate(
                [{**row, key: 0} if bare else {**row} for row, bare in zip(examples, is_bare, strict=True)]
            )
        except Exception as error:
            if not any(is_bare):
                raise
            raise FinetuneError(
                f"The collator fails on rows without labels ({brief(error)}). If it needs them, give each row one "
                "of the usual form; it has no effect on the prediction."
            ) from error
        if isinstance(self.model.upstream, Upstream) and isinstance(batch.features, MutableMapping):
            for name in _LABEL_KEYS if isinstance(self.model.head, EmptyHeads) else ():  # they may be out of range
                batch.features.pop(name, None)
        return batch

    def _records(self, examples: list, options: Json) -> list[Record]:
        records: dict[int, Record] = {}
        options, task, codec = dict(options), self._task, self._task.codec
        with evaluating(self.model), fast_layers(self.model), self._precision.autocast(), ExitStack() as stack:
            if (precision := options.pop("min_precision", None)) is not None and isinstance(codec, CalibratedCodec):
                options, task = options | codec.needs_to_withhold, copy.copy(task)  # other threads may be using it
                stack.enter_context(nullcontext() if self._collate_fn else task.noting_novelty())
            for positions in plan_batches(examples, self._batch_size):
                batch = self._collate([examples[i] for i in positions])
                found = task.predict(batch, self._batcher, **options)
                records.update(zip(positions, found, strict=True))
        if precision is not None and isinstance(codec, CalibratedCodec):
            return [codec.withheld(records[i], example, precision) for i, example in enumerate(examples)]
        return [records[i] for i in range(len(examples))]

    def _beside_rows(self, data: object, options: Json) -> Iterator[tuple[Row, Record]]:
        yield from self._predicted(self._inputs(data, options)[1], options, {})

    def _predicted(self, inputs: Iterable[Row], options: Json, more: Json) -> Iterator[tuple[Row, Record]]:
        """`more` are options for decoding that the user did not give."""
        notices, truncated, count, withheld = Notices(), 0, 0, Counter[str | None]()
        for rows in in_chunks(inputs):
            with notices.gathering():
                examples = self._encode([without(row, "cells") for row in rows], options)
            truncated, count = truncated + count_truncated(examples), count + len(examples)
            records = self._records(examples, options | more)
            withheld.update(each["withheld"] for each in records if options.get("min_precision") is not None)
            yield from zip(rows, records, strict=True)
        if withheld:
            counts = (withheld[why] for why in (None, "unsure", "unfamiliar"))
            logger.info("Of %d rows, %d are answered in full, %d unsure and %d unfamiliar.", count, *counts)
        notices.warn()
        report_truncation(truncated, count, "input")

    def _inputs(self, data: object, options: Json) -> tuple[Input, Iterator[Row]]:
        """Takes those of `options` that are for reading."""
        reading = {name: options.pop(name) for name in ReadingSettings().part(ReadingSettings) if name in options}
        settings = ReadingSettings.of(reading)
        with self._reading() as (reader, known):
            rows = reader.inputs(given := Input(data, settings, "test", labelled=False), known)

        def explained() -> Iterator[Row]:
            with self._reading():
                yield from rows

        return given, explained()

    @contextmanager
    def _reading(self) -> Iterator[tuple[Reader, Json]]:
        """The task's reader and what training decided. A file that it refuses may be meant for another model."""
        if not isinstance(self._task, FileTask):
            raise FinetuneError("This model has a head of its own, so no way to read a file is known. Pass rows.")
        try:
            yield spec_named(self._task.name).reader, self.model.metadata.get("columns", {})
        except FinetuneError as error:
            raise FinetuneError(f"{error} The model is for the task {self._task.name}.") from None


def evaluation_of(predictor: Predictor, data: object, request: Request, reading: Json) -> Evaluation:
    """`Predictor.evaluate`, with all that it found."""
    return predictor._named(reading)._evaluated(data, request, reading)


def load(
    folder: str | os.PathLike[str],
    *,
    parts: Iterable[object] = (),
    device: str | None = None,
    batch_size: int | None = None,
    precision: str = "fp32",
    head_name: str | None = None,
) -> Predictor:
    """Open the best model of a run, a saved model, an export, or a transformers model with a trained head.

    `parts` holds your own classes, as for `Model.load`. `head_name` chooses one of several heads.
    """
    chosen = choose_device(device)
    model = open_model(os.fspath(folder), parts).to(chosen)
    predictor = Predictor(model, batch_size=batch_size, precision=precision, head_name=head_name)
    predictor._name = Path(folder).resolve().name
    predictor._trained_on = (read_object(Path(folder, RUN_DESCRIPTION)).get("command") or {}).get("train") or ()
    return predictor
