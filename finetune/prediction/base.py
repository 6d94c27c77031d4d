"""What a model in use does, whatever computes it. Imports no torch."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np

from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.notices import Notices, logger, report_truncation
from finetune.prediction import label_studio
from finetune.prediction.evaluation import Evaluation, Request, Scoring, evaluated
from finetune.prediction.files import write_predictions, writing_output
from finetune.reading.earlier import reading_as_earlier
from finetune.reading.formats.beir import beir_folder
from finetune.reading.inputs import Input, absolute, names_in
from finetune.reading.reader import Reader
from finetune.reading.storage import Rows, in_chunks
from finetune.reading.unused import tell_of_unused_columns
from finetune.run_files import RUN_DESCRIPTION, read_object
from finetune.schema import Json, Record, Row, Scores, count_truncated
from finetune.scoring.calibration import least_score
from finetune.settings.generation import SamplingSettings
from finetune.settings.options import ReadingSettings
from finetune.tasks.codec import CalibratedCodec, Codec, without


class BasePredictor(ABC):
    _codec: Codec
    _task_name: str
    _takes_rows_as_they_are = False  # for a user's collator
    _began_earlier = False  # in release 0.1
    _name = ""  # of the folder that it was loaded from
    _trained_on: Sequence[str] = ()  # the files of its run

    def predict(self, inputs: Iterable[object], **options: object) -> list[Record]:
        """A record for each text, pair of texts or row, in order.

        A classifier's has `label` and `score`; `top_k=N` adds the N likeliest, `probabilities=True` all of them.
        `min_precision=0.95` withholds the answers that are not sure enough for that precision.
        A model that writes texts takes `max_new_tokens`, `temperature`, `top_p`, `seed` and `stop`.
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
        tasks = label_studio.PreAnnotations(self._task_name, self._codec.saved.get("columns", {}), version)
        with writing_output(path, overwrite) as file:
            given, rows = self._inputs(data, options)
            return tasks.write(self._predicted(rows, options, tasks.needs), given.tool, file)

    def rank(self, query: str, candidates: Iterable[str]) -> list[Record]:
        """The `index`, `text` and `score` of each candidate, the best first. An embedding model's is the cosine."""
        if self._task_name not in ("ranking", "similarity"):
            raise FinetuneError("rank needs a model for the task ranking or similarity. Use predict.")
        texts, ranks_pairs = list(candidates), self._task_name == "ranking"
        are_texts = not isinstance(candidates, Mapping) and all(isinstance(each, str) for each in (query, *texts))
        if isinstance(candidates, str) or not (are_texts or ranks_pairs):  # 0.1 ranked a dictionary's keys
            raise FinetuneError("rank takes a query and a list of candidates, each of which is one text.")
        if ranks_pairs:
            records = enumerate(self.predict([(query, text) for text in texts]))
        else:
            embedded = self.predict([query], embed_as="query") + self.predict(texts, embed_as="document")
            vectors = np.array([each["embedding"] for each in embedded])
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
            records = enumerate({"score": cosine} for cosine in (vectors[1:] @ vectors[0]).tolist())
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

    @abstractmethod
    def _decoded(self, examples: list, options: Json, notes_novelty: bool) -> list[Record]: ...

    @abstractmethod
    def _scoring(self, request: Request, data: object) -> AbstractContextManager[Scoring]: ...

    @abstractmethod
    def _reader(self) -> Reader: ...

    def _bases(self) -> list[str]:
        """The folders of models that it needs."""
        return []

    def _named(self, options: Json) -> Self:
        return self

    def _evaluated(self, data: object, request: Request, reading: Json) -> Evaluation:
        def score(rows: object) -> Evaluation:
            with self._scoring(request, rows) as scoring:
                return evaluated(scoring, rows, request)

        if request.min_precision is not None:
            self._encode([], {"min_precision": request.min_precision})  # refuses what the model cannot give
        are_names = names_in(data) and not self._takes_rows_as_they_are
        if isinstance(data, str | os.PathLike) or hasattr(data, "iloc") or are_names:
            for name in (name for name in names_in(data) or () if absolute(name) in self._trained_on):
                if beir_folder(name) != (Path(name), ""):  # of which the test split is taken
                    logger.warning("The model was trained on %s, so its scores there are too high.", name)
            return self._of_file(data, ReadingSettings.of(reading), score)
        if reading:
            raise FinetuneError(f"{', '.join(reading)}: these options are for files, but rows were given.")
        return score(data)

    def _of_file(self, data: object, settings: ReadingSettings, score: Callable[[object], Evaluation]) -> Evaluation:
        """A model of 0.1 may have learnt from a misread file, and can then only be scored on that reading."""

        def read() -> Rows:
            with self._reading() as (reader, known):
                reading = reader.read(given := Input(data, settings, "test"), known)
                tell_of_unused_columns(reader, given, reading, "scored")
                return reading.rows

        try:
            return score(read())
        except FinetuneError as error:
            if self._began_earlier:
                with suppress(FinetuneError), reading_as_earlier(True):
                    scores = score(read())
                    logger.warning("The file is read as by 0.1, which trained this model, since today: %s", error)
                    return scores
            raise

    def _guard(self, place: Path, option: str, data: object) -> None:
        destinations.guard(place, option, models=self._bases(), data=names_in(data) or ())

    def _encode(self, inputs: Sequence[object], options: Json) -> list:
        if options.get("top_k") is not None and options["top_k"] < 1:
            raise FinetuneError(f"--top-k (top_k=) must be at least 1, not {options['top_k']}.")
        codec = self._codec
        if options.get("min_precision") is not None and not isinstance(codec, CalibratedCodec):
            raise FinetuneError(
                "--min-precision (min_precision=) is for classification, multilabel, multiple choice and tagging, and "
                "this model is for none of them. Leave it out."
            )
        if unknown := [name for name in options if name not in codec.options]:
            raise FinetuneError(f"This model has no use for the option {', '.join(unknown)}.")
        SamplingSettings.among(options)  # refuses bad ones
        if options.get("min_precision") is not None:
            least_score(self._codec.saved.get("calibration"), options["min_precision"])
        if self._takes_rows_as_they_are or not inputs:
            return [item if isinstance(item, Mapping) else codec.as_row(item) for item in inputs]
        return codec.encode_inputs(inputs, **options)

    def _records(self, examples: list, options: Json) -> list[Record]:
        options, codec = dict(options), self._codec
        if (precision := options.pop("min_precision", None)) is None or not isinstance(codec, CalibratedCodec):
            return self._decoded(examples, options, notes_novelty=False)
        records = self._decoded(examples, options | codec.needs_to_withhold, notes_novelty=True)
        return [codec.withheld(record, example, precision) for record, example in zip(records, examples, strict=True)]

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
        reader = self._reader()
        try:
            yield reader, self._codec.saved.get("columns", {})
        except FinetuneError as error:
            raise FinetuneError(f"{error} The model is for the task {self._task_name}.") from None


def evaluation_of(predictor: BasePredictor, data: object, request: Request, reading: Json) -> Evaluation:
    """`evaluate`, with all that it found."""
    return predictor._named(reading)._evaluated(data, request, reading)


def encoded_by(predictor: BasePredictor, inputs: Sequence[object], options: Json) -> list:
    """The first half of `predict`: an example for each input. It refuses bad ones, and warns of no truncation."""
    return predictor._encode(inputs, options)


def answered_by(predictor: BasePredictor, examples: list, options: Json) -> list[Record]:
    """The second half. The examples may come from several calls of the first, with the same options."""
    return predictor._records(examples, options)


def codec_of(predictor: BasePredictor) -> Codec:
    return predictor._codec


def task_name_of(predictor: BasePredictor) -> str:
    """Empty for a user's own head."""
    return predictor._task_name


def note_origin(predictor: BasePredictor, folder: Path) -> None:
    predictor._name = folder.resolve().name
    predictor._trained_on = (read_object(folder / RUN_DESCRIPTION).get("command") or {}).get("train") or ()
