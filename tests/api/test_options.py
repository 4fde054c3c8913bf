import math
import subprocess
import sys

import numpy as np
import pytest

from ferrule import LLM, EngineArgs, SamplingParams
from ferrule.sampling_params import StructuredOutputsParams
from tests.support.text import write_tiny_model

NUMBERS = "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty"
INTEGERS = "n top_k seed max_tokens min_tokens"


@pytest.mark.parametrize("name", [*NUMBERS.split(), *INTEGERS.split()])
def test_what_is_no_sound_number_is_refused_by_name(name):
    for value in (math.nan, math.inf, -math.inf, True, "1", 10**5000, [1]):
        with pytest.raises(ValueError, match=f"^{name} must be"):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"n": 16_385},
        {"n": 2, "temperature": 0},
        {"temperature": 2.1},
        {"top_p": 0},
        {"top_k": -2},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"stop": ["\ud800"]},
        {"stop": "a", "detokenize": False},
        {"stop_token_ids": [1.0]},
        {"allowed_token_ids": []},
        {"logit_bias": {5: math.nan}},
        {"logit_bias": {"x": 1}},
        {"ignore_eos": "no"},
        {"structured_outputs": "a"},
        {"structured_outputs": {"regex": 1}},
        {"ignore_eos": True, "structured_outputs": StructuredOutputsParams(regex="a")},
    ],
)
def test_bad_sampling_params_name_their_field(options):
    name = next(iter(options))
    with pytest.raises(ValueError, match=name) as caught:
        SamplingParams(**options)
    assert caught.value.parameter == name


def test_values_take_vllms_normal_forms():
    params = SamplingParams(temperature=1e-5, seed=-1, stop="a", top_p=None, n=np.int64(2))
    assert params == SamplingParams(temperature=0.01, stop=["a"], n=2)
    assert EngineArgs(dtype="half").dtype == "float16"


def test_a_field_that_is_changed_later_is_checked_too(make_tiny):
    params = SamplingParams()
    params.top_p = math.nan
    with pytest.raises(ValueError, match="top_p"):
        make_tiny().generate("Hi", params)


def test_a_misspelt_argument_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'max_model_len'"):
        LLM("unread", max_model_length=5)
    with pytest.raises(TypeError, match="did you mean 'temperature'"):
        SamplingParams(temprature=1)


@pytest.mark.parametrize("name", ["best_of", "guided_decoding", "use_beam_search"])
def test_a_sampling_argument_that_vllm_has_dropped_is_unknown(name):
    with pytest.raises(TypeError, match=f"unknown argument '{name}'"):
        SamplingParams(**{name: None})


def test_a_retired_argument_warns_once_at_the_callers_line(make_tiny):
    with pytest.warns(FutureWarning, match="swap_space") as caught:
        make_tiny(swap_space=4)
    assert [each.filename.endswith("conftest.py") for each in caught] == [True]


@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("checkpoint_prepare_on_startup", False, True),
        ("enable_prompt_embeds", False, True),
    ],
)
def test_a_missing_feature_is_taken_only_at_its_neutral_value(name, neutral, other):
    EngineArgs(**{name: neutral})
    with pytest.raises(ValueError, match=f"{name}=.*does not support"):
        EngineArgs(**{name: other})


def test_heavy_imports_wait_until_needed_and_logs_reach_stderr(tmp_path):
    script = """
import sys
from ferrule import LLM
assert not {"torch", "transformers", "ml_dtypes"} & set(sys.modules)
LLM(sys.argv[1], device="cpu", load_format="dummy", skip_tokenizer_init=True).generate([5])
assert not {"transformers", "PIL"} & set(sys.modules)
"""
    command = [sys.executable, "-c", script, write_tiny_model(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("KV cache:") == 1
