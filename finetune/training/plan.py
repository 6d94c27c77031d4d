"""How a run is computed: its precision, layout and level of execution."""

import torch

from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, adapters_of, make_trainable_weights_fp32
from finetune.runtime.precision import automatic_precision, is_supported, warn_if_emulated
from finetune.runtime.processes import Runtime
from finetune.schema import State
from finetune.settings.options import TrainingSettings
from finetune.training import sharded


def choose_plan(model: Model, settings: TrainingSettings, runtime: Runtime, saved: State) -> State:
    """Puts the model on its device. Bit-identity needs the same plan, so a checkpoint's is kept where possible."""
    upstreams = [module for module in model.modules() if isinstance(module, Upstream)]
    width = max((upstream.hidden_size for upstream in upstreams), default=0)
    precision: str = settings.precision
    if precision == "auto":
        can_keep = "precision" in saved and is_supported(saved["precision"], runtime.device)
        precision = saved["precision"] if can_keep else automatic_precision(runtime.device, width)
    warn_if_emulated(precision, runtime.device)
    make_trainable_weights_fp32(model)
    with_experts = saved.get("bf16_experts", False) if saved else precision == "bf16"  # earlier releases left them
    for adapter in adapters_of(model):
        if precision == "bf16" or adapter.is_rounded or with_experts:  # first, or the device would need room for fp32
            adapter.keep_frozen_in_bf16(with_experts)
    if is_sharded := settings.shard and runtime.processes > 1:
        sharded.shard(model, runtime)
    else:
        model.to(runtime.device)
    model.train()
    is_fast = wanted_level(settings, saved, runtime) != "plain"
    paths = {upstream.choose_path(is_fast) for upstream in upstreams}
    return {
        "layout": "packed" if "packed" in paths else "padded",
        "precision": precision,
        "device": runtime.device.type,
        "processes": runtime.processes,
        "sharded": is_sharded,
        "threads": torch.get_num_threads(),
        "accumulation_steps": settings.accumulation_steps,
        "max_tokens": settings.max_tokens,
        "torch": str(torch.__version__),
        **({"bf16_experts": True} if any(each.has_rounded_experts for each in adapters_of(model)) else {}),
    }


def wanted_level(settings: TrainingSettings, saved: State, runtime: Runtime) -> str:
    if settings.shard and runtime.processes > 1 and settings.execution == "auto":
        return "plain" if saved.get("execution") == "plain" else "eager"
    is_same_device = saved.get("device") == runtime.device.type
    return saved.get("execution", "auto") if settings.execution == "auto" and is_same_device else settings.execution
