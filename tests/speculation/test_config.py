import json
from dataclasses import replace
from pathlib import Path

import pytest

from ferrule import LLM, EngineArgs

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
DRAFT = {"method": "draft_model", "model": "small", "num_speculative_tokens": 3}
SUFFIX = {
    "method": "suffix",
    "num_speculative_tokens": 24,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_max_spec_factor": 1.0,
    "suffix_decoding_max_cached_requests": 10_000,
    "suffix_decoding_share_replies": False,
}


def lookup(shortest, longest):
    return NGRAM | {"prompt_lookup_min": shortest, "prompt_lookup_max": longest}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, None),
        ({"method": "none", "num_speculative_tokens": 3}, {"method": "none"}),
        ({"method": "suffix"}, SUFFIX),
        (NGRAM, lookup(5, 5)),
        (NGRAM | {"prompt_lookup_max": 3, "model": None}, lookup(3, 3)),
        (NGRAM | {"prompt_lookup_min": 7}, lookup(7, 7)),
        (lookup(2, 4), lookup(2, 4)),
        ({"model": "[ngram]", "num_speculative_tokens": 3}, lookup(5, 5)),
        ({"model": Path("small"), "num_speculative_tokens": 3}, DRAFT),
        (DRAFT | {"parallel_drafting": False, "use_heterogeneous_vocab": False}, DRAFT),
        (DRAFT | {"revision": "v2"}, DRAFT | {"revision": "v2"}),
        ({"method": "mtp"}, {"method": "mtp", "num_speculative_tokens": 3}),
        (NGRAM | {"method": "qwen3_next_mtp"}, NGRAM | {"method": "mtp"}),
        ({"model": "a/EAGLE3-8B"}, DRAFT | {"method": "eagle3", "model": "a/EAGLE3-8B"}),
    ],
)
def test_what_is_left_out_is_filled_in_as_vllm_does(given, meant):
    args = EngineArgs(speculative_config=given)
    assert args.speculative_config == replace(args).speculative_config == meant


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("ngram", "a dict"),
        (
            DRAFT | {"method": "egale"},
            "'ngram', 'draft_model', 'suffix', 'mtp', 'eagle3', 'none', not 'egale'",
        ),
        (DRAFT | {"rejection_sample_method": "fly"}, "drafts that change answers"),
        ({"method": "mtp", "rejection_sample_method": "synthetic"}, "drafts that change answers"),
        ({"num_speculative_tokens": 3}, "method"),
        (DRAFT | {"subfolder": "a"}, "'subfolder'; the keys are"),
        (NGRAM | {"prompt_lookup_mx": 1}, "did you mean 'prompt_lookup_max'"),
        ({"method": "ngram"}, "num_speculative_tokens.* an integer"),
        (NGRAM | {"num_speculative_tokens": 0}, "at least 1"),
        (NGRAM | {"num_speculative_tokens": 10**6}, "at most 64"),
        (lookup(4, 2), "at most prompt_lookup_max=2, not 4"),
        (lookup(0, 2), "prompt_lookup_min.* at least 1"),
        (NGRAM | {"model": "small"}, "'model'.* no use with 'ngram'"),
        (DRAFT | {"prompt_lookup_max": 2}, "no use with 'draft_model'"),
        (SUFFIX | {"suffix_decoding_max_tree_depth": 0}, "depth.* at least 1"),
        (SUFFIX | {"suffix_decoding_share_replies": "no"}, "share_replies"),
        (SUFFIX | {"method": "ngram"}, "no use with 'ngram'"),
        (DRAFT | {"model": None}, "the draft model"),
        ({"method": "eagle3"}, "the draft model"),
        (DRAFT | {"model": 7}, "a string"),
        (DRAFT | {"revision": 7}, "revision.* a string"),
        (DRAFT | {"parallel_drafting": True}, "several tokens at once"),
    ],
)
def test_a_bad_config_is_refused_by_name(given, words):
    with pytest.raises(ValueError, match=f"speculative_config.*{words}"):
        EngineArgs(speculative_config=given)


@pytest.mark.parametrize("method", ["eagle", "dflash", "medusa", "mlp_speculator"])
def test_a_drafter_that_ferrule_lacks_is_left_out_and_that_is_said(method):
    with pytest.warns(FutureWarning, match=f"has no '{method}' drafter, so it generates with no d"):
        args = EngineArgs(speculative_config=DRAFT | {"method": method})
    assert args.speculative_config == {"method": "none"}


@pytest.mark.parametrize(
    ("key", "value"),
    [("draft_tensor_parallel_size", 1), ("num_speculative_tokens_per_batch_size", [[1, 8, 3]])],
)
def test_a_key_that_only_tunes_the_drafts_is_not_needed(key, value):
    with pytest.warns(FutureWarning, match=rf"'{key}'\] is not needed"):
        args = EngineArgs(speculative_config=DRAFT | {key.replace("_", "-"): value})
    assert args.speculative_config == DRAFT


def test_a_head_given_as_the_model_names_the_model_and_the_config(tmp_path):
    about = {"algorithm": "eagle3", "verifier": {"name_or_path": "owner/big"}}
    fields = {"speculators_model_type": "eagle3", "speculators_config": about}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="'owner/big', with --speculative-config") as raised:
        LLM(tmp_path, device="cpu")
    advised = json.loads(str(raised.value).split("'")[-2])
    assert advised == {"method": "eagle3", "model": str(tmp_path)}


def test_a_draft_model_is_refused_under_ray():
    EngineArgs(speculative_config=NGRAM, distributed_executor_backend="ray")
    with pytest.raises(ValueError, match="use 'mp', or the method 'ngram'"):
        EngineArgs(speculative_config=DRAFT, distributed_executor_backend="ray")


def test_a_drafter_is_refused_in_a_pipeline():
    with pytest.raises(ValueError, match="use tensor_parallel_size, or the method 'suffix'"):
        EngineArgs(speculative_config={"method": "mtp"}, pipeline_parallel_size=2)
