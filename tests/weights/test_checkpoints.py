"""Every layout of weight files loads the same model, and every broken one says what is wrong."""

import io
import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from ferrule.conformance.tiny_models import LLAMA

WEIGHTS = LLAMA.weights
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
FORMATS = {
    "safetensors": ("model.safetensors", save_file),
    "bin": ("pytorch_model.bin", torch.save),
    "old-bin": (
        "pytorch_model.bin",
        lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    ),
}


def reads_old_files():
    """The newest torch reads them only by running their code."""
    FORMATS["old-bin"][1]({}, file := io.BytesIO())
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


READS_OLD_FILES = reads_old_files()
every_format = pytest.mark.parametrize(
    "kind", [x for x in FORMATS if x != "old-bin" or READS_OLD_FILES]
)


def rewrite(folder, tensors=WEIGHTS, kind="safetensors", num_shards=1):
    """Replace the weight files, and return the new ones."""
    (folder / "model.safetensors").unlink()
    filename, save = FORMATS[kind]
    if num_shards == 1:
        save(tensors, folder / filename)
        return [folder / filename]
    shards = [f"part-{index}-{filename}" for index in range(num_shards)]
    weight_map = {name: shards[index % num_shards] for index, name in enumerate(tensors)}
    for shard in shards:
        save({name: tensors[name] for name in tensors if weight_map[name] == shard}, folder / shard)
    (folder / f"{filename}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return [folder / shard for shard in shards]


@every_format
@pytest.mark.parametrize("num_shards", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_layout_gives_the_same_weights(folder, load, kind, num_shards, dtype):
    expected = load(folder)
    assert torch.equal(
        expected["model.layers.1.mlp.gate_proj+up_proj"][LLAMA.mlp_size :], WEIGHTS[UP]
    )
    rewrite(folder, {name: each.to(dtype) for name, each in WEIGHTS.items()}, kind, num_shards)
    torch.testing.assert_close(load(folder), expected, rtol=0, atol=0)


def test_safetensors_are_preferred_unless_the_format_is_named(folder, load):
    torch.save(WEIGHTS | {NORM: 2 * WEIGHTS[NORM]}, folder / "pytorch_model.bin")
    assert torch.equal(load(folder)["model.norm"], WEIGHTS[NORM])
    assert torch.equal(load(folder, "pt")["model.norm"], 2 * WEIGHTS[NORM])


def test_weights_outlive_their_file(folder, load):
    weights, path = load(folder), folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(weights["model.norm"], WEIGHTS[NORM])


@pytest.mark.parametrize("factor", [1, 2])
def test_a_saved_head_is_shared_with_the_embedding_only_if_equal(folder, load, factor):
    head = factor * WEIGHTS["model.embed_tokens.weight"]
    rewrite(folder, WEIGHTS | {"lm_head.weight": head})
    weights = load(folder)
    assert torch.equal(weights["lm_head"], head)
    assert (weights["lm_head"] is weights["model.embed_tokens"]) == (factor == 1)


def test_the_rotary_buffers_of_old_checkpoints_are_passed_over(folder, load):
    expected = load(folder)
    rewrite(folder, WEIGHTS | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)})
    torch.testing.assert_close(load(folder), expected)


def test_dummy_weights_need_no_file_and_repeat(folder, load):
    (folder / "model.safetensors").unlink()
    weights = load(folder, "dummy")
    assert all(each.isfinite().all() and each.std() > 0 for each in weights.values())
    torch.testing.assert_close(load(folder, "dummy"), weights, rtol=0, atol=0)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.skipif(READS_OLD_FILES, reason="this torch reads them")
def test_an_old_file_that_torch_refuses_has_a_way_out(folder, load):
    rewrite(folder, WEIGHTS, "old-bin")
    with pytest.raises(ValueError, match=r"before PyTorch 1\.6.*convert it to safetensors"):
        load(folder)


@pytest.mark.parametrize("kind", ["bin", "old-bin"])
def test_a_pickle_with_code_is_refused_and_not_run(folder, load, kind):
    rewrite(folder, WEIGHTS | {"extra": MakesAFolder(folder / "ran")}, kind)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*not plain weights"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "contents",
    [{"state_dict": WEIGHTS}, [WEIGHTS[NORM]], WEIGHTS | {"step": 7}, WEIGHTS | {7: WEIGHTS[NORM]}],
    ids=["nested", "list", "number", "unnamed"],
)
def test_a_pickle_of_something_else_is_refused(folder, load, contents):
    rewrite(folder, contents, "bin")
    with pytest.raises(ValueError, match="not plain weights"):
        load(folder)


DAMAGE = {
    "empty": lambda data: b"",
    "cut-in-the-header": lambda data: data[:40],
    "cut-in-half": lambda data: data[: len(data) // 2],
    "cut-near-the-end": lambda data: data[:-30],
    "zeroed": lambda data: bytes(len(data)),
    "bad-header": lambda data: b"\xff" * 200 + data[200:],
    "a-pointer-in-its-place": lambda data: b"version 1\noid sha256:00\nsize 1234\n",
}


@every_format
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(folder, load, kind, damage):
    path = rewrite(folder, kind=kind, num_shards=2)[1]
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(ValueError, match=rf"{path.name} \([\d,]+ bytes\).*download it again"):
        load(folder)


def test_no_weights(folder, load):
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors or pytorch_model\.bin"):
        load(folder)


@every_format
def test_a_missing_shard_is_named(folder, load, kind):
    path = rewrite(folder, kind=kind, num_shards=3)[1]
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name} is listed in .* but missing"):
        load(folder)


def test_a_tensor_in_two_shards(folder, load):
    save_file(WEIGHTS, rewrite(folder, num_shards=2)[1])
    with pytest.raises(ValueError, match="in another shard too"):
        load(folder)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a": "part', "not valid JSON"),
        ("{}", "no weight_map"),
        ('{"weight_map": []}', "no weight_map"),
        ('{"weight_map": {"a": "../model.safetensors"}}', "outside the model's folder"),
    ],
)
def test_a_bad_index(folder, load, index, message):
    rewrite(folder, num_shards=2)
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ValueError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({UP: WEIGHTS[UP].T.contiguous()}, rf"{UP} has shape \[128, 320\], not \[320, 128\]"),
        ({NORM: torch.ones(1)}, rf"{NORM} has shape \[1\], not \[128\]"),
        ({"model.layers.2.mlp.up_proj.weight": torch.ones(1)}, r"no use for .*layers\.2\.mlp"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}, r"no use for .*q_proj\.bias"),
        ({UP: WEIGHTS[UP].to(torch.int8)}, r"torch\.int8, and only unquantised"),
        ({UP: WEIGHTS[UP].to(torch.float8_e4m3fn)}, "float8_e4m3fn, and only unquantised"),
    ],
    ids=["missing", "transposed", "broadcast", "extra-layer", "extra-bias", "int8", "float8"],
)
def test_a_tensor_that_does_not_fit_is_named(folder, load, changes, message):
    rewrite(folder, {name: each for name, each in (WEIGHTS | changes).items() if each is not None})
    with pytest.raises(ValueError, match=message):
        load(folder)
