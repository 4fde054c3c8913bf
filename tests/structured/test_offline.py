"""Random weights, which have no wish to obey, and more ids than the tokenizer has."""

import json
import math
import re
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pydantic
import pytest

from ferrule import LLM, SamplingParams
from ferrule.backend import Graphs
from ferrule.frontend.grammars import Grammars
from ferrule.sampling_params import StructuredOutputsParams
from ferrule.scheduling.grammar.matchers import Matchers
from ferrule.text.replies.grammar import preamble_rules
from ferrule.text.replies.model_format import ModelFormat
from tests.structured.schemas import INTEGER, record
from tests.support.text import sentencepiece_tokenizer, write_tiny_model

pytestmark = pytest.mark.xdist_group("structured_offline")

EOS = 2
PAIR = record(a=INTEGER | {"minimum": 0, "maximum": 9}, b={"type": "boolean"})
LONG = {"regex": "([ab]c){18}"}
SPACE = r"( |\n[ \t]{0,32})?"
PATTERNS = [
    ({"regex": r"\d{3}/[ab]+é"}, r"[0-9]{3}/[ab]+é"),
    ({"choice": ["Hi", "Hi a", '"\\\n', "龘🦜", "", "</s>"]}, r'Hi|Hi a|"\\\n|龘🦜||</s>'),
    ({"grammar": 'start: "(" start ")" | "a"'}, r"\(*a\)*"),
    ({"grammar": 'root ::= "f" digit+\ndigit ::= [0-1]'}, "f[01]+"),
    ({"json": PAIR, "disable_any_whitespace": True}, r'\{"a":\d,"b":(true|false)\}'),
    ({"json": json.dumps(PAIR)}, SPACE.join([r"\{", '"a"', ":", r"\d", ",", '"b"', "(?s:.*)"])),
    ({"json": PAIR, "whitespace_pattern": r"\t"}, r"[^ \n]*"),
]


def byte(character):
    return 3 + ord(character)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"))
    sentencepiece_tokenizer().wrapped.save_pretrained(folder)
    return folder


def load(folder, **options):
    usual = {"device": "cpu", "dtype": "float32", "load_format": "dummy", "max_num_seqs": 8}
    return LLM(folder, **usual | options)


@pytest.fixture(scope="module")
def llm(folder):
    with load(folder) as llm:
        yield llm


@pytest.fixture(scope="module")
def thinker():
    grammars = Grammars(sentencepiece_tokenizer(), 320)
    with closing(grammars), closing(Matchers()) as matchers:
        yield grammars, matchers


def params(constraint, **options):
    usual = {"seed": 0, "max_tokens": 120, "structured_outputs": constraint}
    return SamplingParams(**usual | options)


def samples(llm, constraint, **options):
    return llm.generate("Hi", params(constraint, **options), use_tqdm=False)[0].outputs


def texts(llm, constraint, **options):
    found = samples(llm, constraint, **{"n": 16} | options)
    assert {sample.finish_reason for sample in found} == {"stop"}
    return {sample.text for sample in found}


def mixed_batch(llm):
    listed = [params(constraint, n=2, max_tokens=40) for constraint, _ in PATTERNS]
    listed.append(params(LONG, n=4, max_tokens=40))
    listed.insert(3, params(None, max_tokens=40))
    outputs = llm.generate(["Hi"] * len(listed), listed, use_tqdm=False)
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


def num_preemptions(llm):
    return next(each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions")


@pytest.mark.parametrize(("constraint", "pattern"), PATTERNS)
def test_each_kind_of_constraint_holds(llm, constraint, pattern):
    found = texts(llm, StructuredOutputsParams(**constraint), logit_bias={byte("}"): 3})
    assert len(found) > 2
    assert all(re.fullmatch(pattern, text) for text in found), found


def test_a_choice_may_hold_any_character(llm):
    every = "".join(map(chr, range(32))) + "/\x7f\x85\u2028🦜"
    assert texts(llm, {"choice": [every]}, n=1) == {every}


def test_lark_may_inline_its_start(llm):
    assert texts(llm, {"grammar": '?start: a\n?a: "x"'}, n=1) == {"x"}


def test_any_json_object(llm):
    nudges = {byte(each): 4 for each in '"}]'}
    found = texts(llm, {"json_object": True}, logit_bias=nudges)
    assert {type(json.loads(text)) for text in found} == {dict}


def test_a_pydantic_model_is_a_schema(llm):
    class Flag(pydantic.BaseModel, extra="forbid"):
        on: bool

    found = texts(llm, StructuredOutputsParams.from_optional(json=Flag, regex=None))
    assert {Flag.model_validate_json(text).on for text in found} == {True, False}


def test_what_no_mask_enforces_is_checked_at_the_end(llm):
    bits = {"type": "array", "items": {"enum": [0, 1]}, "minItems": 2, "maxItems": 2}
    for sample in (found := samples(llm, {"json": bits | {"uniqueItems": True}}, n=16)):
        is_valid = sorted(json.loads(sample.text)) == [0, 1]
        assert sample.finish_reason == ("stop" if is_valid else "error")
        assert is_valid or "has an item twice" in sample.error
    assert {sample.finish_reason for sample in found} == {"stop", "error"}


def test_a_thinking_budget_forces_a_marker_of_several_tokens(folder):
    def thoughts(llm, prompt, budget, **options):
        wanted = params(
            None, max_tokens=16, ignore_eos=True, thinking_token_budget=budget, **options
        )
        return llm.generate(prompt, wanted, use_tqdm=False)[0].outputs[0].token_ids

    with load(folder, reasoning_parser="qwen3") as llm:
        free = thoughts(llm, "<think>", None)
        forced = thoughts(llm, "<think>", 3)
        assert forced[:3] == free[:3]
        assert llm.get_tokenizer().decode(forced[3:11]).startswith("</think>")
        assert thoughts(llm, "Hi", 3) == thoughts(llm, "Hi", None)


def test_ids_without_text_are_never_drawn(llm):
    found = samples(llm, {"regex": "(?s:.){60}"}, n=8)
    drawn = {token_id for sample in found for token_id in sample.token_ids}
    assert drawn <= set(range(EOS, len(llm.get_tokenizer())))


def test_neighbours_and_preemption_change_nothing(llm, folder):
    expected = mixed_batch(llm)
    assert expected[3] == [samples(llm, None, max_tokens=40)[0].token_ids]
    with load(folder, block_size=16, num_gpu_blocks_override=5, max_model_len=64) as cramped:
        assert mixed_batch(cramped) == expected
        # Who met whom there depends on which grammar compiled first. These four always meet.
        before = num_preemptions(cramped)
        alone = samples(cramped, LONG, n=4, max_tokens=40)
        assert [sample.token_ids for sample in alone] == expected[-1]
        assert num_preemptions(cramped) > before


def test_masks_that_come_after_the_model_has_run_change_nothing(llm, folder, monkeypatch):
    monkeypatch.setattr("ferrule_cpu.backend.CpuBackend.overlap", 1)
    monkeypatch.setattr(Graphs, "retains_logits", True)
    with load(folder, block_size=16, num_gpu_blocks_override=12, max_model_len=64) as deferring:
        assert deferring.llm_engine._core.info.defers_sampling
        assert mixed_batch(deferring) == mixed_batch(llm)


@pytest.mark.gpu
def test_on_a_gpu_deferred_samples_equal_those_that_sit_out(folder, monkeypatch):
    def samples(**options):
        with load(folder, device="cuda", kv_cache_memory_bytes=2**24, **options) as llm:
            return llm.llm_engine._core.info.defers_sampling, mixed_batch(llm)

    is_deferred, deferred = samples()
    assert samples(tensor_parallel_size=2, backend_options={"process_group": "gloo"}) == (
        True,
        deferred,
    )
    monkeypatch.setattr("ferrule_cuda._gpu.graphs.CapturedGraphs.retains_logits", False)
    assert is_deferred
    assert samples() == (False, deferred)


@pytest.mark.slow
@pytest.mark.devices("static")
def test_another_backend_draws_the_same_tokens(llm, folder, device):
    with load(folder, device=device, max_num_seqs=4, max_model_len=64) as other:
        assert mixed_batch(other) == mixed_batch(llm)
        assert not other.llm_engine._core.stats().num_late_compilations


def test_biases_and_bans_apply_within_the_grammar(llm):
    either = {"regex": "[xy]{3}"}
    assert texts(llm, either, logit_bias={byte("x"): 50, byte("z"): 100}) == {"xxx"}
    assert texts(llm, either, logit_bias={byte("x"): -math.inf, EOS: -math.inf}) == {"yyy"}
    assert texts(llm, either, allowed_token_ids=[byte("y"), byte("z")]) == {"yyy"}
    space = llm.get_tokenizer().convert_tokens_to_ids("▁")
    spelt = {"allowed_token_ids": [space, byte("x"), byte("y")]}
    assert texts(llm, {"regex": "( x| y){2}"}, bad_words=["x"], **spelt) == {" y y"}
    (stuck,) = samples(llm, either, allowed_token_ids=[byte("z")])
    assert (stuck.finish_reason, stuck.token_ids) == ("error", [])


def test_min_tokens_holds_as_far_as_the_grammar_goes(llm):
    assert texts(llm, {"regex": "x+"}, min_tokens=5, logit_bias={EOS: 50}) == {"xxxxx"}
    assert texts(llm, {"regex": "x{1,3}"}, min_tokens=5, logit_bias={EOS: 50}) == {"xxx"}


def test_a_stop_token_waits_until_the_text_is_complete(llm):
    eager = {"stop_token_ids": [byte("y")], "logit_bias": {byte("y"): 50}}
    (sample,) = samples(llm, {"regex": "[xy]{3}x*"}, **eager)
    assert (sample.text, sample.stop_reason) == ("xxx", byte("y"))
    assert texts(llm, {"grammar": 'start: "x" </s>'}) == {"x"}
    assert texts(llm, {"regex": "x,y"}, stop=",") == {"x"}


@pytest.mark.parametrize(
    ("prompt", "reply", "allowed"),
    [
        ("Hi", "", "z<"),
        ("<think>Hi", "", "z<"),
        ("Hi", "<think>a", "z<a\n"),
        ("Hi", "<think>a</think>", "z\n"),
        ("<think>\n", "a</think", "z<a\n"),
        ("<think>\n", "a</think>\n\n", "z"),
        ("<think></think>\n", "", "z"),
    ],
)
def test_the_constraint_waits_for_tags_that_are_plain_text(thinker, prompt, reply, allowed):
    grammars, matchers = thinker
    prompt_ids = np.array(sentencepiece_tokenizer().encode(prompt, add_special_tokens=True))
    grammar = grammars.check(StructuredOutputsParams(choice=["z"]))
    found = ModelFormat.of(sentencepiece_tokenizer(), None, None, "deepseek_r1")
    rules = preamble_rules(found.format, found.thinking_after(prompt_ids), found.lark())
    matchers.vocabulary = grammars.vocabulary()
    matchers.compile(0, replace(grammar, thinking=rules))
    while matchers.is_compiling(0):
        matchers.poll(1)
    (mask,) = matchers.masks([(0, 0, list(map(byte, reply)))])
    bits = np.unpackbits(mask, bitorder="little")
    assert "".join(each for each in "z<a\n" if bits[byte(each)]) == allowed


DEEP = {str(i): record(a={"$ref": f"#/$defs/{i + 1}"}) for i in range(5000)} | {"5000": {}}


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        ({"json": {"type": "strng"}}, "strng"),
        ({"json": {"type": "string", "pattern": "[a"}}, "not valid"),
        ({"json": {"not": {"$ref": "other.json"}}}, "other.json"),
        ({"json": {"$ref": "#"}}, "cannot be used"),
        ({"json": {"$ref": "#/$defs/0", "$defs": DEEP}}, "cannot be used"),
        ({"json": "{"}, "not a JSON object"),
        ({"json": {"const": {1}}}, "only JSON data"),
        ({"regex": "[a"}, "unclosed"),
        ({"regex": "a" * 2**22}, "the limit is"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: <missing>"}, "missing"),
        ({"grammar": "root ::= ("}, "line 1"),
        ({"grammar": 'root ::= start\nstart ::= "x"'}, "'start' already exists"),
        ({"choice": []}, "at least one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"structural_tag": "{}"}, "structural tags"),
        ({"regx": "a"}, "one of 'json'"),
    ],
)
def test_a_bad_constraint_is_refused_and_harms_nothing(llm, constraint, words):
    with pytest.raises(ValueError, match=words) as caught:
        samples(llm, constraint)
    assert caught.value.parameter == "structured_outputs"
    assert texts(llm, {"choice": [words]}, n=1) == {words}


def finish(engine):
    last = {}
    while engine.has_unfinished_requests():
        last |= {output.request_id: output.outputs for output in engine.step()}
    return {name: [sample.finish_reason for sample in found] for name, found in last.items()}


def test_a_matcher_that_fails_ends_only_its_sample(llm, monkeypatch):
    matchers = llm.llm_engine._core._matchers
    masks = matchers.masks

    def mislead(news):
        return masks([(k, i, [byte("?")] if i == 1 and ids else ids) for k, i, ids in news])

    monkeypatch.setattr(matchers, "masks", mislead)
    found = samples(llm, {"regex": "xxx"}, n=3)
    endings = [(each.text, each.finish_reason) for each in found]
    assert endings == [("xxx", "stop"), ("x", "error"), ("xxx", "stop")]
    assert "its grammar failed" in found[1].error


def test_if_llguidance_dies_ordinary_and_later_requests_go_on(llm):
    engine = llm.llm_engine
    engine.add_request("constrained", "Hi", params({"regex": "x{99}"}))
    while not engine.step():
        pass
    engine.add_request("ordinary", "Hi", params(None, max_tokens=4, ignore_eos=True))
    engine._core._matchers._process._child.kill()
    assert finish(engine) == {"constrained": ["error"], "ordinary": ["length"]}
    assert texts(llm, {"regex": "x"}) == {"x"}


def test_steps_go_on_while_a_grammar_compiles(llm):
    assert texts(llm, {"regex": "x"}) == {"x"}
    engine = llm.llm_engine
    child = engine._core._matchers._process._child
    child.send_signal(signal.SIGSTOP)
    try:
        for name in ("constrained", "aborted"):
            engine.add_request(name, "Hi", params({"regex": "x"}))
        engine.add_request("ordinary", "Hi", params(None, max_tokens=8, ignore_eos=True))
        outputs = [output for _ in range(12) for output in engine.step()]
        assert {output.request_id for output in outputs} == {"ordinary"}
        assert outputs[-1].finished
        engine.abort_request("aborted")
    finally:
        child.send_signal(signal.SIGCONT)
    assert finish(engine) == {"constrained": ["stop"]}
    assert not engine._core._matchers._compilations


def test_processes_start_on_first_use_and_end_with_the_model(folder):
    def others():
        return set(psutil.Process().children()) - before

    before = set(psutil.Process().children())
    with load(folder) as llm:
        samples(llm, None)
        assert not others()
        samples(llm, {"regex": "x"})
        assert len(others()) == 2
    assert not others()
    assert "ferrule.scheduling.grammar.main" not in sys.modules


def test_its_process_imports_no_model_library():
    program = (
        "import sys, ferrule.scheduling.grammar.main\n"
        "print(*{'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""
