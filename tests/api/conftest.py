import pytest

from ferrule import LLM
from tests.support.text import SMOL, sentencepiece_tokenizer, write_tiny_model


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, device="cpu", dtype="float32", max_model_len=128, max_num_seqs=8) as llm:
        yield llm


@pytest.fixture
def make_tiny(tmp_path):
    def make(generation_config=None, /, **options):
        write_tiny_model(tmp_path, generation_config)
        sentencepiece_tokenizer().wrapped.save_pretrained(tmp_path)
        return LLM(tmp_path, device="cpu", load_format="dummy", max_num_seqs=8, **options)

    return make
