"""A transformer under a head that transformers has no class for. It needs torch and transformers alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from transformers import modeling_outputs as outputs

Shape = dict[str, Any]
_ACTIVATIONS = {"tanh": nn.Tanh, "gelu": nn.GELU, "relu": nn.ReLU, None: nn.Identity}


class FinetunedConfig(transformers.PreTrainedConfig):
    """`body` holds the transformer's config, `head` the head's shape, and `reading` how a row becomes sequences."""

    model_type = "finetuned"


class FinetunedPreTrainedModel(transformers.PreTrainedModel):
    config_class = FinetunedConfig

    def __init__(self, config: FinetunedConfig) -> None:
        super().__init__(config)
        self.body: transformers.PreTrainedModel = None  # beside a peft adapter, the caller puts it here
        if config.has_body:
            # Funnel has two bodies, and needs a list of architectures to choose from.
            body_config = transformers.AutoConfig.for_model(**config.body | {"architectures": []})
            self.body = getattr(transformers, config.body_class).from_config(body_config)
        self.build(config.hidden_size, config.head)
        self.post_init()

    def build(self, width: int, head: Shape) -> None:
        self.output = nn.Linear(width, self.config.num_labels)

    def states(self, ids: Tensor, mask: Tensor | None, types: Tensor | None, marks: Tensor | None = None) -> Tensor:
        """`marks` is Longformer's and LED's `global_attention_mask`."""
        has_decoder = self.body.config.is_encoder_decoder and hasattr(self.body, "decoder")
        body = self.body.get_encoder() if has_decoder else self.body
        mask = torch.ones_like(ids) if mask is None else mask
        inputs = {"input_ids": ids, "attention_mask": mask}
        if self.config.uses_token_types and types is not None:
            inputs["token_type_ids"] = types
        if marks is None and (chosen := getattr(self.config, "global_attention", None)):
            marks = _global_tokens(ids, mask.bool(), chosen["separator"])
        if marks is not None:
            inputs["global_attention_mask"] = marks
        if not (alone := getattr(self.config, "rows_alone", None)):
            return body(**inputs)[0]
        _refuse_tracing()
        rows = []  # padding would change this transformer's outputs
        for row, real in enumerate(mask.bool()):
            length = int(real.sum())
            lacking = 0, max(alone["shortest"] - length, 0)
            fills = {name: self.config.pad_token_id if name == "input_ids" else 0 for name in inputs}
            found = body(**{name: pad(inputs[name][row, real], lacking, value=fills[name])[None] for name in inputs})
            rows.append(found[0][0, :length])
        return rows[0].new_zeros(*ids.shape, rows[0].shape[-1]).index_put((mask.bool(),), torch.cat(rows))

    def pooled(self, ids: Tensor, mask: Tensor, types: Tensor | None, marks: Tensor | None = None) -> Tensor:
        head, lengths, is_real = self.config.head, mask.sum(1), mask.bool()[..., None]
        states = self.states(ids, mask, types, marks).masked_fill(~is_real, 0)
        if head.get("body") in ("lstm", "gru"):
            states = _recur(self.rnn, states, lengths)
        if head.get("body") == "cnn":
            states = torch.cat([each(states.transpose(1, 2)) for each in self.filters], 1).transpose(1, 2).relu()
        if head["pooling"] == "first":
            return states[:, 0]
        if head["pooling"] == "last":
            return states.gather(1, (lengths - 1)[:, None, None].expand_as(states[:, :1]))[:, 0]
        if head["pooling"] == "max":
            return states.masked_fill(~is_real, -torch.inf).amax(1)
        return (states * _shares(states, is_real, self.query)).sum(1)


class FinetunedForSequenceClassification(FinetunedPreTrainedModel):
    def build(self, width: int, head: Shape) -> None:
        if head["body"] in ("lstm", "gru"):
            self.rnn, width = _rnn(width, head), 2 * head["body_size"]
        if head["body"] == "cnn":
            self.filters = nn.ModuleList(nn.Conv1d(width, head["body_size"], n, padding=n // 2) for n in (1, 3, 5))
            width = 3 * head["body_size"]
        self.query = nn.Parameter(torch.zeros(width)) if head["pooling"] == "attention" else None
        width = 1 if head["compares_pair"] else width * head["inputs"]
        self.dense = nn.Linear(width, head["dense_size"]) if head["dense_size"] else nn.Identity()
        self.activation = _ACTIVATIONS[head["activation"]]()
        width = head["dense_size"] or width
        self.norm = nn.Identity() if head["norm_eps"] is None else nn.LayerNorm(width, head["norm_eps"])
        super().build(width, head)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **more: Tensor,
    ) -> outputs.SequenceClassifierOutput:
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        types = torch.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        if self.config.reading is None:
            # Moves any padding to the right. ONNX has no stable sort.
            real, gaps = mask.long().cumsum(1), (mask == 0).long().cumsum(1)
            places = torch.where(mask == 0, real[:, -1:] + gaps, real) - 1
            given = input_ids, mask, types, more.get("global_attention_mask")
            pooled = self.pooled(*(each.scatter(1, places, each) for each in given if each is not None))
        else:
            _refuse_tracing()
            rows = zip(input_ids, mask.bool(), types, strict=True)
            pooled = torch.stack([self.read(ids[real], kinds[real]) for ids, real, kinds in rows])
        return outputs.SequenceClassifierOutput(logits=self.output(self.norm(self.activation(self.dense(pooled)))))

    def read(self, ids: Tensor, types: Tensor) -> Tensor:
        """One vector for an uncut row, whose texts are read apart or in windows."""
        reading, sides = self.config.reading, self.sides(ids, types)
        if reading["apart"]:
            before, after = map(ids.new_tensor, reading["single"])
            room = reading["max_length"] - len(before) - len(after)
            texts = [ids[side[-room:] if reading["cuts_left"] else side[:room]] for side in sides]
            vectors = self.pooled(*self.padded([torch.cat([before, text, after]) for text in texts]), None)
            is_compared = self.config.head["compares_pair"]
            return torch.cosine_similarity(vectors[:1], vectors[1:]) if is_compared else vectors.flatten()
        windows = _windows(len(ids), sides, reading["max_length"], reading["overlap"])
        padded, mask = self.padded([ids[window] for window in windows])
        vectors = self.pooled(padded, mask, pad_sequence([types[window] for window in windows], batch_first=True))
        if self.config.head["pooling"] == "max":
            return vectors.amax(0)
        return (mask.sum(1) / mask.sum()).to(vectors.dtype) @ vectors

    def sides(self, ids: Tensor, types: Tensor) -> list[list[int]]:
        """The positions of each text's own tokens."""
        reading = self.config.reading
        if reading["pair"] is None:
            return [list(range(len(reading["single"][0]), len(ids) - len(reading["single"][1]))), []]
        before, between, after = reading["pair"]
        start, end = len(before), len(ids) - len(after)
        if reading["typed_between"] is not None and types.any():
            border = int((types == 0).sum()) - reading["typed_between"]
        else:
            tokens, places = ids.tolist(), range(start, end - len(between) + 1) if between else ()
            border = next((at for at in places if tokens[at : at + len(between)] == between), -1)
        if border < 0:
            raise ValueError("This model takes pairs: tokenizer(text, text_pair, return_token_type_ids=True).")
        return [list(range(start, border)), list(range(border + len(between), end))]

    def padded(self, sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
        mask = pad_sequence([torch.ones_like(each) for each in sequences], batch_first=True)
        return pad_sequence(sequences, batch_first=True, padding_value=self.config.pad_token_id), mask


class FinetunedForMultipleChoice(FinetunedForSequenceClassification):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **more: object,
    ) -> outputs.MultipleChoiceModelOutput:
        """Each input is `[questions, choices, length]`."""
        given = more | {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        scored = super().forward(
            **{name: each.flatten(0, 1) for name, each in given.items() if isinstance(each, Tensor)}
        )
        return outputs.MultipleChoiceModelOutput(logits=scored.logits.view(input_ids.shape[:2]))


class FinetunedForTokenClassification(FinetunedPreTrainedModel):
    """A tag's logit is the score of the best whole sequence of tags that has it there, so argmax decodes exactly."""

    def build(self, width: int, head: Shape) -> None:
        tags = self.config.num_labels
        self.dense = nn.Identity() if head["activation"] is None else nn.Linear(width, width)
        self.activation = _ACTIVATIONS[head["activation"]]()
        self.norm = nn.Identity() if head["norm_eps"] is None else nn.LayerNorm(width, head["norm_eps"])
        self.rnn = None if head["body"] == "linear" else _rnn(width, head)
        super().build(width if self.rnn is None else 2 * head["body_size"], head)
        for name, shape in {"start": [tags], "step": [tags, tags], "end": [tags]}.items():
            self.register_buffer(name, torch.zeros(shape))
        # For each token id: 1 if it starts a word, 0 if it goes on with one, and -1 for special tokens.
        self.register_buffer("roles", torch.zeros(head["vocabulary"], dtype=torch.int64))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        word_positions: Sequence[Sequence[int]] | None = None,
        **more: Tensor,
    ) -> outputs.TokenClassifierOutput:
        """`word_positions` lists for each row the token that stands for each word. By default they are guessed."""
        _refuse_tracing()
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        states = self.states(input_ids, mask, None, more.get("global_attention_mask"))
        logits = states.new_zeros(*input_ids.shape, self.config.num_labels)
        for row, ids in enumerate(input_ids):
            roles = self.roles[ids].masked_fill(mask[row] == 0, -1)
            words = self.guess(roles) if word_positions is None else torch.as_tensor(word_positions[row]).to(ids)
            if len(words):
                inside = torch.arange(len(ids), device=ids.device)
                owners = torch.searchsorted(words, inside - 0.5 if self.config.head["reads_last"] else inside + 0.5)
                owners = (owners if self.config.head["reads_last"] else owners - 1).clamp(0, len(words) - 1)
                logits[row] = self.best_scores(self.emissions(states[row, words]))[owners]
        return outputs.TokenClassifierOutput(logits=logits)

    def guess(self, roles: Tensor) -> Tensor:
        tokens = (roles >= 0).nonzero()[:, 0]
        starts = roles[tokens] == 1
        starts[:1] = True
        return tokens[starts.roll(-1) if self.config.head["reads_last"] else starts]

    def emissions(self, words: Tensor) -> Tensor:
        words = self.norm(self.activation(self.dense(words)))
        return self.output(words if self.rnn is None else self.rnn(words)[0])

    def best_scores(self, emissions: Tensor) -> Tensor:
        """Viterbi's algorithm from both ends."""
        # On the host, since not every device has float64.
        scores, start, step, end = (each.cpu().double() for each in (emissions, self.start, self.step, self.end))
        ahead, behind = [start], [end]
        for early, late in zip(scores[:-1], scores.flip(0)[:-1], strict=True):
            ahead.append(((ahead[-1] + early)[:, None] + step).amax(0))
            behind.append((step + late + behind[-1]).amax(1))
        best = torch.stack(ahead) + scores + torch.stack(behind[::-1])
        return (best - best.max()).to(emissions.dtype).to(emissions.device)


class FinetunedForQuestionAnswering(FinetunedPreTrainedModel):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        **more: Tensor,
    ) -> outputs.QuestionAnsweringModelOutput:
        states = self.states(input_ids, attention_mask, token_type_ids, more.get("global_attention_mask"))
        starts, ends = self.output(states).unbind(-1)
        return outputs.QuestionAnsweringModelOutput(start_logits=starts, end_logits=ends)


class FinetunedModel(FinetunedPreTrainedModel):
    """The encoder's token states. For attention pooling they are weighted, so that their mean is its result."""

    def build(self, width: int, head: Shape) -> None:
        self.query = nn.Parameter(torch.zeros(width)) if head["pooling"] == "attention" else None

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None, **_: Tensor
    ) -> outputs.BaseModelOutput:
        states, is_real = self.states(input_ids, attention_mask, token_type_ids), attention_mask.bool()[..., None]
        weights = _shares(states, is_real, self.query) * is_real.sum(1, keepdim=True)
        return outputs.BaseModelOutput(last_hidden_state=states * weights)


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("A trace would keep the choices made for its sample. Use `finetune export --format onnx`.")


def _global_tokens(ids: Tensor, is_real: Tensor, separator: int | None) -> Tensor:
    """The first token, and those before the first separator."""
    is_global = is_real.cumsum(1) == 1
    if separator is not None:
        separators = ((ids == separator) & is_real).cumsum(1)
        is_global |= (separators == 0) & (separators[:, -1:] > 0)
    return (is_global & is_real).long()


def _rnn(width: int, head: Shape) -> nn.Module:
    kind = {"lstm": nn.LSTM, "gru": nn.GRU}[head["body"]]
    return kind(width, head["body_size"], batch_first=True, bidirectional=True)


def _recur(rnn: nn.Module, states: Tensor, lengths: Tensor) -> Tensor:
    packed = pack_padded_sequence(states, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=states.shape[1])[0]


def _shares(states: Tensor, is_real: Tensor, query: Tensor | None) -> Tensor:
    """Each token's part in the pooled vector; without a query, equal ones."""
    scores = torch.zeros_like(states[..., :1]) if query is None else states @ query[:, None]
    return scores.masked_fill(~is_real, -torch.inf).softmax(1)


def _windows(count: int, sides: list[list[int]], length: int, overlap: int | None) -> list[list[int]]:
    """A pair's short side is whole in every window. If both are long, they share the room and advance together."""

    def spans(places: list[int], size: int) -> list[list[int]]:
        if len(places) <= size:
            return [places]
        shared = size // 4 if overlap is None else overlap
        return [places[start : start + size] for start in range(0, len(places) - shared, size - shared)]

    if count <= length:
        return [list(range(count))]
    special, (short, long) = sorted(set(range(count)).difference(*sides)), sorted(sides, key=len)
    room = length - len(special)
    share = min(len(short), room // 2)
    both = spans(short, share), spans(long, room - share)
    total = max(map(len, both))
    return [sorted(special + [i for each in both for i in each[n * len(each) // total]]) for n in range(total)]
