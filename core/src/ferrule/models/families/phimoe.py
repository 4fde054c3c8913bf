"""Phi-3.5-MoE: Mixtral with layer norms, biases, longrope, and SparseMixer for a router."""

from dataclasses import replace

from ..config import ModelConfig
from .mixtral import Mixtral


class PhiMoE(Mixtral):
    def __init__(self, config: ModelConfig) -> None:
        config.require(num_experts_per_tok=2)  # its own code picks two, whatever this says
        super().__init__(config)
        jitter = config.number("router_jitter_noise", 0.01)
        self.experts = replace(self.experts, routing="sparse_mixer", jitter=jitter)
        self.norm = replace(self.norm, kind="layer")
        self.head_bias = config.flag("lm_head_bias", False)
