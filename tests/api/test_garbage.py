import gc
import sys

import pytest

from ferrule import SamplingParams
from ferrule._garbage import few_full_collections, importing_torch
from ferrule.frontend.inputs import InputProcessor


def test_only_full_collections_wait_and_only_meanwhile():
    before = gc.get_threshold()
    with pytest.raises(KeyError), few_full_collections():  # noqa: PT012
        with few_full_collections():
            pass
        during = gc.get_threshold()
        raise KeyError
    assert during[:2] == before[:2]
    assert during[2] > before[2]
    assert gc.get_threshold() == before


def test_an_import_leaves_frozen_objects_frozen(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    gc.freeze()
    with importing_torch():
        assert not gc.isenabled()
    assert gc.isenabled()
    assert gc.get_freeze_count()


def test_garbage_that_may_hold_tensors_is_still_collected():
    pytest.importorskip("torch")
    with importing_torch():
        assert gc.isenabled()


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_no_full_collection_falls_in_the_preparing_of_prompts(make_tiny, monkeypatch, method):
    name = {"generate": "prepare", "chat": "chat"}[method]
    work, before, during = getattr(InputProcessor, name), gc.get_threshold(), []

    def watched(*args, **kwargs):
        during.append(gc.get_threshold()[2])
        return work(*args, **kwargs)

    monkeypatch.setattr(InputProcessor, name, watched)
    with make_tiny(chat_template="{{ messages[0].content }}") as llm:
        prompt = "Hi" if method == "generate" else [{"role": "user", "content": "Hi"}]
        getattr(llm, method)(prompt, SamplingParams(max_tokens=1), use_tqdm=False)
    assert min(during) > before[2]
    assert gc.get_threshold() == before
