"""Random weights for vLLM under which tokens spread over the experts, as they do in Ferrule.

vLLM's own are all within a thousandth of zero, so a router's bias outweighs its input, and it
leaves quantised weights as they were allocated. With `Loaded` as the `worker_extension_cls`, each
worker imports this.
"""

import re

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_E8M0_OF_A_THOUSANDTH = 117


class Loaded:
    pass


@register_model_loader("dummy")
class RandomWeights(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        for name, weight in model.named_parameters():
            if name.endswith(("embed_tokens.weight", "embedding.weight")):
                weight.normal_()
            elif name.endswith("norm.weight"):
                weight.fill_(1)
            elif re.search(r"\.(router|router\.proj|gate)\.weight$", name):
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif weight.dtype == torch.uint8 and name.endswith("_scale"):
                weight.fill_(_E8M0_OF_A_THOUSANDTH)
            elif weight.dtype == torch.uint8 or name.endswith("qweight"):
                weight.view(torch.uint8).random_(256)
