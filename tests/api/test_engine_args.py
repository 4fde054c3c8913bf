"""vLLM's arguments that decide nothing here, in Python and as flags."""

import pytest

from ferrule.api.engine_args import EngineArgs
from ferrule.cli.flags import Parser, add_engine_flags, given_engine_options


def from_flags(line):
    add_engine_flags(parser := Parser())
    return EngineArgs(**given_engine_options(parser.parse_args(line.split())))


def test_the_flags_on_mistrals_model_cards_are_taken():
    args = from_flags("--tokenizer_mode mistral --config_format mistral --load_format mistral")
    assert (args.tokenizer_mode, args.config_format, args.load_format) == ("mistral",) * 3


@pytest.mark.parametrize(
    "line", ["--async-scheduling", "--no-async-scheduling", "--stream-interval 10"]
)
def test_an_argument_that_vllm_still_has_is_not_called_retired(line):
    with pytest.warns(FutureWarning, match=r"^\w+ has no effect"):
        from_flags(line)


@pytest.mark.parametrize("name", ["task", "num_scheduler_steps", "guided_decoding_backend"])
def test_a_name_that_vllm_has_dropped_is_unknown(name):
    with pytest.raises(TypeError, match=f"unknown argument '{name}'"):
        EngineArgs(**{name: "auto"})


def test_help_tells_of_the_scheduling_policy():
    add_engine_flags(parser := Parser())
    assert "--scheduling-policy" in parser.format_help()
