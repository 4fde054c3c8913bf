"""A forked child inherits an engine, but none of its threads."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from tests.cpu import decoders, parts
from tests.support.tiny_models import save_quick_llama

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere exec must follow a fork")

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


def test_a_child_can_exit_and_close_use_or_make_an_engine(tmp_path):
    command = [sys.executable, "-c", PROGRAM, save_quick_llama(tmp_path)]
    subprocess.run(command, env=os.environ | {"FERRULE_CPU_THREADS": "3"}, check=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_compute_though_a_thread_was_computing_at_the_fork(make_backend):
    backend, setup = make_backend(3), parts.make_setup(groups=decoders.GROUPS)
    decoder = backend.lower(decoders.decoder(), setup)
    batch = parts.Contexts(backend.attention(setup), 1).advance([40])
    expected, is_over = decoder(batch)["logits"].clone(), threading.Event()

    def compute():
        while not is_over.is_set():
            decoder(batch)

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        is_right = all(torch.equal(decoder(batch)["logits"], expected) for _ in range(5))
        backend.close()
        return is_right

    (thread := threading.Thread(target=compute)).start()
    try:
        for _ in range(10):
            time.sleep(0.005)  # this thread wakes as the other enters a native call
            if not (pid := os.fork()):
                try:
                    os._exit(0 if child() else 1)
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0
    finally:
        is_over.set()
        thread.join()
