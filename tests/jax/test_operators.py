"""The rules beside torch, with the arguments that no conformance check gives them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ferrule.backend import StepFunction, allocation_of
from ferrule_jax.convert import to_stablehlo
from ferrule_jax.runtime import Arrays, load

X = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))


def translated(function):
    def run(packed):
        results = function(packed.view(torch.float32).view(3, 4, 5))
        return {f"y{index}": y for index, y in enumerate(results)}

    step = StepFunction(function=run, upload_size=X.numel(), weights={}, state={}, describe=str)
    packed = Arrays().put("packed", X.flatten().view(torch.int32))
    results = load(to_stablehlo(step), step.signature)(packed)
    return [np.asarray(allocation_of(y).array) for y in results.values()]


def arithmetic(x):
    n = (x * 9).int()
    return [
        *(torch.add(x, n, alpha=3), torch.sub(x, n, alpha=2), n / 2, x**3, 2**x, x.abs() ** x),
        *(x.cos(), x.sin(), x.reciprocal(), x.clamp(max=0.5), x.clamp_min(0), x.clamp_max(0)),
        *(x.clamp(-x.abs() / 2), x.minimum(-x), F.softplus(x, 2, 1), F.gelu(x), n >> 1, ~n | 5),
        *(x.sum(), x.mean(), x.sum((0, -1), True), (x > 0).sum(1), x.argmax(), x.amax()),
        *(x.softmax(0), x.log_softmax(-2), (n > 0).logical_and(x < 1).logical_not().any((0, 2))),
        (x.bfloat16() * 1.2345).float(),
    ]


def movement(x):
    index = x.argmax(1, keepdim=True)
    return [
        *(x[:, -3:-1], x[..., 1::2], x[2:1], x[:, -1], x[:, index[0, 0]], x.gather(1, index[:2])),
        *(*x.split(2, -1), *x.split([1, 3], -2), *x.unbind(-1), *x.topk(2, 1, largest=False)),
        *(x[:, :1].expand(2, -1, 3, -1), F.pad(x, (1, -2, 0, 3), value=7), torch.stack((x, x), -1)),
        *(x[0].index_put((index[0, 0],), x[0, 0], accumulate=True), F.embedding(index, x[0])),
        *(torch.arange(2, 9, 3), torch.full((2,), 1.5), torch.tensor([1.0, 2, 3, 4, 5]) * x),
    ]


def decomposed(x):
    return [1 - x, x.masked_fill(x > 0, 2), F.mish(x), F.rms_norm(x, [5]), x.mT @ x]


@pytest.mark.parametrize("function", [arithmetic, movement, decomposed])
def test_a_function_gives_what_torch_does(function):
    for result, expected in zip(translated(function), function(X), strict=True):
        np.testing.assert_allclose(result, expected.numpy(), rtol=1e-5, atol=1e-6)


def test_an_operator_with_no_rule_is_named():
    with pytest.raises(NotImplementedError, match=r"cannot translate aten\.lgamma.*another device"):
        translated(lambda x: [x.lgamma()])
