"""How long a task's rows are in tokens."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate

from finetune.errors import FinetuneError
from finetune.notices import Notices, report_truncation
from finetune.reading.storage import Rows, in_chunks
from finetune.schema import count_truncated, sequences_of
from finetune.tasks.model import TaskModel


@dataclass
class Lengths:
    """Of the sequences that the model would see, so after cutting or splitting."""

    task: TaskModel
    counts: Counter[int] = field(default_factory=Counter)
    examples: int = 0
    cut: int = 0

    def add(self, rows: Rows, purpose: str) -> None:
        """Encodes the rows, and so warns and refuses as training does."""
        notices, examples, cut = Notices(), 0, 0
        for chunk in in_chunks(rows):
            with notices.gathering():
                made = self.task.codec.encode(chunk)
            self.counts.update(len(sequence["input_ids"]) for example in made for sequence in sequences_of(example))
            examples, cut = examples + len(made), cut + count_truncated(made)
        notices.warn()
        if not examples:
            raise FinetuneError(f"No {purpose} row has anything to predict. Check the rows and --max-length.")
        report_truncation(cut, examples, purpose)
        self.examples, self.cut = self.examples + examples, self.cut + cut

    def summary(self) -> dict[str, int]:
        lengths = sorted(self.counts)
        running = list(accumulate(self.counts[length] for length in lengths))
        median, p95 = (lengths[bisect_left(running, share * running[-1])] for share in (0.5, 0.95))
        found = {"median": median, "p95": p95, "longest": lengths[-1], "limit": self.task.model.upstream.max_length}
        return found | {"examples": self.examples, "cut": self.cut}
