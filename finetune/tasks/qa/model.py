"""A span head on an upstream, and its export."""

from collections.abc import Mapping
from typing import Any

import torch

from finetune.data.batching import MicroBatch
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.reading.storage import Rows
from finetune.schema import Json, Row, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays
from finetune.tasks.export import Export, Loaded, Outputs, label_settings, tokens_in
from finetune.tasks.model import FileTask
from finetune.tasks.qa.codec import QACodec
from finetune.tasks.qa.spans import windowed
from heads.span import SpanHead

_USAGE = """\
import torch


@torch.no_grad()
def windows(question, context):
    \"\"\"For each window: its start and end logits, and its context tokens' positions and characters.\"\"\"
    inputs = tokenizer(question.strip(), context, return_offsets_mapping=True, verbose=False)
    parts, offsets = inputs.sequence_ids(), inputs.pop("offset_mapping"){appending}
    frame = [at for at, part in enumerate(parts) if part != 1]
    tokens, room = [at for at, part in enumerate(parts) if part == 1], {length} - len(frame)
    shared = min({overlap}, room * 3 // 4)
    for first in range(0, max(len(tokens) - shared, 1), room - shared):
        kept = sorted(frame + tokens[first : first + room])
        output = model(**{{name: torch.tensor([values])[:, kept] for name, values in inputs.items()}})
        inside = [(place, *offsets[at]) for place, at in enumerate(kept) if parts[at] == 1]
        yield output.start_logits[0].tolist(), output.end_logits[0].tolist(), inside


def predict(question, context):
    \"\"\"The span that is furthest above its window's no-answer position, or "" if that is not far enough.\"\"\"
    decoding, spans = model.config.decoding, []
    for starts, ends, inside in windows(question, context):
        visible = [(place, begin, end) for place, begin, end in inside if context[begin:end].strip()]
        spans += [
            (starts[first] + ends[last] - starts[{no_answer}] - ends[{no_answer}], context[begin:end].strip())
            for number, (first, begin, _) in enumerate(visible)
            for last, _, end in visible[number : number + decoding["max_answer_length"]]
            if last - first < decoding["max_answer_length"]
        ]
    margin, answer = max(spans, key=lambda span: span[0], default=(0, ""))
    return "" if decoding["abstains"] and margin < decoding["no_answer_threshold"] else answer"""
_APPENDING = """
    for name, values in inputs.items():  # an end token stands for "no answer"
        values.append(tokenizer.eos_token_id if name == "input_ids" else values[-1])
    parts.append(None)"""
_QUESTION = "a"


class QAExport(Export):
    """transformers has classes for it, but no pipeline."""

    pipeline_tag = "question-answering"
    checks_usage = True

    def settings(self) -> Json:
        head = self.head
        decoding = {name: getattr(head, name) for name in ("abstains", "max_answer_length")}
        decoding["no_answer_threshold"] = head.no_answer_threshold.item()
        return label_settings(["start", "end"]) | {"decoding": decoding}

    def usage(self) -> str:
        length, overlap, example = self.upstream.max_length, self.head.window_overlap, self._examples(["a"])[0]
        ids, no_answer = example["inputs"][0]["input_ids"], example["for_decoding"]["windows"][0].no_answer
        return _USAGE.format(
            length=length,
            overlap=length // 4 if overlap is None else overlap,
            appending=_APPENDING if len(ids) > len(self.upstream.tokenizer(_QUESTION, "a")["input_ids"]) else "",
            no_answer=no_answer and no_answer - len(ids),
        )

    def notes(self) -> list[str]:
        notes = [
            "transformers 5 has no pipeline for question answering; `predict` finds the answer. It leaves a question "
            f"whole, whereas the toolkit may cut one that fills over half of the {self.upstream.max_length} tokens."
        ]
        if self.head.abstains:
            notes.append(
                "There is no answer unless the best span's logits exceed those of the no-answer position by "
                f"{self.head.no_answer_threshold.item():.4g}. The class alone does not apply that; `predict` does."
            )
        return notes

    def ours(self) -> Outputs:
        examples = self._examples(self.texts())
        lengths = [len(window["input_ids"]) for example in examples for window in example["inputs"]]
        logits = self.output_for([{"inputs": example["inputs"]} for example in examples])
        return {"logits": torch.cat([each[:length] for each, length in zip(logits, lengths, strict=True)])}

    def theirs(self, loaded: Loaded) -> Outputs:
        windows = (each for context in self.texts() for each in loaded["windows"](_QUESTION, context))
        return {"logits": torch.cat([torch.tensor([starts, ends]).T for starts, ends, _ in windows])}

    def probes(self) -> list[Any]:
        return [(_QUESTION, context) for context in self.texts()]

    def output_axes(self) -> tuple[str, ...]:
        return "batch", "length"

    def traced(self, network: Any, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"logits": network.output(network.states(*tokens_in(inputs)))}

    def _examples(self, contexts: list[str]) -> list[Row]:
        upstream, questions = self.upstream, [_QUESTION] * len(contexts)
        return list(windowed(upstream.tokenizer, questions, contexts, upstream.max_length, self.head.window_overlap))


class QATask(FileTask):
    name = "qa"
    codec_class, export_class, head_class = QACodec, QAExport, SpanHead
    outputs_by_sequence = True
    options = ("window_overlap", "max_answer_length")

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        upstream = Upstream(settings.model, max_length=settings.max_length)
        head = SpanHead(
            upstream.hidden_size,
            abstains=any(not row["answers"] for row in rows),
            max_answer_length=settings.max_answer_length,
            window_overlap=settings.window_overlap,
        )
        return Model(upstream, head)

    def rules(self) -> Rules:
        return Rules(head_lr=1e-3, wanted_steps=2000, most_epochs=8)

    def targets(self, batch: MicroBatch) -> Arrays:
        targets = self.model.head.targets(batch.features)
        return [None] * batch.size if targets is None else self.outputs(targets, batch)
