"""What processes that each hold the whole model send to each other, and when. Every process calls each function."""

import pickle
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from unittest import mock

import process_scenarios as scripts
import tiny
import torch
import torch.distributed as dist

import finetune
from finetune.runtime import processes
from finetune.training.optim import reduction

COLLECTIVES = ("all_reduce", "broadcast", "all_gather_object", "broadcast_object_list")


class Events(finetune.Callback):
    def __init__(self):
        self.steps = [[]]

    def note(self, name):
        self.steps[-1].append(name)

    def on_step_start(self, run):
        self.steps.append([])


def exchanges(output):
    """Of the second step: "host" or "device" for each exchange, and the arrival of the lowest layer's gradient."""
    model, events = tiny.classifier(), Events()
    model.upstream.transformer.embeddings.LayerNorm.weight.register_hook(lambda _: events.note("lowest gradient"))

    def noting(real, *args, group=None, **options):
        events.note("host" if group else "device")
        return real(*args, group=group, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(reduction, "_BUCKET_ELEMENTS", 1000))
        for name in COLLECTIVES:
            stack.enter_context(mock.patch.object(dist, name, partial(noting, getattr(dist, name))))
        result = scripts.train(output, model, tiny.rows(18), batch_size=6, epochs=1, callbacks=[events])
    return result | {"events": events.steps[2]}


def late_lack_of_memory(output):
    """On the first process alone, when the upper layers' gradients have been sent."""
    model, calls = tiny.classifier(), []

    def fail_once(_):
        calls.append(None)
        if len(calls) == 2 and scripts.rank() == 0:
            raise torch.OutOfMemoryError

    model.upstream.transformer.embeddings.LayerNorm.weight.register_hook(fail_once)
    with mock.patch.object(reduction, "_BUCKET_ELEMENTS", 1000):
        return scripts.train(output, model, tiny.rows(18), batch_size=6, epochs=1)


def reentrant_checkpointing(output):
    """Its layers' weights are in no graph until their backward pass begins."""
    model = tiny.classifier()
    body = model.upstream.transformer
    enable = getattr(body, "activation_checkpointing_enable", body.gradient_checkpointing_enable)
    enable({"use_reentrant": True})
    with mock.patch.object(reduction, "_BUCKET_ELEMENTS", 1000):
        return scripts.train(output, model, tiny.rows(18), batch_size=6, epochs=1)


ALIKE = [exchanges, late_lack_of_memory, reentrant_checkpointing]


def largest_message_in_resuming(output):
    """In bytes, and those of the optimizer's state."""
    sizes, real = [], dist.broadcast_object_list

    def measuring(objects, **options):
        real(objects, **options)
        sizes.append(len(pickle.dumps(objects)))

    for pause_at in (1, None):
        model = finetune.Model(tiny.upstream(intermediate_size=2048), tiny.classifier().head)
        with mock.patch.object(dist, "broadcast_object_list", measuring):
            scripts.train(output, model, tiny.rows(8), pause_at=pause_at, optimizer=None, epochs=1, resume=True)
    return max(sizes), 8 * sum(map(torch.numel, model.parameters()))


def slow_main_process():
    """With torch's limit on a wait lowered from half an hour to a second."""
    processes._gloo_group.cache_clear()
    with mock.patch.object(dist.distributed_c10d, "_get_default_timeout", return_value=timedelta(seconds=1)):
        return processes.Runtime().on_main(lambda: time.sleep(1.5) or "done")
