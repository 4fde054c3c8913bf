"""An engine whose weights were replaced, against a fresh one on those weights, to the bit."""

import os
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import psutil
import pytest
import torch
from safetensors.torch import save_file

from ferrule import LLM, EngineNotReadyError, SamplingParams
from ferrule.backend import Buffers
from ferrule_static.backend import StaticBackend
from tests.lora.adapters import save_adapter
from tests.support.tiny_models import TINY_HYBRIDS, TINY_MODELS, save_random_model, save_tiny
from tests.training.policies import EVERY_LOGPROB, EXTENSION, PROMPTS, Policy, answers, rows
from tests.vision.tiny import ask, data_url, image_part, picture, save_idefics3, save_native

slow = pytest.mark.slow
QUICK = ("qwen3_5_moe",)
NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_updates_as_a_fresh_engine(old, tmp_path, some, **options):
    """First some tensors as the file names them, then all as a trainer does, then a folder."""
    partly, wholly = old.trained(tmp_path / "partly", some), old.trained(tmp_path / "wholly")
    with old.start(**options) as llm:
        before = answers(llm)
        assert llm.update_weights({k: x for k, x in partly.tensors.items() if some in k}) == 1
        assert answers(llm) == partly.answers(**options) != before
        assert llm.update_weights(wholly.parameters().items()) == 2
        assert answers(llm) == wholly.answers(**options) != before
        assert llm.update_weights(old.folder) == 3
        assert answers(llm) == before
        assert llm.llm_engine._core.stats().num_late_compilations == 0


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x in QUICK else slow) for x in TINY_MODELS | TINY_HYBRIDS]
)
def test_each_family(tmp_path, name):
    old = Policy(save_tiny(tmp_path / "old", name))
    assert_updates_as_a_fresh_engine(
        old, tmp_path, "h.1." if name == "gpt2" else "layers.1.", device="cpu"
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", {"quantization": "q4_0"}),
        pytest.param("qwen2", {"device": "static"}, marks=slow),
        pytest.param(
            "qwen2", {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 4}, marks=slow
        ),
        pytest.param("qwen2", {"tensor_parallel_size": 2, "quantization": "q8_0"}, marks=slow),
        pytest.param("qwen3", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("qwen3_moe", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param(
            "qwen3_moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow
        ),
        pytest.param("qwen3_5", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("qwen2", {"model_impl": "transformers"}, marks=slow),
        pytest.param("qwen3_moe", {"model_impl": "transformers"}, marks=slow),
    ],
    ids=str,
)
def test_one_part_of_a_joined_matmul(tmp_path, name, options):
    old = Policy(save_tiny(tmp_path / "old", name))
    options = {"device": "cpu", "dtype": "bfloat16"} | options
    assert_updates_as_a_fresh_engine(old, tmp_path, "v_proj", **options)


@pytest.mark.parametrize(
    "name",
    [
        "mixtral",
        *(pytest.param(x, marks=slow) for x in ("phimoe", "granite4", "llama4")),
    ],
)
def test_a_mixture_takes_one_tensor_at_a_time(tmp_path, name):
    """Each `gate_up_proj` is square, so its shape does not show that Llama 4's is transposed."""
    old = Policy(save_tiny(tmp_path / "old", name, hidden_size=128, intermediate_size=64))
    new = old.trained(tmp_path / "new", "layers.1.")
    with old.start(device="cpu") as llm:
        before = answers(llm)
        for tensors, expected in (
            (new.parameters(), new.answers(device="cpu")),
            (old.tensors, before),
        ):
            for key in reversed(tensors):
                if "layers.1." in key:
                    llm.update_weights({key: tensors[key]})
            assert answers(llm) == expected


@slow
def test_a_model_that_only_transformers_has(tmp_path):
    old = Policy(save_random_model(tmp_path / "old", "olmo2", eos_token_id=2))
    assert_updates_as_a_fresh_engine(old, tmp_path, "norm", device="cpu")


@slow
@pytest.mark.parametrize("device", ["cpu", "static"])
def test_an_adapter_goes_on_over_new_weights(tmp_path, device):
    """GPT-2 as it was published, whose file spells every name otherwise than a trainer does."""
    saved = Policy(save_tiny(tmp_path / "old", "gpt2"))
    bare = {name.removeprefix("transformer."): x.clone() for name, x in saved.tensors.items()}
    save_file(bare, saved.folder / "model.safetensors", {"format": "pt"})
    old = Policy(saved.folder)
    new, options = old.trained(tmp_path / "new"), {"device": device, "enable_lora": True}
    adapter = save_adapter(tmp_path / "adapter", old.folder)
    with old.start(**options) as llm, new.start(**options) as fresh:
        answers(llm, lora_request=adapter)
        llm.update_weights(new.parameters())
        assert answers(llm, lora_request=adapter) == answers(fresh, lora_request=adapter)
        assert answers(llm, lora_request=adapter) != answers(llm)

        other = save_adapter(tmp_path / "other", old.folder, seed=2)
        llm.llm_engine.add_lora(other := replace(other, lora_int_id=1, load_inplace=True))
        assert list(llm.llm_engine._inputs.adapters._recent) == [(1, other.path)]


@slow
@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "ministral3"])
def test_an_image_encoder(tmp_path, name):
    def look(llm):
        return rows(llm.chat(ask(image_part(data_url(picture(50, 40)))), EVERY_LOGPROB, False))

    (tmp_path / "old").mkdir()
    save = save_idefics3 if name == "idefics3" else partial(save_native, name=name)
    old = Policy(save(tmp_path / "old"))
    new = old.trained(tmp_path / "new", "vis")
    options = {"device": "cpu", "skip_tokenizer_init": False, "max_model_len": 256}
    with old.start(**options) as llm, new.start(**options) as fresh:
        before = look(llm)
        llm.update_weights(new.parameters("AutoModelForImageTextToText"))
        assert look(llm) == look(fresh) != before


@slow
@pytest.mark.parametrize("name", ["ministral3", "qwen3_5"])
def test_some_tensors_of_a_model_behind_a_tower(tmp_path, name):
    """Their names have several spellings, and the embedding is not there to tell which."""
    old = Policy(save_native(tmp_path / "old", name))
    new = old.trained(tmp_path / "new", "v_proj")
    tensors = new.parameters("AutoModelForImageTextToText")
    with old.start(device="cpu") as llm:
        before = answers(llm)
        llm.update_weights({k: x for k, x in tensors.items() if "v_proj" in k})
        assert answers(llm) == new.answers(device="cpu") != before


@pytest.fixture(scope="module")
def llm(old):
    with old.start(device="cpu", worker_extension_cls=EXTENSION) as llm:
        yield llm


@pytest.fixture
def restored(llm, old):
    llm.wake_up()
    llm.update_weights(old.tensors)
    return llm


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        ({"model.nrom.weight": torch.ones(4)}, r"no use for 1 tensors \(model.nrom.weight\)"),
        ({NORM: torch.ones(3)}, r"model.norm.weight has shape \[3\], not"),
        ({NORM: torch.ones(3, device="meta")}, "must be a dense tensor with its data"),
        ({NORM: [1.0]}, "must be a dense tensor with its data"),
    ],
)
def test_one_wrong_tensor_keeps_all_from_being_written(
    restored, old, new, expected, wrong, problem
):
    version = restored.weight_version
    with pytest.raises(ValueError, match=problem):
        restored.update_weights(new.tensors | wrong)
    assert (restored.weight_version, answers(restored)) == (version, expected[old])


def test_what_is_no_update(llm, old, tmp_path):
    norm = old.tensors[NORM]
    for weights, problem in [
        ([], "is empty"),
        (3, "a folder, or"),
        ([norm], "pairs, not a Tensor"),
        ([(NORM, norm)] * 2, "twice"),
        ({NORM: norm.int()}, "has type torch.int32"),
        (tmp_path / "absent", "is no folder"),
    ]:
        with pytest.raises(ValueError, match=problem):
            llm.update_weights(weights)


def test_a_generator_that_takes_its_tensors_back(restored, old, new, expected):
    def reusing():
        buffer = torch.empty(max(x.numel() for x in new.tensors.values()))
        for name, x in new.tensors.items():
            yield name, buffer[: x.numel()].view(x.shape).copy_(x)

    def freeing():
        yield NORM, (gathered := new.tensors[NORM].clone())
        gathered.untyped_storage().resize_(0)  # as FSDP reshards

    for pairs, problem in (reusing(), "has the memory of"), (freeing(), "was freed"):
        with pytest.raises(ValueError, match=problem):
            restored.update_weights(pairs)
    assert answers(restored) == expected[old]


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_update_that_is_cut_off(restored, new, expected, monkeypatch, error):
    def write_one(self, runs, rewrite=Buffers.rewrite):
        rewrite(self, [next(runs)])
        raise error

    version = restored.weight_version
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Buffers, "rewrite", write_one) or restored.update_weights(new.tensors)
    for _ in range(2):
        with pytest.raises(EngineNotReadyError, match="cut off"):
            answers(restored)
        restored.update_weights({NORM: new.tensors[NORM]})
    assert restored.update_weights(new.tensors) == version + 1
    assert answers(restored) == expected[new]


@pytest.mark.parametrize(
    "options",
    [
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        pytest.param({"device": "static"}, marks=slow),
    ],
    ids=["drafts", "overlap"],
)
def test_requests_in_flight_are_computed_again(old, new, options):
    params = SamplingParams(n=2, seed=0, max_tokens=12, logprobs=-1, ignore_eos=True)
    with old.start(**{"device": "cpu"} | options) as llm:
        engine = llm.llm_engine
        engine.add_request("begun", PROMPTS[0], params)
        num_old = 0
        while num_old < 3:
            for sample in (x for output in engine.step() for x in output.outputs if not x.index):
                num_old = len(sample.token_ids)
        engine.add_request("queued", PROMPTS[1], params)
        llm.update_weights(new.tensors)
        last = {}
        while engine.has_unfinished_requests():
            last |= {output.request_id: output for output in engine.step()}
    versions = {key: (x.first_weight_version, x.weight_version) for key, x in last.items()}
    assert versions == {"begun": (0, 1), "queued": (1, 1)}

    token_ids = last["begun"].outputs[0].token_ids
    whole = {"prompt_token_ids": PROMPTS[0]["prompt_token_ids"] + token_ids}
    for policy, run in ((old, slice(num_old)), (new, slice(num_old, None))):
        with policy.start(device="cpu") as fresh:
            (scored,) = fresh.generate(whole, SamplingParams(prompt_logprobs=0), use_tqdm=False)
        scores = [
            row[x].logprob for row, x in zip(scored.prompt_logprobs[-12:], token_ids, strict=True)
        ]
        sampled = [row[x] for row, x in zip(rows([last["begun"]]), token_ids, strict=True)]
        assert sampled[run] == pytest.approx(scores[run], abs=1e-4)


def test_a_tied_head(tmp_path):
    tied = Policy(save_tiny(tmp_path / "tied", "qwen3"))
    table = tied.tensors[EMBEDDING]
    with tied.start(device="cpu") as llm:
        with pytest.raises(ValueError, match="one matrix for both"):
            llm.update_weights({EMBEDDING: table, HEAD: 2 * table})
        with pytest.raises(ValueError, match="pass them together"):
            llm.update_weights({HEAD: table})
        llm.update_weights(iter(dict.fromkeys((EMBEDDING, HEAD), 2 * table).items()))
        doubled = tied.changed(tmp_path / "doubled", {EMBEDDING: 2 * table})
        assert answers(llm) == doubled.answers(device="cpu")
    with tied.changed(tmp_path / "apart", {HEAD: 2 * table}).start(device="cpu") as llm:
        before = answers(llm)
        with pytest.raises(ValueError, match="pass both"):
            llm.update_weights({EMBEDDING: table})
        llm.update_weights({NORM: tied.tensors[NORM]})
        assert answers(llm) == before


def test_the_first_update_takes_nothing_from_files_that_have_changed(old, new, expected, tmp_path):
    own = old.changed(tmp_path / "own", {})
    with own.start(device="cpu") as llm:
        os.replace(
            new.changed(tmp_path / "new", {}).folder / "model.safetensors",
            own.folder / "model.safetensors",
        )
        with pytest.raises(ValueError, match="have changed since the start"):
            llm.update_weights({QUERY: new.tensors[QUERY]})
        assert answers(llm) == expected[old]
        llm.collective_rpc("reload_weights")
        assert (llm.weight_version, answers(llm)) == (1, expected[new])


@slow
def test_a_backend_that_has_not_declared_it(old, monkeypatch):
    monkeypatch.setattr(StaticBackend, "features", StaticBackend.features - {"weight_updates"})
    with pytest.raises(ValueError, match="the static backend does not support sleep"):
        old.start(device="static", enable_sleep_mode=True)
    with old.start(device="static", max_model_len=16, max_num_seqs=1) as llm:
        with pytest.raises(ValueError, match="the static backend does not support weight updates"):
            llm.update_weights(old.tensors)
        with pytest.raises(ValueError, match="the static backend does not support sleep"):
            llm.sleep()
        assert len(answers(llm, PROMPTS[1:])) == 3


@slow
def test_weights_that_the_loader_cannot_place(tmp_path, monkeypatch):
    """Here transformers runs the model's own code, and would read the old files again."""
    from ferrule.models.hf import recorded, trace

    monkeypatch.setattr(recorded, "trace_model", Mock(side_effect=trace.Untraceable("no trace")))
    old = Policy(save_tiny(tmp_path, "llama"))
    with old.start(device="cpu", model_impl="transformers") as llm:
        before = answers(llm)
        for change in (partial(llm.update_weights, old.tensors), partial(llm.sleep, 2)):
            with pytest.raises(ValueError, match="transformers reads them itself"):
                change()
        assert answers(llm) == before


@slow
def test_a_pooling_model_is_refused(old):
    with (
        LLM(old.folder, runner="pooling", device="cpu", skip_tokenizer_init=True) as llm,
        pytest.raises(ValueError, match="a pooling model has no weight updates"),
    ):
        llm.update_weights(old.tensors)


def test_sleep_keeps_the_weights(restored, old, expected):
    restored.sleep()
    restored.wake_up(["weights"])
    assert restored.is_sleeping()
    with pytest.raises(EngineNotReadyError, match="asleep"):
        answers(restored)
    restored.wake_up(["kv_cache"])
    assert not restored.is_sleeping()
    assert answers(restored) == expected[old]


def test_a_worker_that_sleeps_by_itself_leaves_no_cached_prefix(restored, old, expected):
    answers(restored)
    restored.collective_rpc("sleep", args=[1])
    assert answers(restored) == expected[old]


def test_deep_sleep_needs_every_weight_again(restored, new, expected):
    version, (first, *others) = restored.weight_version, new.tensors.items()
    restored.sleep(level=2)
    restored.wake_up(["weights"])
    restored.update_weights(others)
    restored.wake_up()
    with pytest.raises(EngineNotReadyError, match="lacks some of its weights"):
        answers(restored)
    assert restored.update_weights([first]) == version + 1
    assert answers(restored) == expected[new]


def test_collective_rpc(restored, new, expected):
    assert restored.collective_rpc("describe", args=(1,), kwargs={"x": 2}) == [[0, [1], {"x": 2}]]
    assert restored.collective_rpc(lambda worker, x: worker.rank + x, args=[3]) == [3]
    with pytest.raises(ValueError, match="no method 'absent'"):
        restored.collective_rpc("absent")
    version = restored.weight_version
    answers(restored)
    restored.collective_rpc("load_file", args=[new.folder / "model.safetensors"])
    assert (restored.weight_version, answers(restored)) == (version + 1, expected[new])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("absent.Class", "cannot be imported"),
        ("os.sep", "is no class"),
        ("io.BytesIO", "would hide"),
    ],
)
def test_a_wrong_extension(old, name, problem):
    with pytest.raises(ValueError, match=problem):
        old.start(worker_extension_cls=name)


@slow
def test_ranks_that_part_ways_refuse_work(old, new):
    options = {"device": "cpu", "tensor_parallel_size": 2}
    path = str(new.folder / "model.safetensors")
    with old.start(**options, worker_extension_cls=EXTENSION) as llm:
        assert [each[0] for each in llm.collective_rpc("describe")] == [0, 1]
        with pytest.raises(ValueError, match="no code is sent"):
            llm.collective_rpc(print)
        with pytest.raises(TypeError, match="not plain data"):
            llm.collective_rpc("describe", args=[torch.float32])
        llm.collective_rpc("load_file", args=[path, [1]])
        with pytest.raises(EngineNotReadyError):
            answers(llm)
        llm.sleep(level=2)
        llm.collective_rpc("load_file", args=[path])
        llm.wake_up()
        assert answers(llm) == new.answers(**options)


@slow
def test_a_hundred_rounds_leak_nothing(tmp_path, record_property):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2}
    policy = Policy(save_tiny(tmp_path, "llama", **sizes))
    tensors = {name: x.clone() for name, x in policy.tensors.items()}

    def resident():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # the system drops a file's pages when it likes

    policy.answers(device="cpu")  # for the imports
    before, sleeping, num_threads = resident(), [], []
    with policy.start(device="cpu") as llm:
        first = answers(llm, PROMPTS[1:])
        awake = resident()
        for _ in range(100):
            llm.sleep(level=2)
            sleeping.append(resident())
            llm.update_weights(tensors)
            llm.wake_up()
            assert answers(llm, PROMPTS[1:]) == first
            num_threads.append(psutil.Process().num_threads())
    freed, grown = (awake - max(sleeping)) / (awake - before), sleeping[-1] - sleeping[2]
    record_property("measured", f"sleep frees {freed:.1%}; 100 rounds add {grown / 2**20:.1f} MiB")
    assert freed >= 0.95
    assert grown < 0.02 * (awake - before)
    assert num_threads[-1] <= num_threads[2]
