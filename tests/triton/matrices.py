"""Random matrices in every format, whose values have a spread of about `width ** -0.5`."""

import torch

from ferrule.backend import BLOCK_FORMATS, WEIGHT_FORMATS, Weight
from ferrule.backend.formats import fp8
from ferrule.conformance.seeded_checkpoint import random_blocks

# Where a block has its float16 factors, and the spread of what they multiply.
_FACTORS = {
    "q8_0": {0: 74},
    "q4_0": {0: 4.6},
    "q5_0": {0: 9.2},
    "q4_k": {0: 450, 2: 50},
    "q5_k": {0: 930, 2: 50},
    "q6_k": {208: 1370},
}


def random_weight(format, num_rows, width, dtype, generator):
    """A block is random bytes, but for factors of a sane size and either sign."""
    if format in WEIGHT_FORMATS.keys() - BLOCK_FORMATS.keys():
        return Weight(random_blocks(num_rows, width, format, width**-0.5, generator), format)
    if format not in BLOCK_FORMATS:
        data = torch.randn(num_rows, width, generator=generator) * width**-0.5
        if format == "dense":
            return Weight(data.to(dtype))
        values, scales = fp8.quantize_rows(data)
        return Weight(values, format, scales)
    num_values, num_bytes = BLOCK_FORMATS[format]
    shape = num_rows * width // num_values, num_bytes
    blocks = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    for start, spread in _FACTORS[format].items():
        factors = torch.randn(len(blocks), 1, generator=generator) * width**-0.5 / spread
        blocks[:, start : start + 2] = factors.half().view(torch.uint8)
    return Weight(blocks.view(num_rows, -1), format)


def copied(weight, device):
    scales = None if weight.scales is None else weight.scales.to(device, copy=True)
    return Weight(weight.data.to(device, copy=True), weight.format, scales)
