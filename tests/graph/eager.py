"""Running a family's `forward` on real tensors in float64, with no graph and none of its ops."""

import math
import zlib

import torch
import torch.nn.functional as F

from ferrule.models.reader import Reader
from ferrule.weights.checkpoint import ShapesOnly


def noise(name, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class Seeded(ShapesOnly):
    """A checkpoint of random tensors, with `changes` added to the matrices that they name."""

    def __init__(self, changes=None):
        self._changes = changes or {}

    def take(self, name, *shape):
        if len(shape) == 1:
            return noise(name, *shape) / 4 + name.endswith(".weight")
        change = self._changes.get(name.removesuffix(".weight"), 0)
        return noise(name, *shape) / shape[1] ** 0.5 + change


class Rows(torch.Tensor):
    """In place of `Traced`."""

    @property
    def width(self):
        return self.shape[1]

    def apply(self, op):
        return op(self)

    def activate(self, name):
        return getattr(F, name)(self)

    def soft_cap(self, cap):
        return cap * (self / cap).tanh()

    def split(self, *widths):
        return super().split(widths, dim=1)

    def concat(self, *others):
        return torch.cat((self, *others), dim=1)


class EagerLoader(Reader):
    """In place of `Loader`, for one whole sequence."""

    def layers(self, name, count):
        for index in range(count):
            layer = self.at(f"{name}.{index}")
            layer.index = index
            yield layer

    def embed(self, ids, table, scale=1.0):
        return (table.weight.data.double()[ids] * scale).as_subclass(Rows)

    def linear(self, x, name, num_rows, *, bias=False, role="layer"):
        return self.matmul(x, self.matrix(name, num_rows, x.width, bias=bias))

    def matmul(self, x, matrix):
        return x @ matrix.weight.data.double().T + (matrix.bias if matrix.has_bias else 0)

    def head(self, x, name, embedding, *, tied):
        return self.matmul(x, embedding) if tied else self.linear(x, name, embedding.num_rows)

    def norm(self, name, spec):
        gain, bias = (self.stored(f"{name}.{p}", spec.size).double() for p in ("weight", "bias"))

        def normalize(x):
            runs = x.unflatten(1, (-1, spec.size))
            if spec.kind == "layer":
                return F.layer_norm(runs, [spec.size], gain, bias, spec.eps).flatten(1)
            return F.rms_norm(runs, [spec.size], gain, spec.eps).flatten(1)

        return normalize

    def rotate(self, x, angles):
        turns = torch.complex(*angles.cos_sin(len(x)).double()[:, None].chunk(2, dim=2))
        pairs = torch.complex(*x.unflatten(1, (-1, angles.spec.head_dim)).chunk(2, dim=2)) * turns
        return torch.cat((pairs.real, pairs.imag), dim=2).flatten(1)

    def attend(self, query, key, value, spec):
        heads = (x.unflatten(1, (-1, spec.cache.head_dim)) for x in (query, key, value))
        distance = torch.arange(len(query))[:, None] - torch.arange(len(query))
        is_seen = (distance >= 0) & (distance < (spec.cache.window or math.inf))
        output = F.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in heads), is_seen, scale=spec.scale, enable_gqa=True
        )
        return output.transpose(0, 1).flatten(1)

    def route(self, scores, spec):
        assert spec.routing == "normalised"
        best, experts = scores.topk(spec.num_active)
        return torch.zeros_like(scores).scatter(1, experts, best.softmax(1))

    def experts(self, x, shares, spec, matrices):
        def mlp(gate, up, down):
            inner = self.matmul(x, gate).activate(spec.activation) * self.matmul(x, up)
            return self.matmul(inner, down)

        return sum(shares[:, [index]] * mlp(*each) for index, each in enumerate(matrices))
