"""Tasks and heads that users write."""

from typing import ClassVar

from finetune import plugins
from finetune.data.batching import MicroBatch
from finetune.data.inference import Output
from finetune.errors import FinetuneError, brief
from finetune.model.sequential import Model
from finetune.model.stock.trained_heads import rebuilt
from finetune.model.upstream import Upstream
from finetune.reading.storage import Rows
from finetune.schema import Pairs
from finetune.settings.options import RunSettings
from finetune.tasks.export import WholeExport
from finetune.tasks.model import FileTask
from finetune.tasks.own.codec import OwnCodec
from finetune.tasks.own.reader import TableReader
from finetune.tasks.own.task import Task
from finetune.tasks.spec import BUILT_IN, TaskSpec

_READS = ("classification", "multilabel", "regression", "table")


class OwnTask(FileTask):
    """What the engine needs of a task, for a user's."""

    given: ClassVar[type[Task]]
    codec_class, export_class, head_class = OwnCodec, WholeExport, object
    codec: OwnCodec
    trains_on_hold_out = False  # nothing is known of how it overfits

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.codec.given = self.given(model.head)

    def decoded_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        return self.codec.pairs(self.outputs(output, batch), (), batch.examples or ())

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        upstream = Upstream(settings.model, max_length=settings.max_length)
        shown = [row["fields"] for row in rows] if cls.given.reads == "table" else rows
        model = Model(upstream, cls.given.make_head(upstream.hidden_size, shown))
        model.metadata["task_is_plugin"] = True
        return model


def own_spec(name: str) -> TaskSpec:
    given = plugins.find("task", name, BUILT_IN)
    if not (isinstance(given, type) and issubclass(given, Task)):
        raise FinetuneError(f"The task {name} is not a subclass of finetune.Task. Make it one.")
    if given.__abstractmethods__:
        raise FinetuneError(f"The task {name} lacks {' and '.join(sorted(given.__abstractmethods__))}. Write that.")
    if given.reads not in _READS:
        raise FinetuneError(f"The task {name} reads {given.reads!r}. Set reads to one of: {', '.join(_READS)}.")
    name = str(plugins.name_for("task", given)) if ":" in name else name
    if plugins.means_built_in(name):
        raise FinetuneError(f"{name} is the name of a built-in task. Give {given.__name__} another name.")
    spec = TaskSpec(name, "")
    spec.reader = TableReader() if given.reads == "table" else BUILT_IN[given.reads].reader
    members = {"name": name, "given": given, "outputs_by_sequence": given.output_per_text}
    spec.codec, spec.task = OwnCodec, type(given.__name__, (OwnTask,), members)
    return spec


def use_own_head(model: Model, name: str) -> None:
    """In the place of the task's head, with its settings and its starting weights."""
    given, usual = plugins.find("head", name), model.head
    if not (isinstance(given, type) and issubclass(given, type(usual))):
        raise FinetuneError(
            f"--head {name} must be a subclass of this task's {type(usual).__name__}. "
            "A head of another kind needs a finetune.Task, or a Model from parts."
        )
    try:
        model[-1] = rebuilt(usual, given, usual.get_config())
    except TypeError as error:
        raise FinetuneError(
            f"--head {name} must take the arguments of {type(usual).__name__} ({brief(error)}). Give it **options."
        ) from error
