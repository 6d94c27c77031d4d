"""A pretrained transformer with its tokenizer."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.errors import FinetuneError
from finetune.model import collation, global_attention, loading, own_head, pretrained, vocabulary
from finetune.model.adapters import half_layers, origins
from finetune.model.adapters.brought_adapter import BroughtAdapter, has_adapters, unwrapped
from finetune.model.adapters.lora import Adapter, keep_only_frozen_matrices_half
from finetune.model.fast import execution
from finetune.model.fast.paths import Paths
from finetune.model.folders import module_folders, storage_errors, verified_config
from finetune.model.recomputing import outermost
from finetune.model.text.markers import markers_of
from finetune.model.text.tokenization import tokenize_rows
from finetune.notices import logger
from finetune.runtime.ranks import is_main_process
from finetune.schema import Example, Json, Row, State, Tokenizer
from finetune.settings.options import AdaptingSettings
from heads import storage
from heads.base import counterpart_of
from heads.layout import Features, Layout, padded_view

_UNLIMITED = 1_000_000  # tokenizers without a limit report a huge number
_FALLBACK_LENGTH = 512
_ADDED_WEIGHTS = "added.safetensors"
_FIRST_WITH_SINGLE_MARKERS = 3  # formats 1 and 2 doubled a text's own start and end tokens
_OUTPUTS = ("token_embeddings", "loss", "logits")

Kind = TypeVar("Kind", bound="Upstream")


class Upstream(nn.Module):
    """Adds `token_embeddings` to the features; a model with its own head adds `loss` and `logits`.

    `model` is a hub name, a folder (of a transformers model, a saved upstream or a run), a transformers model or a
    `PeftModel`.
    """

    accepts_packed = True
    earlier_encoding = False  # whether a text's own start and end tokens are doubled
    _copied_from = "cpu"  # a worker's copy has no weights, and must batch as for this kind of device
    _lora_adapter: Adapter | None = None
    _passes_all_inputs = True  # a model saved in format 2 was trained on ids, types and positions alone

    def __init__(
        self, model: storage.PathLike | PreTrainedModel, tokenizer: Tokenizer = None, *, max_length: int | None = None
    ) -> None:
        super().__init__()
        if isinstance(model, str | os.PathLike):
            name = pretrained_location(os.fspath(model))
            model = loading.load_base_model(name)
            tokenizer = name if tokenizer is None else tokenizer
        elif not isinstance(model := unwrapped(model), transformers.PreTrainedModel):
            raise FinetuneError(
                f"Upstream takes a name, a folder or a transformers model, not a {type(model).__name__}."
            )
        is_name = isinstance(tokenizer, str | os.PathLike)
        self.tokenizer = pretrained.load_tokenizer(os.fspath(tokenizer)) if is_name else tokenizer
        self.transformer: PreTrainedModel = model
        if has_adapters(model):
            keep_only_frozen_matrices_half(model)
        make_trainable_weights_fp32(model)
        self._growth = vocabulary.Growth(model, self.tokenizer)
        self._unused_inputs: set[str] = set()
        self.has_own_head = own_head.is_present(model)
        # A decoder's classifier needs it, and collation may run on a worker's copy of the model.
        if self.has_own_head and self.tokenizer is not None and own_head.language_task(model) is None:
            model.config.pad_token_id = model.config.get_text_config().pad_token_id = self._pad_id
        self.max_length = self._checked_length(max_length)
        self._known_paths: Paths | None = None
        self.input_names = own_head.input_names(model) if self.has_own_head else self._paths.body_inputs

    @property
    def hidden_size(self) -> int:
        return pretrained.width_of(self.transformer.config)

    @property
    def is_causal(self) -> bool:
        """Whether a token sees only those before it, so that the last one alone has read the whole text."""
        flags = [module.is_causal is True for module in self._paths.body.modules() if hasattr(module, "is_causal")]
        if flags or self.transformer.config.is_encoder_decoder:
            return any(flags)
        return pretrained.is_decoder_kind(self.transformer.config)  # such as BLOOM and Mamba, whose layers do not say

    @property
    def collates_natively(self) -> bool:
        """False for a subclass that reads rows in its own `padding_features`."""
        return type(self).padding_features is Upstream.padding_features

    def add_lora(
        self, rank: int = 16, alpha: float | None = None, dropout: float = 0.05, targets: Sequence[str] | None = None
    ) -> Self:
        """Freeze the transformer, and train small matrices beside its linear layers, or those named in `targets`."""
        if adapter_of(self) is not None:
            raise FinetuneError("This upstream has an adapter already. Upstream(folder) opens a saved one merged.")
        options = {"lora_rank": rank, "lora_alpha": alpha, "lora_dropout": dropout, "lora_targets": targets}
        given = AdaptingSettings.of(options | {"lora": True})
        body = self.transformer.base_model if self.has_own_head else self._paths.body
        self._lora_adapter = Adapter.added_to(self.transformer, body, given, loading.load_published)
        for weight in self._growth.weights:  # no adapter could stand in for the new tokens' rows
            weight.requires_grad_(True)
        return self

    def global_tokens(self, head: nn.Module) -> global_attention.GlobalTokens | None:
        """Those that attend to all others under this head, if the transformer is one that has to be told."""
        is_told = global_attention.MASK in self.input_names and self._passes_all_inputs and not self.has_own_head
        return counterpart.global_tokens if is_told and (counterpart := counterpart_of(head)) else None

    @property
    def separator_id(self) -> int | None:
        """The token that ends a question."""
        sources = ((owner, name) for name in ("sep", "eos") for owner in (self.tokenizer, self.transformer.config))
        found = (getattr(owner, f"{name}_token_id", None) for owner, name in sources)
        return next((each for each in found if isinstance(each, int)), None)

    def forward(self, features: Any) -> Any:
        if not isinstance(features, Mapping):
            return [self(part) for part in features]
        if not self.has_own_head:
            self.choose_path()
        swaps = self._paths.swaps
        with swaps.applied() as is_outermost:
            features = self._run(dict(features))
        if is_outermost:
            collation.map_tensors([features.get(name) for name in _OUTPUTS], swaps.apply_in_backward)
        return features

    def _run(self, features: Features) -> Features:
        if self.has_own_head:
            return self._paths.run_with_head(features, self.input_names)
        if "layout" in features:
            packed = features["packed_keys"]
            self._report_unused(features, packed)
            states = self._paths.run_body({name: features[name][0] for name in packed}, features["layout"])
            return {**features, "token_embeddings": states[None], "packed_keys": {**packed, "token_embeddings": 0}}
        ids = features["input_ids"]
        mask = features.setdefault("attention_mask", torch.ones_like(ids)).bool()
        per_token = [name for name in self.input_names if getattr(features.get(name), "shape", ())[:2] == ids.shape]
        self._report_unused(features, per_token)
        inputs = {name: features[name][mask] for name in per_token if name != "attention_mask"}
        states = self._paths.run_body(inputs, Layout.of_mask(mask, self.group_cost))
        features["token_embeddings"] = states.new_zeros(*mask.shape, states.shape[-1]).index_put((mask,), states)
        return features

    def padding_features(self, examples: Sequence[Example]) -> Features:
        """Rows of text or token ids as one padded batch."""
        return padded_view(self.collate(self.encode(examples)))

    def count_targets(self, features: Features) -> float | None:
        """What the loss of the model's own head is a mean over. None stands for the examples."""
        return own_head.count_targets(self.transformer, features)

    def save(self, folder: storage.PathLike) -> None:
        """Write a folder that `Upstream.load` opens; without an adapter, transformers' `from_pretrained` does too."""
        if not is_main_process():  # as in transformers, which would leave out the weights
            return
        keep_bases_out_of(Path(folder), self)
        others = storage.others_files(Path(folder))
        with pretrained.quiet_transformers():
            if adapter_of(self) is None:
                pretrained.save_whole(self.transformer, folder)
            else:
                pretrained.save_configs(self.transformer, folder)
            if self.tokenizer is not None:
                for side in ("padding_side", "truncation_side"):  # which are saved only if given at its creation
                    self.tokenizer.init_kwargs[side] = getattr(self.tokenizer, side)
                self.tokenizer.save_pretrained(folder)
        if added := self._added_weights():
            save_file({name: value.cpu().clone() for name, value in added.items()}, Path(folder, _ADDED_WEIGHTS))
        config = settings_of(self)
        if self._lora_adapter is not None:
            config["lora"] = self._lora_adapter.save(Path(folder))
        storage.describe(Path(folder), self, config, others)

    @classmethod
    def load(cls, folder: storage.PathLike, parts: Iterable[object] = ()) -> Self:
        """Open a saved upstream as it was, with its own head if it had one."""
        folder = Path(pretrained_location(os.fspath(folder), verify=False))
        config = verified_config(folder)
        kind = pretrained.saved_class(folder, config["transformer_class"], parts)
        adapter = loading.load_adapted(folder, kind, config["lora"]) if "lora" in config else None
        model = loading.load_saved_model(folder, kind) if adapter is None else adapter.model
        upstream = reopened(cls, model, folder if config["has_tokenizer"] else None, config)
        upstream.continue_from(folder)
        upstream._lora_adapter = adapter
        upstream._restore_added_weights(folder)
        return upstream.eval()

    def reload(self, output_path: storage.PathLike) -> Self:
        """Restore the weights in place, from this module's folder or the whole model's."""
        folder = storage.folder_of(self, output_path)
        config = verified_config(folder)
        # Up to format 2, transformers itself wrote a model that came with `add_adapter`.
        adapter = None if (folder / transformers.utils.ADAPTER_CONFIG_NAME).exists() else adapter_of(self)
        if ("lora" in config) != (adapter is not None):
            raise FinetuneError(f"Of {folder} and this model, only one has a LoRA adapter. Use the same options.")
        self.continue_from(folder)
        if adapter is None:
            loading.restore_weights(self.transformer, folder)
        else:
            adapter.restore(folder, config["lora"])
        self._restore_added_weights(folder)
        return self

    def continue_from(self, folder: Path) -> None:
        """Read rows as the upstream that was saved there did, which an earlier release may have trained."""
        if (saved := _description_in(folder)) is None:
            return
        self.earlier_encoding = _is_of_earlier_run(saved)
        self._passes_all_inputs = saved["config"].get("passes_all_inputs", False)
        for weight in self._growth.undo_unless_in(folder):
            if self._lora_adapter is not None:
                weight.requires_grad_(False)

    @property
    def group_cost(self) -> int:
        """The padding, in tokens, that is cheaper than one more call. A GPU pays mostly for launches."""
        device = self.transformer.device.type
        return 64 if (self._copied_from if device == "meta" else device) == "cpu" else 4096

    def __getstate__(self) -> State:
        return super().__getstate__() | {"_copied_from": self.transformer.device.type}

    def encode(self, rows: Sequence[Example]) -> list[Row]:
        """Add token ids to rows with `text` (and `text_pair`) or `texts`."""
        examples = tokenize_rows(self.tokenizer, rows, self.max_length, markers_of(self))
        limit = self._positions
        for sequence in (sequence for example in examples for sequence in collation.sequences_of(example)):
            if len(sequence["input_ids"]) > limit and execution.has_position_table(self.transformer):
                raise FinetuneError(
                    f"A tokenized row has {len(sequence['input_ids'])} tokens, but this model takes {limit}. "
                    "Tokenize with truncation=True, or pass the text."
                )
        return examples

    def collate(self, examples: Sequence[Example]) -> Features:
        """Encoded rows as one batch: packed, or padded for a model with its own head."""
        if self.has_own_head:
            features = self._paths.collate_whole(examples)
        else:
            inputs = self.input_names if self._passes_all_inputs else ()
            features = collation.collate_packed(examples, self._pad_id, self.group_cost, inputs)
        self._growth.check(features.get("input_ids"))
        return features

    def choose_path(self, fast: bool | None = None) -> str:
        """Return "packed" or "padded". A fast path that fails its check logs why. None keeps the choice made before."""
        self._paths.choose(fast)
        return "padded" if self._paths.kernel == "padded" else "packed"

    def run_plainly_like(self, other: Upstream) -> None:
        """Take the plain path, with what the probes found out about `other`, a model of the same kind."""
        self._paths.padding_side, self._paths.shortest_row = other._paths.padding_side, other._paths.shortest_row
        self._paths.choose(fast=False)

    def _report_unused(self, features: Features, used: Iterable[str]) -> None:
        if unused := (self.input_names & features.keys()) - {*used, "attention_mask", *self._unused_inputs}:
            self._unused_inputs |= unused
            logger.warning(
                "The transformer does not get %s from the rows: under a head of ours, %s.",
                ", ".join(sorted(unused)),
                "it gets only inputs with a value for each token"
                if self._passes_all_inputs
                else "this saved model was trained without such inputs",
            )

    def _added_weights(self) -> dict[str, Tensor]:
        """What a subclass holds beside the transformer."""
        return {name: value for name, value in self.state_dict().items() if not name.startswith("transformer.")}

    def _restore_added_weights(self, folder: Path) -> None:
        saved = load_file(folder / _ADDED_WEIGHTS) if (folder / _ADDED_WEIGHTS).exists() else {}
        if misfits := saved.keys() ^ self._added_weights().keys():
            raise FinetuneError(f"{folder} and this {type(self).__name__} differ in the weights {sorted(misfits)}.")
        self.load_state_dict(saved, strict=False)

    @property
    def _paths(self) -> Paths:
        if self._known_paths is None or self._known_paths.model is not self.transformer:  # a script may wrap it later
            special_ids = getattr(self.tokenizer, "all_special_ids", ())
            pads_left = getattr(self.tokenizer, "padding_side", None) == "left"
            self._known_paths = Paths(self.transformer, self.max_length, self._pad_id, special_ids, pads_left)
        return self._known_paths

    @property
    def _pad_id(self) -> int:
        """Padding is known by its position, never by its id, so any id will do where there is none."""
        candidates = (
            getattr(self.transformer.config, "pad_token_id", None),
            getattr(self.transformer.config.get_text_config(), "pad_token_id", None),
            getattr(self.tokenizer, "pad_token_id", None),
            getattr(self.tokenizer, "eos_token_id", None),
        )
        return next((candidate for candidate in candidates if candidate is not None), 0)

    @property
    def _positions(self) -> int:
        config, names = self.transformer.config.get_text_config(), ("max_position", "max_encoder_position")
        positions = next(filter(None, (getattr(config, f"{name}_embeddings", None) for name in names)), _UNLIMITED)
        return positions - execution.first_position(self.transformer.base_model) if positions > 0 else _UNLIMITED

    def _checked_length(self, wanted: int | None) -> int:
        limit = self._positions
        if wanted is None:
            wanted = min(limit, getattr(self.tokenizer, "model_max_length", _UNLIMITED))
            return int(wanted) if wanted < _UNLIMITED else _FALLBACK_LENGTH
        least = 2 + (0 if self.tokenizer is None else self.tokenizer.num_special_tokens_to_add(pair=True))
        if not least <= wanted <= limit:
            raise FinetuneError(f"max_length is {wanted}, but this model takes from {least} to {limit} tokens.")
        return wanted


def settings_of(upstream: Upstream) -> Json:
    """What its transformer's and its tokenizer's files do not hold."""
    settings = {
        "transformer_class": type(unwrapped(upstream.transformer)).__name__,
        "has_tokenizer": upstream.tokenizer is not None,
        "max_length": upstream.max_length,
        "passes_all_inputs": upstream._passes_all_inputs,
    }
    if upstream.earlier_encoding:
        settings["earlier_encoding"] = True
    if "eager" in str(upstream.transformer.config._attn_implementation):  # it alone caps Gemma 2's scores
        settings["attention"] = "eager"
    return settings


def reopened(cls: type[Kind], model: PreTrainedModel, tokenizer: Tokenizer, settings: Json) -> Kind:
    """The upstream that had these `settings_of`."""
    if "attention" in settings:
        model.set_attn_implementation(settings["attention"])
    with vocabulary.opening_saved_model():
        upstream = cls(model, tokenizer, max_length=settings["max_length"])
    upstream.earlier_encoding = settings.get("earlier_encoding", False)
    upstream._passes_all_inputs = settings.get("passes_all_inputs", False)
    return upstream


def paths_of(upstream: Upstream) -> Paths:
    return upstream._paths


@contextmanager
def fast_layers(model: nn.Module) -> Iterator[None]:
    """Our attention and layers on the paths chosen, for many calls and for `generate`. The model's own come back."""
    with ExitStack() as stack:
        for upstream in outermost(Upstream, model):
            stack.enter_context(upstream._paths.swaps.applied())
        yield


def adapter_of(upstream: Upstream) -> Adapter | None:
    """Ours, or the one that a script has put into the transformer, at any time."""
    if upstream._lora_adapter is None and has_adapters(transformer := unwrapped(upstream.transformer)):
        upstream._lora_adapter = BroughtAdapter.found_in(transformer, loading.load_published)
    return upstream._lora_adapter


def has_new_tokens(upstream: Upstream) -> bool:
    """Whether its tables grew when it was loaded."""
    return bool(upstream._growth.weights)


def began_earlier(folder: Path) -> bool:
    """Whether the upstream that is saved there is of a run that began with version 0.1."""
    return (saved := _description_in(folder)) is not None and _is_of_earlier_run(saved)


def _description_in(folder: Path) -> Json | None:
    if not (folder / storage.DESCRIPTION).exists():  # a subclass with files of its own
        return None
    with storage_errors():
        return storage.read_json(folder / storage.DESCRIPTION, "format_version", "config")


def _is_of_earlier_run(saved: Json) -> bool:
    return saved["format_version"] < _FIRST_WITH_SINGLE_MARKERS or saved["config"].get("earlier_encoding", False)


def adapters_of(model: nn.Module) -> list[Adapter]:
    return [found for each in model.modules() if isinstance(each, Upstream) and (found := adapter_of(each))]


def keep_bases_out_of(target: Path, model: nn.Module, spared: Path | None = None) -> None:
    for adapter in adapters_of(model):
        origins.refuse_replacing(adapter.origin.name, target, spared)


def make_trainable_weights_fp32(module: nn.Module) -> None:
    """Updates to half-precision weights would be lost to rounding."""
    if any(weight.requires_grad and weight.dtype in half_layers.HALVES for weight in module.parameters()):
        half_layers.make_fp32(module)  # frozen ones too: layers must agree in type


def pretrained_location(name: str, verify: bool = True) -> str:
    """The first module's folder if `name` is a run or a saved model; otherwise `name`."""
    folders = module_folders(Path(name))
    folder = folders[0] if folders else Path(name)
    if verify and (folders or (folder / storage.DESCRIPTION).exists()):
        verified_config(folder)
    return str(folder) if folders else name


def marked_for(head: nn.Module, upstream: nn.Module, features: Any) -> Any:
    """The features with the tokens marked that have global attention under this head, if any do."""
    if isinstance(upstream, Upstream) and (tokens := upstream.global_tokens(head)):
        return global_attention.marked(features, tokens, upstream.separator_id)
    return features
