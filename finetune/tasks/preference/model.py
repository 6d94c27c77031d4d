"""A decoder as for causal-lm, trained and scored against its own start."""

from pathlib import Path

from evaluators import Evaluator
from finetune.data.batching import Collator, MicroBatch
from finetune.data.inference import Output
from finetune.errors import FinetuneError
from finetune.model.pretrained import architecture_of
from finetune.model.sequential import Model
from finetune.model.upstream import adapter_of, pretrained_location
from finetune.objective import Objective
from finetune.reading.storage import Rows
from finetune.schema import Pairs, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.causal_lm.model import CausalLMExport, CausalLMTask
from finetune.tasks.codec import Codec, without
from finetune.tasks.preference.batches import PairBatcher, answer_scores
from finetune.tasks.preference.codec import PreferenceCodec
from finetune.tasks.preference.objective import Preferring
from finetune.tasks.preference.reference import Reference


class PreferenceExport(CausalLMExport):
    def __init__(self, model: Model, codec: Codec, may_be_stock: bool) -> None:
        super().__init__(model, codec, may_be_stock)
        if Path((described := model.metadata.get("reference", {})).get("name", "")).is_absolute():
            model.metadata["reference"] = without(described, "name")  # an export names no path


class PreferenceTask(CausalLMTask):
    name, kind = "preference", "causal-lm"
    codec_class, export_class = PreferenceCodec, PreferenceExport
    options = ("max_new_tokens", "chat_template", "preference_beta")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._batcher = PairBatcher(model, self.codec.encode)
        self._reference = Reference(model, self._batcher)

    @classmethod
    def fits(cls, model: Model) -> bool:
        return model.metadata.get("task") == cls.name and super().fits(model)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        if architecture_of(pretrained_location(str(settings.model), verify=False)) != "decoder":
            raise FinetuneError(
                f"The task preference is for decoder models, and {settings.model} is not one. Give a --model such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        model = super().build(settings, rows)
        model.metadata["preference_beta"] = settings.preference_beta
        return model

    def own_rules(self) -> Rules:
        # The model is good already and only needs a push. A higher rate, or many passes, spoil its texts.
        factor = 0.05 if adapter_of(self.model.upstream) is None else 0.2
        return Rules(lr_factor=factor, head_lr=None, batch_size=16, wanted_steps=120, fewest_epochs=1, most_epochs=3)

    def batcher(self, collate_fn: Collator | None = None) -> PairBatcher:
        if collate_fn is not None:
            raise FinetuneError("The task preference makes its own batches. Leave collate_fn= out.")
        return self._batcher

    def objective(self) -> Objective:
        return Preferring(self._batcher, self._reference, self._beta)

    def expect(self, data: object) -> None:
        self._reference.expect(data)

    def evaluators(self, given: object) -> dict[str, Evaluator]:
        found = super().evaluators(given)
        if any(each.needs != "decoded" for each in found.values()):
            raise FinetuneError(
                "An evaluator of the task preference takes the pairs' margins, not a loss or raw outputs. "
                "Leave --evaluator (evaluator=) out; --metric loss selects by the loss."
            )
        return found

    def decoded_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        margins = self._beta * self._reference.margins(answer_scores(output, batch), batch)
        return [(margin, "chosen") for margin in margins.tolist()]

    @property
    def _beta(self) -> float:
        return self.model.metadata.get("preference_beta", RunSettings.preference_beta)
