"""What the backend declares. It needs no JAX."""

import torch

from ferrule.backend import WEIGHT_FORMATS, Backend, Options

PLATFORMS = "cpu", "tpu"


class Declarations(Backend):
    dtypes = (torch.bfloat16, torch.float32)
    weight_formats = Backend.weight_formats | {*WEIGHT_FORMATS}
    features = Backend.features | {"images", "lora", "pooling", "recurrent"}
    features |= {"weight_updates", "processed_logprobs", "bidirectional_images"}
    features |= {"attention_sinks", "chunked_attention", "latent_attention"}
    option_names = frozenset({"pallas", "dequantize"})
    max_num_batched_tokens = 512
    max_num_seqs = 32

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if options.flag("dequantize"):
            self.weight_formats = Backend.weight_formats
        self.pallas = options.backend_options.get("pallas")
        if self.pallas not in (None, *PLATFORMS):
            raise ValueError(
                "backend_options: pallas must be the platform to build the kernel for, 'tpu' or "
                f"'cpu', not {self.pallas!r}"
            )
        if self.pallas:  # the kernel takes a block at a time, in whole tiles of the chip's
            self.block_sizes = (128, 256)
