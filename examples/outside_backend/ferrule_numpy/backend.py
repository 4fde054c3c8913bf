"""Linear layers go to NumPy. Attention, sampling and the rest keep their portable defaults."""

import torch
from torch import Tensor, nn

from ferrule.backend import Backend, Linear, Setup


class NumpyBackend(Backend):
    device = torch.device("cpu")
    dtypes = (torch.float32,)

    def lower(self, module: nn.Module, setup: Setup) -> nn.Module:
        if type(module) is Linear and module.spec.only_uses("in_features", "out_features"):
            return NumpyLinear(module)
        return module


class NumpyLinear(nn.Module):
    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight.data.numpy(), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        y = torch.from_numpy(x.numpy() @ self.weight.T)
        return y if self.bias is None else y + self.bias
