"""The `finetune` command. Results go to stdout, all else to stderr. Heavy imports wait until they are needed."""

from __future__ import annotations

import errno
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from finetune import plugins
from finetune.cli.commands import command_parser
from finetune.cli.flags import read_config
from finetune.errors import FinetuneError, Paused
from finetune.runtime.ranks import is_main_process
from finetune.runtime.signals import pausing_at_once
from finetune.schema import Json
from finetune.settings.options import RunSettings
from finetune.settings.search_space import search_settings
from finetune.settings.serving import ServingSettings
from finetune.settings.times import LAUNCHED_AT
from finetune.shadowing import refuse_hidden_packages
from finetune.texts import printable
from finetune.tracking.logs import run_log

if TYPE_CHECKING:
    from finetune.prediction.predictor import Predictor

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(command_parser().parse_args(arguments))
    command = options.pop("command")
    launched_at = LAUNCHED_AT if arguments is None else None
    try:
        with run_log():
            if command != "inspect":
                refuse_hidden_packages()
            for path in options.pop("plugin", ()):
                plugins.import_file(path)
            if command in ("train", "resume", "search"):
                _train(command, options, launched_at)
            elif is_main_process():
                _COMMANDS[command](options)
            with _writing_results():
                sys.stdout.flush()
    except Paused as pause:
        if is_main_process():
            print(printable(str(pause)), file=sys.stderr)
        return Paused.exit_status
    except FinetuneError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "datasets"):
            raise
        print(
            f"Error: this needs {error.name}, which is not installed. An installation without it takes ONNX exports "
            "alone. Check the folder's path, or install finetune with all that it requires.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("Stopped. What was saved before is whole.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # such as `finetune predict ... | head`
        _discard_results()
        return _BROKEN_PIPE
    return 0


def _show(text: object) -> None:
    """Print a result. What the terminal would obey, or its encoding lacks, is written as an escape."""
    encoding = sys.stdout.encoding or "utf-8"
    with _writing_results():
        print(printable(str(text)).encode(encoding, "backslashreplace").decode(encoding))


def _on_one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n").replace("\t", "\\t")


@contextmanager
def _writing_results() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError) or (os.name == "nt" and error.errno == errno.EINVAL):
            raise BrokenPipeError from None
        _discard_results()
        raise FinetuneError(
            f"Cannot write the results to standard output: {error.strerror}. Make room, or send them elsewhere."
        ) from None


def _discard_results() -> None:
    """Or Python would try to write the rest as it exits, and report that too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _train(command: str, options: Json, launched_at: float | None) -> None:
    from finetune.runs import entry as runs

    folder = options.pop("folder", None)
    if "config" in options:
        options = read_config(options.pop("config")) | options
    if folder is not None:
        settings = runs.resumed_settings(folder, options)
    else:
        settings = search_settings(options) if command == "search" else RunSettings.of(options)
    with pausing_at_once():
        result = runs.start(settings, launched_at)
    if is_main_process():
        _print_scores(result.scores | {f"test/{name}": value for name, value in result.test_scores.items()})


def _inspect(options: Json) -> None:
    from finetune.reading.report import format_report
    from finetune.runs.inspection import inspect

    as_json = options.pop("json", False)
    report = inspect(**options)
    _show(json.dumps(report) if as_json else format_report(report))


def _evaluate(options: Json) -> None:
    from finetune.scores import numbers_of, strict_json

    as_json, with_details = options.pop("json", False), options.pop("details", False)
    scores = _load(options).evaluate(options.pop("file"), **options)
    if as_json:
        _show(strict_json(scores if with_details else numbers_of(scores)))
        return
    _print_scores(numbers_of(scores))
    if with_details and (classes := scores.get("per_class")):
        width = max(len("class"), *(len(_on_one_line(name)) for name in classes))
        _show(f"\n{'class':{width}}  precision  recall      f1  support")
        for name, each in classes.items():
            numbers = "{precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {support:7}".format(**each)
            _show(f"{_on_one_line(name):{width}}  {numbers}")


def _keep_few_kernels() -> None:
    # On a CPU, torch keeps a kernel for each of the last 1,024 shapes. Nearly every packed batch has a new one, and
    # the kernels, strewn among the freed activations, keep that memory from being used again.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")


def _predict(options: Json) -> None:
    _keep_few_kernels()
    if "output" in options:
        output = options["output"]
        count = _load(options).write(options.pop("file"), **options)
        print(printable(f"Wrote {count} predictions to {output}."), file=sys.stderr)
        return
    for name in options.keys() & {"overwrite", "format"}:
        raise FinetuneError(f"--{name} has no effect without --output. Give both, or neither.")
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    for record in _load(options).stream(options.pop("file"), **options):
        _show(json.dumps(record, ensure_ascii=not is_utf8))


def _compare(options: Json) -> None:
    from finetune.prediction.comparing import compare, format_comparison
    from finetune.scores import strict_json

    as_json = options.pop("json", False)
    result = compare(*options.pop("models"), **options)
    _show(strict_json(result) if as_json else "\n".join(map(_on_one_line, format_comparison(result))))


def _export(options: Json) -> None:
    from finetune.exporting import export

    export(**options)


def _serve(options: Json) -> None:
    from finetune.serving import serve

    _keep_few_kernels()
    own = {name: options.pop(name) for name in ServingSettings().part(ServingSettings) if name in options}
    serve(options.pop("folder"), ServingSettings.of(own), **options)


def _report(options: Json) -> None:
    from finetune.reports import report

    _show(report(*options.pop("folders"), **options))


def _list(options: Json) -> None:
    from finetune.cli.listing import format_listing, listing

    _show(json.dumps(listing()) if options.get("json") else format_listing(listing()))


def _load(options: Json) -> Predictor:
    from finetune.prediction.loading import load

    names = ("device", "batch_size", "precision", "head_name", "query_prefix", "document_prefix")
    return load(options.pop("folder"), **{name: options.pop(name) for name in names if name in options})


def _print_scores(scores: Mapping[str, float]) -> None:
    for name, value in scores.items():
        _show(f"{_on_one_line(name):{max(map(len, scores))}}  {value:{'d' if isinstance(value, int) else '.4f'}}")


_COMMANDS = {
    "inspect": _inspect,
    "evaluate": _evaluate,
    "predict": _predict,
    "compare": _compare,
    "export": _export,
    "serve": _serve,
    "report": _report,
    "list": _list,
}
