"""The `finetune` command. Results go to stdout, all else to stderr. Heavy imports wait until they are needed."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from finetune import plugins
from finetune.commands import command_parser
from finetune.errors import FinetuneError, Paused
from finetune.flags import read_config
from finetune.ranks import is_main_process
from finetune.settings import RunSettings
from finetune.shadowing import refuse_hidden_packages
from finetune.signals import pausing_at_once
from finetune.times import LAUNCHED_AT
from finetune.tracking.logs import run_log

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
            if command in ("train", "resume"):
                _train(options, launched_at)
            elif is_main_process():
                _COMMANDS[command](options)
    except Paused as pause:
        if is_main_process():
            print(pause, file=sys.stderr)
        return Paused.exit_status
    except FinetuneError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Stopped. What was saved before is whole.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # such as `finetune predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    return 0


def _train(options: dict[str, Any], launched_at: float | None) -> None:
    from finetune import runs

    folder = options.pop("folder", None)
    if "config" in options:
        options = read_config(options.pop("config")) | options
    settings = RunSettings.of(options) if folder is None else runs.resumed_settings(folder, options)
    with pausing_at_once():
        result = runs.run(settings, launched_at)
    if is_main_process():
        _print_scores(result.scores | {f"test/{name}": value for name, value in result.test_scores.items()})


def _inspect(options: dict[str, Any]) -> None:
    from finetune.inspection import inspect
    from finetune.reading.report import format_report

    as_json = options.pop("json", False)
    report = inspect(**options)
    text = json.dumps(report) if as_json else format_report(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _evaluate(options: dict[str, Any]) -> None:
    from finetune.tracking.metrics_file import strict_json
    from finetune.training.scoring import numbers_of

    as_json, with_details = options.pop("json", False), options.pop("details", False)
    scores = _load(options).evaluate(options.pop("file"), **options)
    if as_json:
        print(strict_json(scores if with_details else numbers_of(scores)))
        return
    _print_scores(numbers_of(scores))
    if with_details and (classes := scores.get("per_class")):
        width = max(len("class"), *map(len, classes))
        print(f"\n{'class':{width}}  precision  recall      f1  support")
        for name, each in classes.items():
            print(f"{name:{width}}  " + "{precision:9.4f}  {recall:6.4f}  {f1:6.4f}  {support:7}".format(**each))


def _predict(options: dict[str, Any]) -> None:
    if "output" in options:
        output = options["output"]
        count = _load(options).write(options.pop("file"), **options)
        print(f"Wrote {count} predictions to {output}.", file=sys.stderr)
        return
    if "overwrite" in options:
        raise FinetuneError("--overwrite has no effect without --output. Give both, or neither.")
    is_utf8 = (sys.stdout.encoding or "").lower() == "utf-8"
    for record in _load(options).stream(options.pop("file"), **options):
        # Half of an emoji cannot be written as UTF-8, but its escape is valid JSON.
        print(json.dumps(record, ensure_ascii=not is_utf8).encode(errors="backslashreplace").decode())
    sys.stdout.flush()


def _export(options: dict[str, Any]) -> None:
    from finetune.exporting import export

    export(**options)


def _report(options: dict[str, Any]) -> None:
    from finetune.reports import report

    print(report(*options.pop("folders"), **options))


def _list(options: dict[str, Any]) -> None:
    from finetune.listing import format_listing, listing

    print(json.dumps(listing()) if options.get("json") else format_listing(listing()))


def _load(options: dict[str, Any]) -> Any:
    from finetune.predictor import load

    return load(
        options.pop("folder"),
        **{name: options.pop(name) for name in ("device", "batch_size", "precision", "head_name") if name in options},
    )


def _print_scores(scores: Mapping[str, float]) -> None:
    for name, value in scores.items():
        print(f"{name:{max(map(len, scores))}}  {value:{'d' if isinstance(value, int) else '.4f'}}")


_COMMANDS = {
    "inspect": _inspect,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "report": _report,
    "list": _list,
}
