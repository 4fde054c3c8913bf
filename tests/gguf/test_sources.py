"""Finding a GGUF model: a file, its parts, and a repository's on a mock of the hub."""

import pytest
from huggingface_hub import constants

from ferrule.weights.gguf.choice import choose, models_among
from ferrule.weights.source import ModelSource
from tests.gguf.files import tiny_llama, write
from tests.support.hub import mock_hub

METADATA, TENSORS = tiny_llama()
CONTENTS = {name: tensor.tobytes() for name, tensor in TENSORS.items()}


def contents(name, **options):
    tensors = ModelSource(str(name), **options).gguf.tensors
    return {name: tensor.read() for name, tensor in tensors.items()}


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "repository/big").mkdir(parents=True)
    write(tmp_path / "repository/big/m-F32.gguf", METADATA, TENSORS, split_max_tensors=4)
    return sorted((tmp_path / "repository/big").iterdir())


def test_any_part_of_a_split_model_gives_the_whole(parts):
    assert len(parts) == 3
    assert contents(parts[0]) == contents(parts[2]) == CONTENTS


def test_a_missing_part(parts):
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00003\.gguf, a part of .* is missing"):
        contents(parts[0])


def test_a_part_under_another_name(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(ValueError, match="is part 3 of 3, where part 2 of 3 was expected"):
        contents(parts[0])
    with pytest.raises(ValueError, match="is part 1 of 3, where part 1 of 1 was expected"):
        contents(parts[0].rename(parts[0].with_name("m.gguf")))


def test_a_file_with_no_suffix_or_with_a_colon(tmp_path):
    assert contents(write(tmp_path / "sha256:0123", METADATA, TENSORS)) == CONTENTS


def test_a_file_that_does_not_exist(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"there is no file .*typo\.gguf"):
        contents(tmp_path / "typo.gguf")


def test_a_folder_of_gguf_files(parts):
    with pytest.raises(FileNotFoundError, match=r"but GGUF files \(m-F32-00001-of-00003\.gguf\)"):
        ModelSource(str(parts[0].parent)).json("config.json")
    assert contents(f"{parts[0].parent}:f32") == CONTENTS


MODELS = models_among(
    [
        *("README.md", "m-BF16.gguf", "m.f16.gguf", "mmproj-m-F16.gguf", "m-Q4_0_4_4.gguf"),
        *("m-Q4_0.gguf", "m-Q4_K_M.gguf", "m-IQ4_XS-imat.gguf", "m-Q2_K.gguf", "m-UD-Q2_K.gguf"),
        *("m-Q5_0.gguf", "m-Q5_0-00001-of-00002.gguf", "m-Q5_0-00002-of-00002.gguf"),
        *("m-Q5_1.gguf", "Q5_1/m-Q5_1-00001-of-00002.gguf", "m-i1-Q6_K.gguf", "m-UD-IQ1_S.gguf"),
        *("Q6_K/m-Q6_K-00001-of-00002.gguf", "m-Q3_K.gguf", "m-chat-Q3_K.gguf"),
        *("old/m-Q4_1.gguf", "new/m-Q4_1.gguf"),
        *(f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (2, 1)),
    ]
)


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("F16", "m.f16.gguf"),
        ("Q4_0", "m-Q4_0.gguf"),
        ("IQ4_XS", "m-IQ4_XS-imat.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("Q2_K", "m-Q2_K.gguf"),
        ("IQ1_S", "m-UD-IQ1_S.gguf"),
        ("Q5_0", "m-Q5_0.gguf"),
        ("Q5_1", "m-Q5_1.gguf"),
        ("Q6_K", "Q6_K/m-Q6_K-00001-of-00002.gguf"),
        ("UD-Q2_K", "m-UD-Q2_K.gguf"),
        ("m-Q2_K.gguf", "m-Q2_K.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, chosen):
    assert choose("owner/m", tag, MODELS) == chosen


def test_a_tag_is_never_guessed_at():
    with pytest.raises(ValueError, match=r"several .* as in 'owner/m:m-Q3_K\.gguf'"):
        choose("owner/m", "Q3_K", MODELS)
    with pytest.raises(ValueError, match=r"several .*new/m-Q4_1\.gguf, old/"):
        choose("owner/m", "Q4_1", MODELS)
    with pytest.raises(FileNotFoundError, match=r"no GGUF file for 'Q4_K'; it has .*m-Q4_K_M"):
        choose("owner/m", "Q4_K", MODELS)


@pytest.fixture
def hub(parts, tmp_path):
    write(tmp_path / "repository/m-Q4_K_M.gguf", METADATA, TENSORS)
    with mock_hub(tmp_path / "cache") as hub:
        hub.push("owner/m", tmp_path / "repository")
        yield hub


@pytest.mark.parametrize(("tag", "num_files"), [("Q4_K_M", 1), ("F32", 3)])
@pytest.mark.parametrize("revision", [None, "v2", "a commit"])
def test_only_the_named_model_is_fetched_and_it_then_loads_offline(
    hub, tmp_path, monkeypatch, tag, num_files, revision
):
    commit = hub.push("owner/m", tmp_path / "repository", "v2")
    revision = commit if revision == "a commit" else revision
    assert contents(f"owner/m:{tag}", revision=revision, token="made-up") == CONTENTS
    assert [tag in name for name in hub.downloads()] == [True] * num_files
    assert {call.token for call in hub.calls if "owner/m" in call.path} == {"Bearer made-up"}

    hub.calls.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert contents(f"owner/m:{tag}", revision=revision) == CONTENTS
    assert not hub.calls


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/m", "as in 'owner/model:Q4_K_M'"),
        ("owner/m:Q6_K", r"no GGUF file for 'Q6_K'; it has big/m-F32.*, m-Q4_K_M\.gguf"),
        ("owner/other:Q6_K", "status 404; check the name"),
    ],
)
def test_a_name_that_the_hub_does_not_have(name, message):
    with pytest.raises(FileNotFoundError, match=message):
        ModelSource(name).json("config.json")
