"""Whole engines on the stand-in: what compiles and when, and what is done about a failure."""

import os
from contextlib import closing

import pytest
import torch

from ferrule.backend import ExpertMLP, ExpertMLPSpec, Options, Weight
from ferrule.conformance.driver import complete, new_engine
from ferrule.conformance.reference import ReferenceModel
from ferrule.conformance.scenarios import Traffic
from ferrule.conformance.tiny_models import LLAMA
from ferrule.weights.source import ModelSource
from ferrule.worker.discovery import discover
from ferrule.worker.protocol import SamplerSettings, WorkerConfig
from ferrule.worker.worker import Worker
from ferrule_hpu.bridge import Bridge
from ferrule_hpu.kernels import select_kernel
from tests.gguf.files import save_with_its_values
from tests.support.logprobs import greedy_completions, random_prompts, rows_of
from tests.support.odd_model import on_the_references, save_odd_model
from tests.support.ranks import assert_same, exercise
from tests.support.tiny_models import reference_rows, save_tiny

# Two buckets: decodes of 4, and prompts of 32.
FEW = {"decode_bs_bucket_min": 4, "decode_bs_bucket_max": 4, "prompt_query_bucket_max": 32}


def start(folder, options=FEW, *, enforce_eager=False, dtype="float32", **settings):
    settings = {"max_model_len": 128, "max_num_batched_tokens": 64, "num_blocks": 8} | settings
    config = WorkerConfig(
        source=ModelSource(str(folder)),
        device="hpu",
        options=Options(backend_options=options, enforce_eager=enforce_eager),
        dtype=dtype,
        max_num_seqs=4,
        show_progress=False,
        **settings,
    )
    return closing(Worker(config))


def serve_and_verify(worker):
    """The last request brings every stage of the sampler, and the writes between steps."""
    traffic, greedy = Traffic(worker, "hpu"), SamplerSettings(temperature=0)
    requests = [traffic.request(n, 4, settings=greedy, logprobs=None) for n in (50, 3)]
    busy = SamplerSettings(top_k=9, top_p=0.8, frequency_penalty=0.5)
    requests.append(traffic.request(7, 2, settings=busy, logit_bias={5: 99.0}, logprobs=2))
    *plain, biased = complete(new_engine(worker), requests)
    assert biased.output_ids == [5, 5]
    for each in plain:
        best = ReferenceModel(LLAMA).logprobs(each.input_ids).argmax(1)
        assert each.output_ids == best[-4:].tolist()


def hpu():
    return next(candidate for candidate in discover() if candidate.name == "hpu")


def test_without_the_bridge_it_is_unusable_and_not_broken():
    assert (hpu().record, hpu().is_broken) == (None, False)
    assert "habana_frameworks) is not installed" in hpu().reason


def test_the_probe_counts_cards_and_starts_none(gaudi):
    os.environ["FAKE_GAUDI_CARDS"] = "8"
    assert (hpu().reason, discover()[0].name) == ("8 Gaudi cards, lazy mode", "hpu")
    os.environ["FAKE_GAUDI_CARDS"] = "0"
    assert hpu().record is None
    assert "no Gaudi card is visible" in hpu().reason
    assert gaudi.card is None


def test_recipes_are_kept_on_disk_unless_the_user_says_where(gaudi, tmp_path):
    hpu()
    folder, is_cleared, megabytes = os.environ["PT_HPU_RECIPE_CACHE_CONFIG"].split(",")
    assert folder.startswith(f"{tmp_path}/ferrule/hpu-")
    assert (is_cleared, megabytes) == ("false", "8192")
    os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] = "./cached_recipes,false,5000"
    hpu()
    assert os.environ["PT_HPU_RECIPE_CACHE_CONFIG"] == "./cached_recipes,false,5000"


@pytest.mark.parametrize("name", ["a-file", "a,b"])
def test_the_bridge_is_given_no_recipe_folder_that_would_stop_it(gaudi, tmp_path, log, name):
    (tmp_path / "a-file").touch()
    os.environ["XDG_CACHE_HOME"] = str(tmp_path / name)
    assert hpu().record
    assert "PT_HPU_RECIPE_CACHE_CONFIG" not in os.environ
    assert "Recipes are not kept between starts" in log.text


@pytest.mark.parametrize("enforce_eager", [False, True], ids=["compiled", "enforce_eager"])
@pytest.mark.parametrize("gaudi", ["lazy", "eager"], indirect=True)
def test_nothing_compiles_after_warm_up(gaudi, llama, enforce_eager):
    with start(llama, enforce_eager=enforce_eager) as worker:
        card = gaudi.card
        num_traces = len(card.traces)
        serve_and_verify(worker)
        assert (worker.num_late_compilations(), len(card.traces)) == (0, num_traces)
    assert {"hpu::rms_norm", "hpu::rotary_pos_embedding", "hpu::sdpa_fwd"} <= card.ops
    assert not card.fallbacks
    assert (card.num_replays > 0) == (card.is_lazy and not enforce_eager)
    # For each of two buckets, all layers share one unbroken trace and the sampler has one.
    assert num_traces == (0 if card.is_lazy or enforce_eager else 4)


@pytest.mark.parametrize(
    "gaudi", ["lazy", pytest.param("eager", marks=pytest.mark.slow)], indirect=True
)
def test_any_graph_runs_with_no_break_and_no_late_compilation(gaudi, tmp_path, monkeypatch):
    folder = save_odd_model(tmp_path, monkeypatch)
    expected = on_the_references(folder)
    with start(folder, max_logprobs=-1) as worker:
        assert_same([exercise(worker)], expected)
    # In each of two buckets: three unlike layers, and the sampler.
    assert len(gaudi.card.traces) == (0 if gaudi.card.is_lazy else 8)


@pytest.mark.slow
@pytest.mark.parametrize("gaudi", ["eager"], indirect=True)
def test_decoding_breaks_no_graph(gaudi, tmp_path):
    stored, _ = save_with_its_values(tmp_path, "Q4_K")
    with start(stored):
        # In each of two buckets: all layers, the head and the sampler.
        assert (len(gaudi.card.traces), gaudi.card.fallbacks) == (6, {})


def test_a_deeper_model_compiles_nothing_more(gaudi, llama):
    counts = []
    for depth in (1, 5):
        with start(llama, load_format="dummy", hf_overrides={"num_hidden_layers": depth}):
            counts.append(len(gaudi.card.recipes))
    assert counts[0] == counts[1]


def test_a_hybrid_writes_its_states_in_place(gaudi, tmp_path):
    with start(save_tiny(tmp_path, "qwen3_5_moe")) as worker:
        shapes = {tuple(state.shape) for state in worker._runner._caches}
    assert "hpu::mixture_of_experts.fused_weights" in gaudi.card.ops
    assert not shapes & gaudi.card.copied


@pytest.mark.parametrize(
    ("activation", "gated", "kernel"),
    [("silu", True, "Fused"), ("gelu", True, "Tiled"), ("relu", False, "Tiled")],
)
def test_more_experts_than_one_call_takes(gaudi, activation, gated, kernel):
    bridge = Bridge()
    bridge.start()
    spec = ExpertMLPSpec(
        num_experts=70,
        num_active=3,
        hidden_size=8,
        inner_size=4,
        activation=activation,
        gated=gated,
    )
    shapes = (2, 8), (280 * spec.num_up_parts, 8), (560, 4)
    x, up, down = (torch.randn(*shape).to(gaudi.DEVICE) for shape in shapes)
    shares = torch.zeros(2, 70).scatter(1, torch.tensor([[0, 63, 64], [5, 69, 66]]), 0.3)
    op = ExpertMLP(spec, Weight(up), Weight(down))
    lowered = select_kernel(op, bridge)
    assert type(lowered).__name__ == f"{kernel}Experts"
    torch.testing.assert_close(lowered(x, shares.to(gaudi.DEVICE)), op(x, shares))


def test_skipping_warm_up_compiles_on_first_use(gaudi, llama, log):
    os.environ["VLLM_SKIP_WARMUP"] = "true"
    with start(llama) as worker:
        assert "Warm-up is skipped" in log.text
        assert gaudi.card.num_captures == 0
        serve_and_verify(worker)
        assert gaudi.card.num_captures == 2
        assert worker.num_late_compilations() > 0


def test_the_cache_gets_what_the_step_and_the_graphs_leave(gaudi, llama):
    gaudi.start(is_lazy=True)
    gaudi.card.limit_bytes, counts = 2**25, []
    for share in (0.1, 0.5):
        with start(llama, FEW | {"graph_reserved_mem": share}, num_blocks=None) as worker:
            serve_and_verify(worker)
            counts.append(worker.info.num_blocks)
            assert gaudi.card.peak_bytes <= 0.92 * 2**25
    assert 0 < counts[1] < 0.6 * counts[0]


@pytest.mark.parametrize(
    ("options", "left_out"),
    [({"graph_reserved_mem": 0}, [32, 4]), ({"graph_prompt_ratio": 0.001}, [32])],
)
def test_a_bucket_with_no_room_for_its_graph_still_runs(gaudi, llama, log, options, left_out):
    with start(llama, FEW | options) as worker:
        serve_and_verify(worker)
        assert worker.num_late_compilations() == 0
    lines = [line for line in log.messages if line.startswith("No room for the HPU graph of ")]
    assert [int(line.split()[7]) for line in lines] == left_out


def test_an_op_on_the_host_is_named_once(gaudi, llama, log, monkeypatch):
    launch = gaudi.Card.launch

    def fall_back(card):
        card.fallbacks |= {"topk": 1} if card.num_captures else {}
        launch(card)

    monkeypatch.setattr(gaudi.Card, "launch", fall_back)
    with start(llama):
        assert log.text.count("These ops ran on the host, which is slow: topk") == 1


@pytest.mark.parametrize("num_blocks", [8, None], ids=["in-warm-up", "in-the-profile"])
def test_a_bucket_that_fails_is_named_and_smaller_ones_serve(gaudi, llama, log, num_blocks):
    os.environ["FAKE_GAUDI_FAILS"] = "64"
    options = FEW | {"prompt_query_bucket_min": 32, "prompt_query_bucket_max": 64}
    with start(llama, options, num_blocks=num_blocks) as worker:
        assert [shape.num_tokens for shape in worker.info.buckets.shapes] == [4, 32]
        serve_and_verify(worker)
        assert worker.num_late_compilations() == 0
    (line,) = [line for line in log.messages if "dropped" in line]
    assert "64 tokens in 32 sequences" in line
    assert "synStatus 26" in line


def test_with_no_bucket_left_the_error_says_what_to_change(gaudi, llama):
    os.environ["FAKE_GAUDI_FAILS"] = "all"
    with pytest.raises(RuntimeError, match=r"no bucket compiled.*lower .*max_num_batched_tokens"):
        start(llama, num_blocks=None)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_gemma_in_bfloat16_is_as_close_as_in_transformers(gaudi, tmp_path, name):
    """Its gains are float32, in which the fused norm then gives its result."""
    folder = save_tiny(tmp_path / name, name)
    with start(folder, dtype="bfloat16", max_logprobs=-1) as worker:
        completions = greedy_completions(worker, random_prompts(worker.info.vocab_size, 44, 13), 8)
    truth = reference_rows(folder, completions)
    theirs = reference_rows(folder, completions, torch.bfloat16)
    assert (rows_of(completions) - truth).abs().median() < 1.5 * (theirs - truth).abs().median()
