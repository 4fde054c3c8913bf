import pytest

from tests.support.text import sentencepiece_tokenizer, write_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The words that start a server in a few seconds: random weights, and token ids only."""
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"))
    context = '{"max_position_embeddings": 1000000}'
    return [
        *(folder, "--load-format", "dummy", "--skip-tokenizer-init", "--hf-overrides", context),
        *("--max-num-seqs", 2, "--served-model-name", "tiny", "--kv-cache-memory-bytes", "1G"),
    ]


@pytest.fixture(scope="session")
def tiny_with_text(tmp_path_factory):
    """Its tokenizer and its template both add BOS, and it has sampling defaults."""
    defaults = {"temperature": 0.5, "top_k": 1, "max_new_tokens": 5}
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny_with_text"), defaults)
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    return folder
