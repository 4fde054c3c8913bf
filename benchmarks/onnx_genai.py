"""The ONNX backend beside onnxruntime-genai, both in float32 on the same threads.

Usage: python benchmarks/onnx_genai.py FOLDER

It needs `pip install onnxruntime-genai`. FOLDER keeps both sides' compiled models for later runs.
They take turns, and a figure is the median of tokens generated a second, prompts' time included.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as genai
import torch
from huggingface_hub import snapshot_download

from ferrule import LLM, SamplingParams
from ferrule.api.engine_args import DEFAULT_MODEL
from ferrule.cli.bench.workloads import WORKLOADS, Job
from ferrule.cli.table import format_table

SIZES = {"max_model_len": 512, "num_gpu_blocks_override": 1024}


def start_ferrule(model: str, path: Path) -> LLM:
    if not path.exists():
        flags = [f"--{name.replace('_', '-')}={size}" for name, size in SIZES.items()]
        run("ferrule", "compile", model, "--device=onnx", f"--output={path}", *flags)
    return LLM(model, device="onnx", compiled_programs=path, **SIZES)


def start_genai(model: str, path: Path) -> genai.Model:
    if not (path / "genai_config.json").exists():
        flags = ["-i", model, "-o", str(path), "-c", str(path / "cache"), "-p", "fp32", "-e", "cpu"]
        run("onnxruntime_genai.models.builder", *flags, "--extra_options", "hf_token=false")
    config, threads = genai.Config(str(path)), torch.get_num_threads()
    options = f'{{"session_options": {{"intra_op_num_threads": {threads}}}}}'
    config.overlay(f'{{"model": {{"decoder": {options}}}}}')
    return genai.Model(config)


def run(module: str, *words: str) -> None:
    subprocess.run([sys.executable, "-m", module, *words], check=True, stdout=sys.stderr)


def with_ferrule(llm: LLM, jobs: list[Job]) -> list[list[int]]:
    count, prompts = jobs[0].max_tokens, [{"prompt_token_ids": job.prompt_ids} for job in jobs]
    params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
    return [list(r.outputs[0].token_ids) for r in llm.generate(prompts, params, use_tqdm=False)]


def with_genai(model: genai.Model, jobs: list[Job]) -> list[list[int]]:
    prompts = np.array([job.prompt_ids for job in jobs], np.int32)
    length, params = prompts.shape[1] + jobs[0].max_tokens, genai.GeneratorParams(model)
    params.set_search_options(
        do_sample=False, batch_size=len(jobs), min_length=length, max_length=length
    )
    generator = genai.Generator(model, params)
    generator.append_tokens(prompts)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(i)[prompts.shape[1] :].tolist() for i in range(len(jobs))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128, help="of each prompt, and each output")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not Path(model := args.model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"])
    sides = {
        with_ferrule: start_ferrule(model, args.folder / "programs.zip"),
        with_genai: start_genai(model, args.folder / "genai"),
    }
    rows = []
    for name in ("cpu_single", "cpu_batch32"):
        workload = replace(WORKLOADS[name], prompt_len=args.tokens, max_tokens=args.tokens)
        speeds, tokens = {side: [] for side in sides}, {}
        for side, engine in sides.items():
            side(engine, replace(workload, prompt_len=4, max_tokens=4).jobs(-1))
        for repeat in range(args.repeats):
            jobs = workload.jobs(repeat)
            for side, engine in sides.items():
                began, tokens[side] = time.perf_counter(), side(engine, jobs)
                speeds[side].append(sum(map(len, tokens[side])) / (time.perf_counter() - began))
        ours, theirs = map(statistics.median, speeds.values())
        num_equal = sum(map(list.__eq__, *tokens.values()))
        figures = f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"
        rows.append([name, *figures, f"{num_equal} of {len(jobs)}"])
    print(format_table(("Workload", "Ferrule", "genai", "Ratio", "Equal outputs"), rows, str.rjust))


if __name__ == "__main__":
    main()
