"""A fork while another thread is in the middle of a step."""

import subprocess
import sys

import pytest

from tests.support.tiny_models import save_quick_llama

PROGRAM = """
import os, signal, sys, threading
from ferrule import LLM, SamplingParams
from ferrule.worker.worker import Worker

def tokens():
    params = SamplingParams(temperature=0, max_tokens=4)
    return llm.generate(list(range(5, 45)), params, use_tqdm=False)[0].outputs[0].token_ids

def use():
    assert tokens() == expected
    assert not llm.llm_engine.has_unfinished_requests()

def execute(worker, step):
    Worker.execute = plain
    is_in_step.set()
    may_go_on.wait()
    return plain(worker, step)

llm = LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, max_num_seqs=4)
expected, results = tokens(), []
assert llm.reset_prefix_cache()
is_in_step, may_go_on = threading.Event(), threading.Event()
plain, Worker.execute = Worker.execute, execute
thread = threading.Thread(target=lambda: results.append(tokens()), daemon=True)
thread.start()
is_in_step.wait()
for action in (lambda: None, llm.close, use):
    if not (child := os.fork()):
        signal.alarm(30)
        sys.exit(action())
    assert os.waitpid(child, 0)[1] == 0, action
may_go_on.set()
thread.join()
assert results == [expected]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere exec must follow a fork")
def test_the_child_can_exit_close_or_generate_and_the_parent_goes_on(tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM, save_quick_llama(tmp_path)], check=True)
