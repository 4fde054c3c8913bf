"""MPNet: RoBERTa with a learned bias for each distance between a query and a key."""

import math

import torch
from torch import Tensor

from ..config import ModelConfig
from ..pooling.loader import PoolingLoader
from .bert import Names, Roberta

# transformers has these figures in its code, whatever the config says.
_NUM_BUCKETS, _NUM_EXACT, _MAX_DISTANCE = 32, 8, 128


class MPNet(Roberta):
    prefix = "mpnet."
    names = Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    )

    def __init__(self, config: ModelConfig) -> None:
        config.require(relative_attention_num_buckets=_NUM_BUCKETS)
        super().__init__(config.replace(type_vocab_size=0, pad_token_id=1))

    def attention_bias(self, model: PoolingLoader) -> Tensor:
        """Each direction has a bucket for each short distance, and then ever wider ones."""
        name, half = "encoder.relative_attention_bias.weight", _NUM_BUCKETS // 2
        table = model.stored(name, _NUM_BUCKETS, self.attention.num_heads)
        offsets = torch.arange(1 - self.max_positions, self.max_positions)
        distances = offsets.abs()
        extent = torch.log(distances.clamp(min=1) / _NUM_EXACT) / math.log(
            _MAX_DISTANCE / _NUM_EXACT
        )
        far = (_NUM_EXACT + (extent * (half - _NUM_EXACT)).long()).clamp(max=half - 1)
        buckets = torch.where(distances < _NUM_EXACT, distances, far) + half * (offsets > 0)
        return table[buckets.to(table.device)].T.contiguous()
