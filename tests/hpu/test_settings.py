import pytest

from ferrule_hpu.settings import Range, read_settings


def test_an_option_beats_a_variable_and_a_variable_its_old_spelling():
    environment = {
        "VLLM_PROMPT_SEQ_BUCKET_MIN": "64",
        "VLLM_PROMPT_SEQ_BUCKET_STEP": "64",
        "VLLM_PROMPT_QUERY_BUCKET_STEP": "256",
        "VLLM_PROMPT_QUERY_BUCKET_MAX": "512",
        "VLLM_SKIP_WARMUP": "True",
        "VLLM_GRAPH_RESERVED_MEM": "0.4",
        "VLLM_DECODE_BS_BUCKET_MAX": "",
    }
    settings = read_settings({"prompt_query_bucket_max": 1024, "fp32_softmax": False}, environment)
    assert settings.ranges["prompt_query"] == Range(64, 256, 1024)
    assert settings.ranges["decode_bs"] == Range()
    assert (settings.skip_warmup, settings.fp32_softmax) == (True, False)
    assert settings.graph_reserved_mem == 0.4


@pytest.mark.parametrize(
    ("options", "environment", "strategy"),
    [
        ({}, {}, None),
        ({}, {"VLLM_BUCKETING_STRATEGY": "lin"}, "lin"),
        ({}, {"VLLM_BUCKETING_STRATEGY": "pad"}, "exp"),
        ({}, {"VLLM_BUCKETING_STRATEGY": "exp", "VLLM_EXPONENTIAL_BUCKETING": "false"}, "lin"),
        ({"bucketing_strategy": "lin"}, {"VLLM_EXPONENTIAL_BUCKETING": "1"}, "lin"),
    ],
)
def test_the_strategy(options, environment, strategy):
    assert read_settings(options, environment).bucketing_strategy == strategy


def test_a_variable_that_means_nothing_gets_one_line(log):
    retired = [
        "QUANT_CONFIG",
        "VLLM_CONTIGUOUS_PA",
        "VLLM_DECODE_BLOCKS_BUCKET_MAX",
        "VLLM_DECODE_BS_BUCKET_PAD_MAX",
        "VLLM_DECODE_SEQ_BUCKET_MAX",
        "VLLM_PROFILER_ENABLED",
        "VLLM_USE_V1",
    ]
    others = ["VLLM_DECODE_BS_BUCKET_MAX", "VLLM_PROMPT_SEQ_BUCKET_MAX", "VLLM_API_KEY", "HOME"]
    read_settings({}, dict.fromkeys([*retired, *others], "1"))
    assert [line.partition(" has no effect: ")[0] for line in log.messages] == retired


@pytest.mark.parametrize(
    ("options", "environment", "message"),
    [
        (
            {},
            {"VLLM_DECODE_BS_BUCKET_STEP": "0"},
            "VLLM_DECODE_BS_BUCKET_STEP must be .* 1, not '0'",
        ),
        ({}, {"VLLM_PROMPT_SEQ_BUCKET_MAX": "2k"}, "VLLM_PROMPT_SEQ_BUCKET_MAX must be an integer"),
        ({}, {"VLLM_GRAPH_RESERVED_MEM": "10"}, "at least 0 and below 1, not '10'"),
        ({}, {"VLLM_GRAPH_PROMPT_RATIO": "nan"}, "from 0 to 1, not 'nan'"),
        ({}, {"VLLM_SKIP_WARMUP": "maybe"}, "true or false, not 'maybe'"),
        ({"decode_bs_bucket_max": True}, {}, "backend_options: decode_bs_bucket_max must be"),
        ({"decode_bs_bucket_max": 2.5}, {}, "an integer of at least 1, not 2.5"),
        ({"bucketing_strategy": ["lin"]}, {}, "must be exp or lin"),
        ({"decode_bs_bucket_min": 9}, {"VLLM_DECODE_BS_BUCKET_MAX": "8"}, "is 9, above .* of 8"),
    ],
)
def test_a_bad_value_is_refused_by_name(options, environment, message):
    with pytest.raises(ValueError, match=message):
        read_settings(options, environment)
