"""A file's pages leave the process with the tensor that read them."""

import sys

import psutil
import pytest
import torch
from safetensors.torch import save_file

from ferrule.weights import mapping
from ferrule.weights.checkpoint import open_checkpoint
from ferrule.weights.source import ModelSource
from tests.gguf.files import tiny_llama, write

NAME, SHAPE = "model.embed_tokens.weight", (2**18, 32)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of mapped files")
@pytest.mark.parametrize("filename", ["model.gguf", "model.safetensors"])
def test_pages_go_back_once_copied_or_dropped(tmp_path, monkeypatch, filename):
    path, (metadata, tensors) = tmp_path / filename, tiny_llama(vocab_size=SHAPE[0])
    embedding = torch.from_numpy(tensors["token_embd.weight"])
    if is_gguf := path.suffix == ".gguf":
        write(path, metadata, tensors)
    else:
        save_file({NAME: embedding, "other": torch.ones(4)}, path)

    def resident_share():
        maps = psutil.Process().memory_maps()
        return sum(each.rss for each in maps if each.path == str(path)) / embedding.nbytes

    source = ModelSource(str(path if is_gguf else tmp_path))
    checkpoint = open_checkpoint(source, "auto", torch.device("cpu"))
    rows = checkpoint.take_matrix(NAME, *SHAPE).data[1:]
    assert resident_share() < 0.2

    monkeypatch.setattr(mapping, "_SLAB_BYTES", 5_000_000)
    copy = torch.empty(rows.shape)
    mapping.copy_rows(copy, rows)
    assert torch.equal(copy, embedding[1:])
    assert resident_share() < 0.2

    assert torch.equal(rows, embedding[1:])
    assert resident_share() > 0.9
    del rows
    assert resident_share() < 0.2
