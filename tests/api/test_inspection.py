"""What scripts and operators see of an engine: its config, its profile and its start."""

import gzip
import json
import logging
import re
import time

import pytest
import torch

from ferrule import AsyncEngineArgs, EngineArgs, SamplingParams, _progress
from ferrule.frontend import startup
from tests.support.text import SMOL


def test_the_model_config_is_what_was_loaded(smol):
    from transformers import AutoConfig

    config, theirs = smol.model_config, AutoConfig.from_pretrained(SMOL)
    assert config is smol.llm_engine.model_config
    assert (config.model, config.max_model_len, config.dtype) == (SMOL, 128, torch.float32)
    assert (config.get_vocab_size(), config.get_hidden_size()) == (49152, 576)
    assert config.hf_config.to_dict() == theirs.to_dict() | {"_name_or_path": ""}


def test_the_model_config_has_the_overrides_and_the_defaults(make_tiny):
    config = make_tiny({"top_k": 7}, hf_overrides={"num_hidden_layers": 3}).model_config
    assert config.hf_text_config.num_hidden_layers == 3
    assert config.get_diff_sampling_param() == {"top_k": 7}


def test_a_profile_holds_the_steps_between_its_start_and_its_stop(make_tiny, tmp_path):
    config = {"profiler": "torch", "torch_profiler_dir": tmp_path / "new"}
    llm = make_tiny(profiler_config=config | {"torch_profiler_with_stack": True})
    llm.start_profile("mine")
    with pytest.raises(RuntimeError, match="running already"):
        llm.start_profile()
    llm.generate("Hi", SamplingParams(max_tokens=3, ignore_eos=True))
    llm.stop_profile()
    (path,) = (tmp_path / "new").glob("mine.*.pt.trace.json.gz")
    names = [
        event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    ]
    assert sum(bool(re.search(r"runner\.py.*: execute$", name)) for name in names) == 3


def test_a_profile_that_cannot_be_taken_is_never_promised(make_tiny):
    with pytest.raises(RuntimeError, match="torch_profiler_dir"):
        make_tiny().start_profile()
    with pytest.raises(ValueError, match=r"profiler_config\['profiler'\] must be"):
        EngineArgs(profiler_config={"profiler": "proton"})
    with pytest.warns(FutureWarning, match="only LLM and LLMEngine"):
        AsyncEngineArgs(profiler_config={"profiler": "torch", "torch_profiler_dir": "."})


def test_the_start_is_logged_before_any_file_is_sought_and_timed_to_its_end(
    make_tiny, monkeypatch, caplog
):
    def slowly(name):
        function = getattr(startup, name)

        def wrapped(args):
            assert "Starting an engine" in caplog.text
            result = function(args)
            delay[0] += 1000
            return result

        monkeypatch.setattr(startup, name, wrapped)

    delay, clock = [0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + delay[0])
    caplog.set_level(logging.INFO, "ferrule")
    slowly("pin_revisions")
    slowly("load_tokenizer")
    make_tiny()
    assert re.fullmatch(r"The engine started in 2\d{3}\.\d s", caplog.messages[-1])


@pytest.mark.parametrize("is_shown", [True, False])
def test_progress_reaches_a_log_as_whole_lines_ten_seconds_apart(
    caplog, capsys, monkeypatch, is_shown
):
    now = [0]
    monkeypatch.setattr(_progress.time, "monotonic", lambda: now[0])
    caplog.set_level(logging.INFO, "ferrule")
    for _ in _progress.Progress(range(25), "Loading", disable=not is_shown):
        now[0] += 1
    lines = [line.partition(" after ")[0] for line in caplog.messages]
    assert lines == [f"Loading: {count} of 25" for count in (1, 11, 21)] * is_shown
    assert capsys.readouterr().err == ""
