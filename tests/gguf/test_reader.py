"""The header's reader, against the `gguf` package's and on damaged files."""

import random
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from ferrule.weights.gguf.reader import Array, GGUFFile
from ferrule.weights.source import ModelSource
from tests.gguf.files import stored_as, tiny_llama, tiny_vocabulary, write


@pytest.fixture
def path(tmp_path):
    metadata, tensors = tiny_llama()
    return write(tmp_path / "a.gguf", metadata | tiny_vocabulary(), stored_as(tensors, Type.Q8_0))


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_kind_of_value_and_tensor_reads_as_in_gguf(tmp_path, alignment):
    values = {Value.STRING: "naïve 🦙", Value.BOOL: True, Value.FLOAT32: 0.1, Value.FLOAT64: 0.1}
    for bits in (8, 16, 32, 64):
        values |= {Value[f"UINT{bits}"]: 2**bits - 1, Value[f"INT{bits}"]: -(2 ** (bits - 1))}
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(alignment)
    for kind, value in values.items():
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value, type(value)(), value], Value.ARRAY, kind)
    for index, (kind, (_, num_bytes)) in enumerate(gguf.GGML_QUANT_SIZES.items()):
        shape = (*(2, 3, 1)[: index % 4], num_bytes * 3)
        data = np.random.default_rng(index).integers(256, size=shape, dtype=np.uint8)
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    ours, theirs = GGUFFile.read(tmp_path / "a.gguf"), gguf.GGUFReader(tmp_path / "a.gguf")
    assert list(ours.metadata) == [key for key in theirs.fields if not key.startswith("GGUF.")]
    for kind, value in values.items():
        assert ours.metadata[f"one.{kind.name}"] == value
        items = ours.metadata[f"many.{kind.name}"].read()
        items = [each.decode() for each in items] if kind == Value.STRING else items
        assert items == theirs.fields[f"many.{kind.name}"].contents()
    assert [(n, t.type, t.shape, t.read()) for n, t in ours.tensors.items()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
    ]


def test_a_config_needs_neither_torch_nor_the_vocabulary(path):
    program = (
        "import sys; from ferrule.weights.source import ModelSource\n"
        "from ferrule.weights.gguf.reader import Array; del Array.read\n"
        "print(ModelSource(sys.argv[1]).json('config.json')['vocab_size'], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True) == "64 False\n"


def test_a_file_that_is_cut_off_anywhere_says_so(path):
    whole = path.read_bytes()
    start = min(tensor.offset for tensor in GGUFFile.read(path).tensors.values())
    for size in [*range(4, start, 7), start, start + 100, len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=rf"a\.gguf is cut off.* has {size:,} bytes"):
            GGUFFile.read(path)


def test_a_damaged_header_is_refused_by_name_or_stays_inside_the_file(path):
    whole, rng, num_refused = path.read_bytes(), random.Random(0), 0
    start = min(tensor.offset for tensor in GGUFFile.read(path).tensors.values())
    for _ in range(1500):
        data, at, size = bytearray(whole), rng.randrange(start), rng.choice([1, 1, 1, 4, 8])
        patch = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b"\x09", b""])
        data[at : at + (len(patch) or size)] = patch
        path.write_bytes(data)
        source = ModelSource(str(path))
        try:
            source.json("config.json"), source.json("generation_config.json")
        except ValueError as error:
            message, num_refused = str(error), num_refused + 1
        else:
            message = str(path)
            for each in (*source.gguf.tensors.values(), *source.gguf.metadata.values()):
                if isinstance(each, Array):
                    assert len(each.read()) == each.length
                elif hasattr(each, "shape"):
                    assert len(each.read()) == each.num_bytes > 0
        assert str(path) in message
        assert len(message) < 600
    assert num_refused > 750


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"", 0, b"<htm", "is not a GGUF file: it begins with b'<htm"),
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1, and only"),
        (b"GGUF", 0, struct.pack(">I", 3), "it is big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "claims 1,099,511,627,776 tensors"),
        (b"llama.block_count", 0, b"\x63", "key 'llama.block_count' has the unknown type 99"),
        (b"tokenizer.ggml.scores", 4, b"\x09", "is an array of arrays"),
        (b"tokenizer.ggml.tokens", 16, b"\xff" * 8, "cut off or damaged.*'tokenizer.ggml.tokens'"),
        (b"blk.0.attn_", 0, b"k", "tensor 'blk.0.attn_k.weight' comes twice"),
        (b"blk.0.attn_", 0, b"\xff", "the name of tensor 1 is not UTF-8"),
        (b"token_embd.weight", 0, b"\x05", "has 5 dimensions"),
        (b"token_embd.weight", 4, b"\x21", r"shape \[64, 33\], which Q8_0 cannot hold"),
        (b"token_embd.weight", 12, b"\x41", "overlaps 'blk.0.attn_q.weight'"),
        (b"token_embd.weight", 20, b"\xc8", "has type 200, which the gguf package does not know"),
    ],
)
def test_the_cause_is_named(path, after, skip, patch, message):
    data = bytearray(path.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(patch)] = patch
    path.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        ModelSource(str(path)).json("config.json")


def test_an_empty_file(tmp_path):
    (tmp_path / "a.gguf").touch()
    with pytest.raises(ValueError, match="is not a GGUF file: it is empty"):
        GGUFFile.read(tmp_path / "a.gguf")
