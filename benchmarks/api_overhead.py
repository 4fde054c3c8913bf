"""The processor time that the API adds to `LLM.generate`, with no model behind it.

For each workload: checking the prompts, then turning the engine's updates into outputs.
Usage: python benchmarks/api_overhead.py [MODEL], where MODEL lends its tokenizer.
"""

import sys
import time
from dataclasses import replace

from fake_engine import FakeDevice

from ferrule import EngineArgs, SamplingParams
from ferrule.cli.bench.workloads import TOKEN_IDS, WORKLOADS, Workload
from ferrule.cli.table import format_table
from ferrule.frontend.assembly import OutputAssembler
from ferrule.frontend.inputs import InputProcessor
from ferrule.frontend.model_defaults import ModelDefaults
from ferrule.frontend.startup import load_tokenizer
from ferrule.sampling_params import RequestOutputKind
from ferrule.scheduling.request import Update


def measure(inputs: InputProcessor, workload: Workload) -> list[str]:
    jobs, final = workload.jobs(0), RequestOutputKind.FINAL_ONLY
    params = [
        SamplingParams(n=workload.n, max_tokens=j.max_tokens, output_kind=final) for j in jobs
    ]
    updates = [
        Update(str(request), index, list(token_ids), None, reason, None, 0, 0.0)
        for request, job in enumerate(jobs)
        for index in range(workload.n)
        for token_ids, reason in ((TOKEN_IDS[:1], None), (TOKEN_IDS[1 : job.max_tokens], "length"))
    ]
    assembler = OutputAssembler(inputs.tokenizer)
    began = time.thread_time()
    for request, job in enumerate(jobs):
        assembler.add(inputs.prepare(str(request), job.prompt_ids, params[request]))
    queued = time.thread_time()
    outputs = assembler.process(updates).outputs
    done = time.thread_time()
    assert len(outputs) == len(jobs)
    figures = 1e3 * (queued - began), 1e3 * (done - queued)
    return [workload.name, f"{workload.num_counted(jobs):,}", *(f"{ms:.1f}" for ms in figures)]


def main() -> None:
    args = EngineArgs(sys.argv[1]) if sys.argv[1:] else EngineArgs(skip_tokenizer_init=True)
    info = replace(FakeDevice.info, max_model_len=8192)
    inputs = InputProcessor(args, info, load_tokenizer(args), ModelDefaults())
    rows = [measure(inputs, workload) for workload in WORKLOADS.values()]
    print(format_table(["Workload", "Tokens", "Inputs, ms", "Outputs, ms"], rows, str.rjust))


if __name__ == "__main__":
    main()
