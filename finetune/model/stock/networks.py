"""The weights and config of an export, whole or as a peft adapter, and the lines that load them."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from finetune.model.pretrained import auto_class_of_body, save_whole
from finetune.model.stock import modeling_finetuned
from finetune.model.stock.adapters import write_adapter
from finetune.model.stock.heads import plain_config, stock_class
from finetune.model.upstream import Upstream, paths_of
from finetune.schema import Json
from heads.storage import write_json

MODELLING_FILE = Path(modeling_finetuned.__file__)

# Beside an adapter, since transformers takes a config.json in the root for the sign of a whole model.
_BESIDE_ADAPTER = "task_model"
_BASE = 'adapter.base_model_name_or_path, revision=adapter.revision, dtype="float32"'


@dataclass
class Network(ABC):
    upstream: Upstream
    auto_class: str
    settings: Mapping[str, object] = field(default_factory=dict)  # for the config
    head: Mapping[str, Tensor] = field(default_factory=dict)
    trust = ""  # the argument that loading needs for code of its own

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Any adapter has been merged by now."""

    @abstractmethod
    def write_adapter(self, folder: Path) -> None: ...

    @abstractmethod
    def adapter_loading(self) -> tuple[str, list[str]]:
        """What to import from transformers, and the lines that make `model` of `adapter`."""

    def loading(self, as_adapter: bool) -> str:
        """Lines that make `model` and `tokenizer` of `folder`."""
        tokenizer = f"tokenizer = AutoTokenizer.from_pretrained(folder{self.trust})"
        if not as_adapter:
            model = f"model = {self.auto_class}.from_pretrained(folder{self.trust})"
            return f"from transformers import {self.auto_class}, AutoTokenizer\n\n{tokenizer}\n{model}"
        names, lines = self.adapter_loading()
        imports = f"from peft import PeftConfig, PeftModel\nfrom transformers import {names}\n"
        return "\n".join([imports, tokenizer, "adapter = PeftConfig.from_pretrained(folder)", *lines])


class Stock(Network):
    """One of transformers' own classes. Without a `head`, it is the upstream's transformer as it is."""

    def write(self, folder: Path) -> None:
        model = self.upstream.transformer
        if self.head:
            weights = {self._prefix + name: value for name, value in model.state_dict().items()} | dict(self.head)
            model = self._class.from_pretrained(None, config=self._config, state_dict=weights, dtype=model.dtype)
        save_whole(model, folder)

    def write_adapter(self, folder: Path) -> None:
        write_adapter(self.upstream, folder, self.auto_class, self._prefix, self.head)
        self._config.save_pretrained(folder / _BESIDE_ADAPTER)
        if self._generates:
            self.upstream.transformer.generation_config.save_pretrained(folder)

    def adapter_loading(self) -> tuple[str, list[str]]:
        return f"AutoConfig, {self.auto_class}, AutoTokenizer" + ", GenerationConfig" * self._generates, [
            f'config = AutoConfig.from_pretrained(folder, subfolder="{_BESIDE_ADAPTER}")',
            f"base = {self.auto_class}.from_pretrained(\n    {_BASE}, config=config\n)",
            "model = PeftModel.from_pretrained(base, folder).merge_and_unload()",
            *["model.generation_config = GenerationConfig.from_pretrained(folder)"] * self._generates,
        ]

    @property
    def _generates(self) -> bool:
        return not self.head and self.upstream.transformer.can_generate()

    @property
    def _config(self) -> PreTrainedConfig:
        transformer = self.upstream.transformer
        return plain_config(transformer, **self.settings) if self.head else transformer.config

    @property
    def _prefix(self) -> str:
        return f"{self._class.base_model_prefix}." if self.head else ""

    @property
    def _class(self) -> PreTrainedModel:
        return stock_class(self.upstream.transformer.config, self.auto_class)


class Coded(Network):
    """A class of our modelling file. Its model type is its own, so that no stock class loads it by mistake."""

    trust = ", trust_remote_code=True"

    def write(self, folder: Path) -> None:
        save_whole(self.whole(), folder)
        shutil.copyfile(MODELLING_FILE, folder / MODELLING_FILE.name)

    def write_adapter(self, folder: Path) -> None:
        write_adapter(self.upstream, folder, "AutoModel", "", {})
        self._without_body().save_pretrained(folder / _BESIDE_ADAPTER)
        shutil.copyfile(MODELLING_FILE, folder / _BESIDE_ADAPTER / MODELLING_FILE.name)

    def adapter_loading(self) -> tuple[str, list[str]]:
        body_class = auto_class_of_body(self.upstream.transformer.config)
        return ", ".join([*sorted([body_class, self.auto_class]), "AutoTokenizer"]), [
            f"base = {body_class}.from_pretrained({_BASE})",
            f'model = {self.auto_class}.from_pretrained(f"{{folder}}/{_BESIDE_ADAPTER}"{self.trust})',
            "model.body = PeftModel.from_pretrained(base, folder).merge_and_unload()",
        ]

    def whole(self) -> PreTrainedModel:
        model = self._without_body()
        model.body, model.config.has_body = self.upstream.transformer, True
        return model

    def _without_body(self) -> PreTrainedModel:
        upstream, name = self.upstream, self.auto_class.replace("AutoModelFor", "For").replace("Auto", "")
        body = plain_config(upstream.transformer).to_dict()
        classes = {"AutoConfig": "FinetunedConfig", self.auto_class: f"Finetuned{name}"}
        config = modeling_finetuned.FinetunedConfig(
            auto_map={auto: f"{MODELLING_FILE.stem}.{ours}" for auto, ours in classes.items()},
            body={key: value for key, value in body.items() if key not in ("_name_or_path", "id2label", "label2id")},
            body_class=auto_class_of_body(upstream.transformer.config),
            has_body=False,
            hidden_size=upstream.hidden_size,
            uses_token_types="token_type_ids" in upstream.input_names and "token_type_ids" in upstream.tokenizer("a"),
            **{"head": {}, "pad_token_id": paths_of(upstream).pad_id, **self.settings},
        )
        model = getattr(modeling_finetuned, f"Finetuned{name}")(config)
        model.load_state_dict(self.head)
        return model


def repeat_rope_settings(folder: Path) -> None:
    """transformers 4 ignores `rope_parameters` without a warning, and would rotate positions by its defaults."""
    for path in folder.rglob("config.json"):
        config = json.loads(path.read_bytes())
        if (repeated := _with_older_names(config)) != config:
            write_json(path, repeated)


def _with_older_names(config: Json) -> Json:
    config = {name: _with_older_names(each) if isinstance(each, dict) else each for name, each in config.items()}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" not in rope:  # there is none, or one for each kind of layer, which each family named in its own way
        return config
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    return config | older | ({} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope})
