import os
import sys

import fake_gaudi
import fake_gaudi_kernels
import torch

from ..utils.internal import is_lazy


def device_count():
    return int(os.environ.get("FAKE_GAUDI_CARDS", 1))


def is_available():
    return device_count() > 0


def init():
    """Starting the card makes the one change to the backend: the name of its device."""
    sys.modules["ferrule_hpu.backend"].HpuBackend.device = fake_gaudi.DEVICE
    fake_gaudi.start(is_lazy())
    if not is_lazy():
        fake_gaudi_kernels.register_compiler()


def synchronize():
    pass


def mem_get_info(device=None):
    card = fake_gaudi.card
    return card.limit_bytes - card.used_bytes, card.limit_bytes


def max_memory_allocated(device=None):
    return fake_gaudi.card.peak_bytes


def reset_peak_memory_stats(device=None):
    fake_gaudi.card.peak_bytes = fake_gaudi.card.used_bytes


if is_lazy():

    def wrap_in_hpu_graph_func(
        func, asynchronous=False, disable_tensor_cache=False, dry_run=False, max_graphs=None
    ):
        if asynchronous or disable_tensor_cache or dry_run or max_graphs:
            raise NotImplementedError("the stand-in has only the default way to capture")
        graphs = {}

        def forward(*args):
            key = tuple(x.shape if torch.is_tensor(x) else x for x in args)
            if key not in graphs:
                graphs[key] = fake_gaudi.card.capture(func, args), args
                return graphs[key][0].outputs
            tape, inputs = graphs[key]
            with torch._C._DisableTorchDispatch():
                for old, new in zip(inputs, args, strict=True):
                    if torch.is_tensor(old):
                        old.copy_(new)
            fake_gaudi.card.replay(tape)
            return tape.outputs

        return forward
