"""An encoder and a decoder."""

from collections.abc import Sequence

from evaluators import Evaluator
from evaluators.generation import GenerationEvaluator
from finetune.data.batching import MicroBatch
from finetune.data.inference import Decode, Output
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.reading.storage import Rows
from finetune.schema import Pairs, Row, Rules
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays
from finetune.tasks.seq2seq.codec import Seq2SeqCodec, TextsOrLoss
from finetune.tasks.shared.language.model import GeneratorExport, LanguageTask, own_examples

_LONGEST = 1024
_MEASURED_ROWS = 2000
_REWRITING = """\
def predict(text):
    inputs = tokenizer(text, truncation=True, return_token_type_ids=False, return_tensors="pt")
    ids = model.generate(**inputs)[0, 1:]
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()"""


class Seq2SeqExport(GeneratorExport):
    def usage(self) -> str:
        return _REWRITING

    def notes(self) -> list[str]:
        no_pipeline = "transformers 5 has no pipeline for sequence-to-sequence models; `predict` calls `generate`."
        return [*super().notes(), no_pipeline]


class Seq2SeqTask(LanguageTask):
    name = "seq2seq"
    codec_class, export_class = Seq2SeqCodec, Seq2SeqExport
    codec: Seq2SeqCodec
    options = ("max_new_tokens", "beams")

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        if settings.dev or settings.test or settings.dev_fraction != 0:
            _check_installed()
        model = cls.load_model(settings, _LONGEST)
        codec = cls(model).codec
        measured = rows[:: -(-len(rows) // _MEASURED_ROWS)]
        targets = codec.target_ids([text for row in measured for text in codec.texts_to_learn(row)[1:]])
        longest = min(max(map(len, targets)) * 5 // 4 + 1, codec.max_length - 2)
        model.metadata |= {"max_new_tokens": settings.max_new_tokens or longest, "beams": settings.beams}
        codec.new_tokens({})  # refuses a number that the model cannot take
        return model

    def own_rules(self) -> Rules:
        # The T5 family was pretrained with Adafactor, which leaves large weights that need a higher rate.
        is_t5 = "t5" in self.model.upstream.transformer.config.model_type
        return Rules(lr_factor=4.0 if is_t5 else 1.0, head_lr=None, batch_size=16, wanted_steps=2000)

    def pairs_for(self, evaluator: Evaluator) -> Decode:
        if not isinstance(evaluator, GenerationEvaluator):
            return super().pairs_for(evaluator)

        def pairs(output: Output, batch: MicroBatch) -> Pairs:
            if own_examples(batch):
                _check_installed()
                return self.decoded_pairs(output, batch)
            if isinstance(evaluator, TextsOrLoss):
                return [(None, None)] * batch.size
            raise FinetuneError(f"To score generated texts, give rows with {self.codec.row_keys}, and no collate_fn.")

        return pairs

    def ignores_output(self, batch: MicroBatch) -> bool:
        return bool(own_examples(batch))

    def decoded_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        if not (examples := own_examples(batch)):
            return self.raw_pairs(output, batch)
        return self.codec.pairs(self.write(examples), (), examples)

    def write(self, examples: Sequence[Row], **options: int) -> Arrays:
        if options.get("temperature"):  # equal sources each get a draw
            return self.generate(examples, self.codec.ends, options)
        sources = [tuple(example["input_ids"]) for example in examples]
        distinct, beams = dict(zip(sources, examples, strict=True)), self.model.metadata.get("beams", 1)
        written = dict(zip(distinct, self.generate([*distinct.values()], self.codec.ends, options, beams), strict=True))
        return [written[source] for source in sources]


def _check_installed() -> None:
    try:
        GenerationEvaluator.check_installed()
    except ImportError as error:
        raise FinetuneError(str(error)) from None
