"""A forked child inherits an engine, but none of its threads."""

import os
import subprocess
import sys

import pytest

from tests.support.tiny_models import save_quick_llama

PROGRAM = """
import os, signal, sys, time
import psutil, torch
from ferrule import LLM, SamplingParams

def start():
    return LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, max_num_seqs=4)

def tokens(llm):
    return llm.generate([5, 6], SamplingParams(seed=0), use_tqdm=False)[0].outputs[0].token_ids

def use():
    assert tokens(llm) == expected
    assert psutil.Process().num_threads() >= 3
    llm.close()

def make_another():
    assert tokens(start()) == expected

torch.set_num_threads(2)
llm = start()
expected = tokens(llm)
time.sleep(0.1)  # the threads fall asleep
for action in (lambda: None, llm.close, use, make_another):
    if not (child := os.fork()):
        signal.alarm(60)
        sys.exit(action())
    assert os.waitpid(child, 0)[1] == 0, action
assert tokens(llm) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a fork must be followed by exec")
def test_a_child_can_exit_and_close_use_or_make_an_engine(tmp_path):
    command = [sys.executable, "-c", PROGRAM, save_quick_llama(tmp_path)]
    subprocess.run(command, env=os.environ | {"FERRULE_CPU_THREADS": "3"}, check=True)
