import torch

from ferrule.backend import Backend, Graphs, Setup

from .graphs import StrictGraphs


class StaticBackend(Backend):
    """The portable defaults, run under the rules of an accelerator with static shapes."""

    device = torch.device("cpu")
    max_num_batched_tokens = 128
    max_num_seqs = 32
    overlap = 1

    def graphs(self, setup: Setup) -> Graphs:
        return StrictGraphs(setup)
