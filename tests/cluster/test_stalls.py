"""A thread that only waits has stalled, and one for which work is being done has not."""

import subprocess
import sys

import pytest

# In a process of its own, where no other test's thread or child uses the processor.
WATCH = """
import hashlib, os, subprocess, sys, threading, time
from ferrule.cluster.stalls import StallWatch

def sleep():
    time.sleep(60)

def compute():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

def synchronize():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)

def delegate():
    spin = f"import os; all(iter(lambda: os.getppid() == {os.getpid()}, False))"
    subprocess.run([sys.executable, "-c", spin])

(thread := threading.Thread(target=globals()[sys.argv[1]])).start()
watch, deadline = StallWatch(thread), time.monotonic() + 20
for _ in range(3):  # for the thread to settle
    time.sleep(0.1)
    watch.stall()
while time.monotonic() < deadline:
    time.sleep(0.25)
    if bool(stall := watch.stall()) == (sys.argv[2] == "True"):
        print(stall or "working", flush=True)
        break
os._exit(0)
"""


@pytest.mark.parametrize(
    ("activity", "stalls"),
    [("sleep", True), ("synchronize", True), ("compute", False), ("delegate", False)],
)
def test_only_waiting_is_a_stall(activity, stalls):
    command = [sys.executable, "-c", WATCH, activity, str(stalls)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert said.startswith(f"{activity} (<string>:" if stalls else "working")
