"""The commands of `finetune`, and their flags."""

from finetune.cli.flags import Parser, add_flags
from finetune.settings.generation import SamplingSettings
from finetune.settings.options import AdaptingSettings, JobSettings, ReadingSettings, TaskSettings, TrainingSettings
from finetune.settings.search_space import MAY_VARY
from finetune.settings.serving import KEY_VARIABLE, ServingSettings
from finetune.version import __version__

_OF_TRAIN = (JobSettings, ReadingSettings, TaskSettings, AdaptingSettings, TrainingSettings)
_FIRST_FOR_TRAIN = (
    *("model", "train", "output", "dev", "task", "text_column", "label_column"),
    *("epochs", "batch_size", "lr", "lora", "resume"),
)
_FIRST_FOR_SEARCH = ("model", "train", "output", "dev", "test", "time_limit", "lr", "epochs", "batch_size")
_FIRST_FOR_RESUME = ("epochs", "time_limit", "checkpoint", "allow_changes")
_MODELS = "a run, an export, a transformers model with a trained head, or an embedder (a folder or a hub name)"


def command_parser() -> Parser:
    parser = Parser(prog="finetune", description="Fine-tune a pretrained transformer on your file, and use it.")
    parser.add_argument("--version", action="version", version=f"finetune {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, usage: str) -> Parser:
        return commands.add_parser(name, help=purpose, description=purpose, usage=f"finetune {name} {usage} [options]")

    train = command("train", "train a model and save the best one", "--model M --train FILE --output DIR")
    resume = command("resume", "continue a run; options replace the saved ones", "DIR")
    resume.add_argument("folder", metavar="DIR", help="the run's folder, or the URL of its mirror")
    search = command(
        "search", "train with several settings and save the best model", "--model M --train FILE --output DIR"
    )
    search.description = (
        "Train with several settings and save the best model. An option of train may have several values "
        "(--epochs 2 4) or a range (--lr 1e-5..1e-3); repeat one that takes several anyway."
    )
    for each in (search, resume):
        each.add_argument(
            "--trials", type=int, metavar="N", help="the most trials of a search; with no --time-limit, 10"
        )
    for each, first in ((train, _FIRST_FOR_TRAIN), (resume, _FIRST_FOR_RESUME), (search, _FIRST_FOR_SEARCH)):
        add_flags(each, *_OF_TRAIN, first=first, lists=MAY_VARY if each is search else ())
        files = each.add_argument_group("Options from a file")
        files.add_argument("--config", metavar="FILE", help="a TOML file of these options; flags take precedence")

    inspect = command("inspect", "show what train would read from a file", "FILE")
    inspect.add_argument("data", nargs="+", metavar="FILE", help="files, a pattern, a folder or a hub name")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    of_job = ("model", "dev", "test", "task", "head", "fresh_head", "dev_fraction", "max_length")
    add_flags(inspect, JobSettings, only=(*of_job, "unlabelled", "teacher", "recipe"))
    add_flags(inspect, ReadingSettings, TaskSettings, AdaptingSettings)
    add_flags(inspect, TrainingSettings, only=("seed",))

    evaluate = command("evaluate", "score a saved model on a labelled file", "DIR FILE")
    evaluate.add_argument("--json", action="store_true", help="print one flat JSON object of scores")
    evaluate.add_argument(
        "--details", action="store_true", help="add each class's scores; in JSON, the confusion matrix too"
    )
    evaluate.add_argument(
        "--save-predictions", metavar="FILE", help="write each row with its prediction, as JSON Lines"
    )
    compare = command("compare", "score several models on a labelled file, and say which is better", "A B --data FILE")
    compare.add_argument("models", nargs="+", metavar="MODEL", help=f"two or more of: {_MODELS}")
    compare.add_argument("--data", nargs="+", required=True, metavar="FILE", help="labelled rows that none has seen")
    compare.add_argument("--metric", metavar="NAME", help="the score to compare; by default the first model's main one")
    compare.add_argument("--output", metavar="FILE", help="write the rows on which they differ: CSV, TSV or JSON Lines")
    compare.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    compare.add_argument("--json", action="store_true", help="print one JSON object")
    for each in (evaluate, compare):
        each.add_argument(
            "--count-unknown-labels", action="store_true", help="score a label that the model lacks as a mistake"
        )
        add_flags(each, JobSettings, only=("evaluator",))
    predict = command("predict", "print a JSON line for each row of a file", "DIR FILE")
    predict.add_argument("--top-k", type=int, metavar="K", help="add the K likeliest labels")
    predict.add_argument("--probabilities", action="store_true", help="add every label's probability")
    predict.add_argument("--max-new-tokens", type=int, metavar="N", help="tokens in the longest generated text")
    predict.add_argument("--embed-as", choices=["query", "document"], help="similarity: put that prompt before a text")
    predict.add_argument("--output", metavar="FILE", help="write CSV, TSV or JSON Lines, beside the input's columns")
    predict.add_argument("--format", choices=["label-studio"], help="write --output as pre-annotations to import")
    predict.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    add_flags(predict, SamplingSettings)
    for each in (evaluate, predict):
        each.add_argument("folder", metavar="DIR", help=_MODELS)
        each.add_argument("file", nargs="+", metavar="FILE", help="data like the training file; - is standard input")
        each.add_argument(
            "--min-precision", type=float, metavar="P", help="answer only where this share is right, such as 0.95"
        )
    serve = command("serve", "answer HTTP requests with a model", "MODEL")
    serve.add_argument("folder", metavar="MODEL", help=_MODELS)
    serve.epilog = f"If {KEY_VARIABLE} is set, requests must send it as a bearer token."
    add_flags(serve, ServingSettings)
    for each in (evaluate, predict, compare, serve):
        each.add_argument("--batch-size", type=int, metavar="N", help="examples at a time")
        each.add_argument("--precision", metavar="fp32|bf16|fp16|auto", help="by default fp32")
        each.add_argument("--device", metavar="NAME", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    for each in (evaluate, predict, serve):
        add_flags(each, TaskSettings, only=("query_prefix", "document_prefix"))
    for each in (evaluate, predict, compare):
        add_flags(each, ReadingSettings)

    export = command("export", "write a folder that loads without this toolkit", "DIR OUT")
    export.add_argument("folder", metavar="DIR", help="a run's folder or a saved model")
    export.add_argument("output", metavar="OUT", help="the folder to write")
    export.add_argument("--format", metavar="transformers|onnx", help="what loads it; by default transformers")
    export.add_argument("--int8", action="store_true", help="onnx: a quarter of the size, and faster")
    export.add_argument(
        "--data", nargs="+", metavar="FILE", help="rows to score --int8 or a 4-bit run on; by default the dev rows"
    )
    export.add_argument("--max-loss", type=float, metavar="X", help="the most of the main score that --int8 may lose")
    export.add_argument("--adapter", action="store_true", help="write a LoRA model as a peft adapter, not merged")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")
    for each in (evaluate, predict, compare, serve, export):
        each.add_argument("--head-name", metavar="NAME", help="which of the model's several heads")

    report = command("report", "write a run's report again, or one that compares several", "DIR...")
    report.add_argument("folders", nargs="+", metavar="DIR", help="runs, finished or not")
    report.add_argument("--output", metavar="FILE", help="by default DIR/report.html; for several, comparison.html")

    listing = command("list", "show the tasks, heads and evaluators that have a name", "")
    listing.add_argument("--json", action="store_true", help="print one JSON object")
    for each in (evaluate, predict, compare, serve, export, listing):
        each.add_argument("--plugin", action="append", metavar="FILE.py", help="a file with your own head or task")
    return parser
