"""Generating for a batch what each of its prompts would give alone."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from secrets import randbits
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, TopPLogitsWarper

from finetune.model import own_head
from finetune.model.fast import execution
from finetune.model.pretrained import quiet_transformers
from finetune.notices import logger
from finetune.runtime.randomness import derive_seed
from finetune.schema import Tokenizer
from finetune.settings.generation import SamplingSettings

_PROBE_LENGTHS = (7, 12)
_COLDEST = 1e-6

_bears_batches: WeakKeyDictionary[PreTrainedModel, bool] = WeakKeyDictionary()


def end_tokens(model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
    """The ids that end a text; the first is the one to learn."""
    configured = model.generation_config.eos_token_id
    candidates = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return [token for token in dict.fromkeys(candidates) if token is not None]


def generate(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    ends: Sequence[int],
    beams: int = 1,
    sampling: SamplingSettings | None = None,
    stops: Sequence[Callable[[list[int]], bool]] = (),
) -> list[list[int]]:
    """The new tokens for each prompt, up to the first of `ends`. The caller sets the mode.

    `stops` tell for each prompt whether its new tokens are enough. Filler may follow those.
    """
    if len(prompts) > 1 and not _may_batch(model, prompts[0], ends):
        alone = ((prompts[row : row + 1], stops[row : row + 1]) for row in range(len(prompts)))
        return [generate(model, prompt, max_new_tokens, ends, beams, sampling, stop)[0] for prompt, stop in alone]
    start, options = 1 if model.config.is_encoder_decoder else max(map(len, prompts)), dict[str, Any]()
    if sampling and sampling.temperature:
        beams, options["logits_processor"] = 1, [_Draws(sampling, prompts, model.device)]
    if stops and beams == 1:  # a beam that has stopped may yet lose to another
        options["stopping_criteria"] = [partial(_have_stopped, stops, start)]
    output = _generate(model, prompts, max_new_tokens, ends, beams, return_dict_in_generate=False, **options)
    rows = output[:, start:].tolist()
    return [row[: next((place for place, token in enumerate(row) if token in ends), len(row))] for row in rows]


class _Draws:
    """Under Gumbel noise, the highest score is a draw from the softmax. Each row has a generator of its own."""

    def __init__(self, sampling: SamplingSettings, prompts: Sequence[Sequence[int]], device: torch.device) -> None:
        self._temperature, self._top_p = max(sampling.temperature or 0, _COLDEST), sampling.top_p or 1
        seeds = (randbits(63) if sampling.seed is None else derive_seed(sampling.seed, *each) for each in prompts)
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, ids: Any, scores: Any) -> Tensor:
        scores = scores / self._temperature
        if self._top_p < 1:
            scores = TopPLogitsWarper(self._top_p)(ids, scores)
        noise = torch.stack([torch.empty_like(scores[0]).exponential_(generator=each) for each in self._generators])
        return scores - noise.clamp_(min=torch.finfo(noise.dtype).tiny).log_()


def _have_stopped(stops: Sequence[Callable[[list[int]], bool]], start: int, ids: Tensor, scores: object) -> Tensor:
    found = [stop(new) for stop, new in zip(stops, ids[:, start:].tolist(), strict=True)]
    return torch.tensor(found, device=ids.device)


def _may_batch(model: PreTrainedModel, prompt: Sequence[int], ends: Sequence[int]) -> bool:
    """Some recurrent models ignore the mask, and some decoders count positions from the start of the padding."""
    if model not in _bears_batches:
        probe = [list(islice(cycle(prompt), length)) for length in _PROBE_LENGTHS]
        with execution.probing(model):
            alone, padded = (
                _generate(model, rows, 2, ends, 1, return_dict_in_generate=True, output_logits=True).logits
                for rows in (probe[:1], probe)
            )
        steps = zip(padded, alone, strict=False)
        _bears_batches[model] = all(execution.is_close(model, found[0], expected[0]) for found, expected in steps)
        if not _bears_batches[model]:
            logger.info("%s writes for one prompt at a time: a batch would change its texts.", type(model).__name__)
    return _bears_batches[model]


def _generate(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    ends: Sequence[int],
    beams: int,
    **options: Any,
) -> Any:
    has_encoder = model.config.is_encoder_decoder
    if own_head.has_router_loss(model):  # which transformers would compute for each new token, and fail
        options["output_router_logits"] = False
    filler = getattr(model.config, "pad_token_id", None)
    filler = ends[0] if filler is None else filler
    width = max(map(len, prompts))
    ids = torch.full((len(prompts), width), filler)
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        # A decoder goes on from its last position, so its padding is on the left.
        place = slice(len(prompt)) if has_encoder else slice(width - len(prompt), width)
        ids[row, place], mask[row, place] = torch.tensor(prompt), 1
    with quiet_transformers(hide_progress=False):
        return model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=max_new_tokens,
            num_beams=beams,
            eos_token_id=list(ends),
            pad_token_id=filler,
            use_cache=can_cache(model.config),
            # A model's stored settings suit what it did before, and its penalties would count the padding.
            do_sample=False,
            min_length=0,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            num_return_sequences=1,
            **options,
        )


def can_cache(config: PreTrainedConfig) -> bool:
    """transformers sizes a T5's cache by its encoder, and fails where the decoder is deeper."""
    return (getattr(config, "num_decoder_layers", None) or 0) <= getattr(config, "num_layers", float("inf"))
