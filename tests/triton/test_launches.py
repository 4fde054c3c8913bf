"""What one layer launches on an H100. A launch more is lost speed, which no other test would see.

Each line is a node of the lowered graph: the ops that it took, and the kernels that it launches.
"""

import json
from textwrap import dedent

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.backend import Options
from ferrule.cli.bench.shapes import ALL_SHAPES
from ferrule.weights.source import ModelSource
from ferrule.worker.protocol import WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_cuda._gpu.chip import Chip, Launcher
from tests.support.tiny_models import NEMOTRON_3_NANO
from tests.triton.stand_ins import Recorded, installed

MODELS = ALL_SHAPES | {"nemotron-3-nano": NEMOTRON_3_NANO | {"hybrid_override_pattern": "*MM"}}
CUT = {"num_hidden_layers": 3, "layer_types": None, "full_attention_interval": 3}
# A layer's first norm is in the last kernel of the layer before it.
LAYERS = {
    ("llama-3.1-8b", None, 1): """
        Linear: multiply_vector
        Split Rotary Rotary Attend: rotate_and_store attend merge
        Linear Add Norm: multiply_vector add_and_normalise
        Linear Activation: multiply_vector
        Linear Add Norm: multiply_vector add_and_normalise
    """,
    # cuBLAS takes a long prompt's matmuls, and adds to the residual stream as it goes.
    # A step with room for many decodes attends to their pods too.
    ("llama-3.1-8b", None, 2048): """
        Linear: mm
        Split Rotary Rotary Attend: rotate_and_store attend_wide attend attend merge
        Linear Add Norm: addmm_ add_and_normalise
        Linear Activation: mm activate_rows
        Linear Add Norm: addmm_ add_and_normalise
    """,
    # A norm rounds to FP8 for the matmul after it.
    ("llama-3.1-8b", "fp8", 1): """
        Linear: multiply
        Split Rotary Rotary Attend: rotate_and_store attend merge
        Linear Add Norm: quantize multiply add_and_normalise
        Linear Activation: multiply
        Linear Add Norm: quantize multiply add_and_normalise
    """,
    # The last kernel adds up each token's experts.
    ("qwen3-30b-a3b", None, 1): """
        Linear: multiply_vector
        Split Norm Norm Rotary Rotary Attend: rotate_and_store attend merge
        Linear Add Norm: multiply_vector add_and_normalise
        Linear Route ExpertMLP: multiply_vector pick multiply_experts multiply_experts
        Add Norm: add_and_normalise
    """,
    # The latent's norm and both rotations ride in the cache write.
    ("glm-4.7-flash", None, 1): """
        Linear: multiply_vector
        Split:
        Norm: add_and_normalise
        Linear: multiply_vector
        Split:
        Rotary Rotary Norm LatentAttend: multiply_vector store_latent attend merge multiply_vector
        Linear Add Norm: multiply_vector add_and_normalise
        Linear Activation: multiply_vector
        Linear: multiply_vector
        Linear Route ExpertMLP: multiply_vector pick multiply_experts multiply_experts
        Elementwise Add Add Norm: add_and_normalise
    """,
    ("gemma-4-26b-a4b", None, 1): """
        Linear: multiply_vector
        Split Norm Norm Norm Rotary Rotary Attend: rotate_and_store attend merge
        Linear: multiply_vector
        Norm Add Norm: add_and_normalise
        Norm: add_and_normalise
        Linear: multiply_vector
        Norm: add_and_normalise
        Linear Activation: multiply_vector
        Linear: multiply_vector
        Norm: add_and_normalise
        Route ExpertMLP: pick multiply_experts multiply_experts
        Norm Add: add_and_normalise
        Norm Add Gain Norm: add_and_normalise
    """,
    ("qwen3.5-9b", None, 1): """
        Linear: multiply_vector
        Split:
        CausalConv: convolve
        GatedDelta: scan_tokens
        Norm Activation Mul: normalise_groups
        Linear Add Norm: multiply_vector add_and_normalise
        Linear Activation: multiply_vector
        Linear Add Norm: multiply_vector add_and_normalise
    """,
    ("nemotron-3-nano", None, 1): """
        Linear: multiply_vector
        Split:
        CausalConv: convolve
        SSMScan: scan_tokens
        Activation Mul Norm: normalise_groups
        Linear Add Norm: multiply_vector add_and_normalise
    """,
}


class Log(Launcher, TorchDispatchMode):
    """Our kernels and, while it is entered, PyTorch's."""

    def __init__(self):
        Launcher.__init__(self, Chip(num_cores=132, is_hopper=True, has_gluon=True))
        TorchDispatchMode.__init__(self)
        self.launches, self.lines = [], []

    def __call__(self, kernel, grid, *args, **constants):
        self.launches.append(kernel.fn.__name__.lstrip("_"))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.__name__:
            self.launches.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})

    def follow(self, node):
        def logged(*inputs, op=node.op):
            self.launches = []
            with self:
                outputs = op(*inputs)
            self.lines.append(" ".join((" ".join(w.kind for w in node.work) + ":", *self.launches)))
            return outputs

        node.op = logged


@pytest.mark.parametrize(("shape", "quantization", "num_tokens"), LAYERS)
def test_a_layers_launches(tmp_path, monkeypatch, shape, quantization, num_tokens):
    monkeypatch.setattr(Recorded, "recorder", log := Log(), raising=False)
    (tmp_path / "config.json").write_text(json.dumps(MODELS[shape] | CUT))
    with installed("Recorded") as device:
        config = WorkerConfig(
            source=ModelSource(str(tmp_path)),
            device=device,
            options=Options(quantization=quantization),
            load_format="dummy",
            max_model_len=2048,
            num_blocks=256,
        )
        runner = Worker(config)._runner
    nodes = runner.model.graph.nodes
    for node in nodes:
        if node.layer == 1:
            log.follow(node)
    runner.dummy_run(runner.setup.limits.shape(num_tokens))
    assert log.lines == dedent(LAYERS[shape, quantization, num_tokens]).strip().splitlines()
