"""The Arm kernels, cross-compiled and run under qemu-user. `nox -s arm` runs this."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from ferrule.backend import WEIGHT_FORMATS
from ferrule_cpu.packer import NATIVE_FORMATS
from tests.cpu import blocks

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SOURCES = Path(__file__).parents[2] / "backends/cpu/csrc"
DENSE_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason=f"needs {COMPILER} and {EMULATOR}",
    ),
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")

    def build(*arguments):
        flags = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-Wall", "-Wextra"]
        subprocess.run([COMPILER, *flags, "-Werror", *arguments], cwd=folder, check=True)

    for isa, march in [("portable", "armv8-a"), ("neon_dot", "armv8.2-a+dotprod")]:
        kernels = SOURCES / "kernels/kernels.cpp"
        build(f"-march={march}", f"-DFERRULE_ISA={isa}", "-c", kernels, "-o", f"{isa}.o")
    sources = [path for path in SOURCES.glob("*.cpp") if path.name != "module.cpp"]
    sources += [Path(__file__).with_name("driver.cpp"), "portable.o", "neon_dot.o"]
    build("-DFERRULE_HAS_neon_dot", f"-I{SOURCES}", *sources, "-static", "-pthread", "-o", "driver")

    def run(cpu, *arguments, arrays=()):
        command = [EMULATOR, "-cpu", cpu, folder / "driver", *map(str, arguments)]
        data = b"".join(array.contiguous().view(torch.uint8).numpy().tobytes() for array in arrays)
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout

    return run


@pytest.fixture(params=[("cortex-a72", "portable"), ("neoverse-n1", "neon_dot")], ids="-".join)
def native(request, driver):
    def run(*arguments, arrays):
        output = driver(*request.param, *arguments, arrays=arrays)
        return torch.frombuffer(bytearray(output), dtype=torch.float32)

    return run


def table_of(name):
    return [torch.tensor(WEIGHT_FORMATS[name].table, dtype=torch.int8)]


def matmul(native, code, data, x, quantize=True, table=()):
    sizes = len(data), data[0].nbytes, len(x)
    return native("matmul", code, *sizes, int(quantize), arrays=[*table, data, x]).view(len(x), -1)


def test_dot_products_are_chosen_only_where_the_cpu_has_them(driver):
    assert driver("neoverse-n1").split() == [b"neon_dot", b"portable"]
    assert driver("cortex-a72").split() == [b"portable"]


@pytest.mark.parametrize("quantize", [True, False])
@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_block_matmuls(native, name, quantize):
    width, code = 608 if WEIGHT_FORMATS[name].num_values == 32 else 768, NATIVE_FORMATS[name].value
    weight, x = blocks.weight(name, width, 70), blocks.whole_inputs(39, width)
    together = matmul(native, code, weight.data, x, quantize, table_of(name))
    assert_close(together, (x.double() @ blocks.values(weight).double().T).float())
    for num_rows in range(1, 10):
        alone = matmul(native, code, weight.data, x[:num_rows], quantize, table_of(name))
        assert torch.equal(alone, together[:num_rows])


@pytest.mark.parametrize("name", NATIVE_FORMATS)
def test_block_embeddings(native, name):
    table = blocks.weight(name, 512, 37)
    arrays = [*table_of(name), table.data]
    actual = native("embed", NATIVE_FORMATS[name].value, *table.data.shape, arrays=arrays)
    assert torch.equal(actual, blocks.values(table).flatten())


def test_dense_matmuls(native, dtype):
    data, x = (torch.randn(70, 515) / 23).to(dtype), torch.randn(39, 515)
    together = matmul(native, DENSE_FORMATS[dtype], data, x)
    assert_close(together, (x.double() @ data.double().T).float())
    assert torch.equal(matmul(native, DENSE_FORMATS[dtype], data, x[:1]), together[:1])


def test_attention(native, dtype):
    qkv = torch.randn(270, 5, 40).to(dtype).float()
    query, key, value = qkv.transpose(0, 1).split([3, 1, 1])
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.125)
    actual = native("attend", DENSE_FORMATS[dtype], 3, 1, 40, 270, arrays=[qkv])
    assert_close(actual, expected.transpose(0, 1).flatten())


def test_adapters(native, dtype):
    down, up = (torch.randn(10, 37) / 6).to(dtype), (torch.randn(70, 10) / 3).to(dtype)
    x = torch.randn(5, 37)
    actual = native("adapt", DENSE_FORMATS[dtype], 70, 37, 5, 10, arrays=[down, up, x])
    assert_close(actual, (x.double() @ down.double().T @ up.double().T).float().flatten())


def test_experts(native):
    router, x = torch.randn(5, 43) / 6, torch.randn(30, 43)
    ups, downs = torch.randn(5, 2 * 21, 43) / 6, torch.randn(5, 43, 21) / 4
    shares, picks = (x @ router.T).softmax(1).topk(2)
    gate, up = torch.einsum("tpoi,ti->tpo", ups[picks], x).chunk(2, dim=2)
    expected = torch.einsum("tp,tpoi,tpi->to", shares, downs[picks], F.silu(gate) * up)
    matrices = [matrix for pair in zip(ups, downs, strict=True) for matrix in pair]
    actual = native("experts", 0, 5, 43, 21, 30, arrays=[router, *matrices, x])
    assert_close(actual, expected.flatten())
